# Every API process gives the same gauges of the shared state, so those take `max`. Counters take `sum`.
groups:
  - name: tunery-service
    rules:
      - alert: TuneryDown
        expr: absent(up{job="tunery"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No API process answers, or Prometheus has the wrong token. Jobs on Slurm run on.
      - alert: TuneryProcessDown
        expr: up{job="tunery"} == 0 and on (job) up == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The API process {{ $labels.instance }} does not answer.
      - alert: TuneryDatabaseDown
        expr: max(tunery_database_up) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No API process can read the database.
      - alert: TuneryRequestsFail
        # A 503 is left out: it is also what a model says while it starts.
        expr: >-
          sum(rate(tunery_http_requests_total{status=~"5..", status!="503"}[5m]))
          / sum(rate(tunery_http_requests_total[5m])) > 0.02
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: More than 2% of requests fail. The API's log has the causes.
      - alert: TuneryChoresFail
        expr: max(tunery_chores_failing) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Files or jobs are held up by a fault. Check object storage and the scratch disk.
      - alert: TuneryWebhooksLate
        expr: max(tunery_webhooks_overdue_seconds) > 600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Webhooks are sent more than ten minutes late.

  - name: tunery-clusters
    rules:
      - alert: TuneryClusterUnavailable
        expr: max by (cluster) (tunery_cluster_status{status=~"offline|needs_login|unreachable"}) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The cluster {{ $labels.cluster }} takes no work. Its page in the portal says why.
      - alert: TuneryQueueSlow
        expr: >-
          max by (cluster) (tunery_queue_oldest_seconds) > 12 * 3600
          and on (cluster) tunery_cluster_status{status="online"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A job has waited for more than 12 hours on {{ $labels.cluster }}.
      - alert: TuneryAttemptsLost
        expr: sum by (cluster) (increase(tunery_attempts_ended_total{outcome=~"node_failure|lost"}[1h])) > 3.5
        labels: {severity: warning}
        annotations:
          summary: Four or more attempts lost their nodes on {{ $labels.cluster }} within an hour.
      - alert: TuneryNodesExcluded
        expr: max by (cluster) (tunery_cluster_excluded_nodes) > 0
        labels: {severity: warning}
        annotations:
          summary: Nodes of {{ $labels.cluster }} have failed and are avoided. Its page in the portal names them.
      - alert: TuneryGpusIdle
        expr: max by (cluster, node) (tunery_node_gpu_utilization_ratio) < 0.05
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Jobs hold GPUs on {{ $labels.node }} of {{ $labels.cluster }} and have not used them for an hour.
      - alert: TuneryGpuHot
        expr: max by (cluster, node) (tunery_node_gpu_temperature_celsius) > 87
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A GPU on {{ $labels.node }} of {{ $labels.cluster }} is above 87 °C.
