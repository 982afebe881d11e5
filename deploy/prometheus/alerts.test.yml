# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: TuneryDown. One process is enough
    interval: 1m
    input_series:
      - {series: 'up{job="tunery", instance="a"}', values: 0x30}
      - {series: 'up{job="tunery", instance="b"}', values: 1x10 0x20}
    alert_rule_test:
      - {alertname: TuneryDown, eval_time: 10m}
      - alertname: TuneryDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No API process answers, or Prometheus has the wrong token. Jobs on Slurm run on.
  - name: TuneryProcessDown. It gives way to TuneryDown
    interval: 1m
    input_series:
      - {series: 'up{job="tunery", instance="a"}', values: 0x30}
      - {series: 'up{job="tunery", instance="b"}', values: 1x10 0x20}
    alert_rule_test:
      - {alertname: TuneryProcessDown, eval_time: 15m}
      - alertname: TuneryProcessDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: tunery, instance: a}
            exp_annotations:
              summary: The API process a does not answer.
  - name: TuneryDatabaseDown. One slow scrape is no outage
    interval: 1m
    input_series:
      - {series: 'tunery_database_up{instance="a"}', values: 1 1 0 1 1 1 0x10}
      - {series: 'tunery_database_up{instance="b"}', values: 1 1 0 1 1 1 0x10}
    alert_rule_test:
      - {alertname: TuneryDatabaseDown, eval_time: 3m}
      - alertname: TuneryDatabaseDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No API process can read the database.
  - name: TuneryRequestsFail. Cold starts are no failures
    interval: 1m
    input_series:
      - {series: 'tunery_http_requests_total{status="200"}', values: 0+100x60}
      - {series: 'tunery_http_requests_total{status="503"}', values: 0+50x60}
      - {series: 'tunery_http_requests_total{status="500"}', values: 0x20 10+10x40}
    alert_rule_test:
      - {alertname: TuneryRequestsFail, eval_time: 20m}
      - alertname: TuneryRequestsFail
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: More than 2% of requests fail. The API's log has the causes.
  - name: TuneryChoresFail. A retry that succeeds is no fault
    interval: 1m
    input_series:
      - {series: 'tunery_chores_failing{instance="a"}', values: 1x5 0x5 2x20}
      - {series: 'tunery_chores_failing{instance="b"}', values: 1x5 0x5 2x20}
    alert_rule_test:
      - {alertname: TuneryChoresFail, eval_time: 8m}
      - alertname: TuneryChoresFail
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Files or jobs are held up by a fault. Check object storage and the scratch disk.
  - name: TuneryWebhooksLate. The delay must be long
    interval: 1m
    input_series:
      - {series: 'tunery_webhooks_overdue_seconds{instance="a"}', values: 0+60x30}
      - {series: 'tunery_webhooks_overdue_seconds{instance="b"}', values: 0+60x30}
    alert_rule_test:
      - {alertname: TuneryWebhooksLate, eval_time: 12m}
      - alertname: TuneryWebhooksLate
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Webhooks are sent more than ten minutes late.
  - name: TuneryClusterUnavailable. Maintenance is meant
    interval: 1m
    input_series:
      - {series: 'tunery_cluster_status{cluster="hpc", status="maintenance", instance="a"}', values: 1x10 0x20}
      - {series: 'tunery_cluster_status{cluster="hpc", status="maintenance", instance="b"}', values: 1x10 0x20}
      - {series: 'tunery_cluster_status{cluster="hpc", status="needs_login", instance="a"}', values: 0x10 1x20}
      - {series: 'tunery_cluster_status{cluster="hpc", status="needs_login", instance="b"}', values: 0x10 1x20}
    alert_rule_test:
      - {alertname: TuneryClusterUnavailable, eval_time: 10m}
      - alertname: TuneryClusterUnavailable
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, cluster: hpc}
            exp_annotations:
              summary: The cluster hpc takes no work. Its page in the portal says why.
  - name: TuneryQueueSlow. Only on a cluster that is online
    interval: 1m
    input_series:
      - {series: 'tunery_queue_oldest_seconds{cluster="hpc", stage="slurm", instance="a"}', values: 50000+60x60}
      - {series: 'tunery_queue_oldest_seconds{cluster="hpc", stage="slurm", instance="b"}', values: 50000+60x60}
      - {series: 'tunery_cluster_status{cluster="hpc", status="online", instance="a"}', values: 0x30 1x30}
      - {series: 'tunery_cluster_status{cluster="hpc", status="online", instance="b"}', values: 0x30 1x30}
    alert_rule_test:
      - {alertname: TuneryQueueSlow, eval_time: 30m}
      - alertname: TuneryQueueSlow
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: hpc}
            exp_annotations:
              summary: A job has waited for more than 12 hours on hpc.
  - name: TuneryAttemptsLost. Processes add up, and users' own errors do not count
    interval: 1m
    input_series:
      - {series: 'tunery_attempts_ended_total{cluster="hpc", outcome="node_failure", instance="a"}', values: 0x60 2x40}
      - {series: 'tunery_attempts_ended_total{cluster="hpc", outcome="lost", instance="b"}', values: 0x70 1x10 2x20}
      - {series: 'tunery_attempts_ended_total{cluster="hpc", outcome="error", instance="a"}', values: 0+1x100}
    alert_rule_test:
      - {alertname: TuneryAttemptsLost, eval_time: 75m}
      - alertname: TuneryAttemptsLost
        eval_time: 90m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: hpc}
            exp_annotations:
              summary: Four or more attempts lost their nodes on hpc within an hour.
  - name: TuneryNodesExcluded. At once
    interval: 1m
    input_series:
      - {series: 'tunery_cluster_excluded_nodes{cluster="hpc", instance="a"}', values: 0x5 1x5}
      - {series: 'tunery_cluster_excluded_nodes{cluster="hpc", instance="b"}', values: 0x5 1x5}
    alert_rule_test:
      - {alertname: TuneryNodesExcluded, eval_time: 5m}
      - alertname: TuneryNodesExcluded
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: hpc}
            exp_annotations:
              summary: Nodes of hpc have failed and are avoided. Its page in the portal names them.
  - name: TuneryGpusIdle. Loading a model is not idling
    interval: 1m
    input_series:
      - {series: 'tunery_node_gpu_utilization_ratio{cluster="hpc", node="g1", instance="a"}', values: 0x20 0.9x45 0.01x70}
      - {series: 'tunery_node_gpu_utilization_ratio{cluster="hpc", node="g1", instance="b"}', values: 0x20 0.9x45 0.01x70}
    alert_rule_test:
      - {alertname: TuneryGpusIdle, eval_time: 65m}
      - alertname: TuneryGpusIdle
        eval_time: 135m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: hpc, node: g1}
            exp_annotations:
              summary: Jobs hold GPUs on g1 of hpc and have not used them for an hour.
  - name: TuneryGpuHot. A peak passes
    interval: 1m
    input_series:
      - {series: 'tunery_node_gpu_temperature_celsius{cluster="hpc", node="g1", instance="a"}', values: 90x3 70x10 90x20}
      - {series: 'tunery_node_gpu_temperature_celsius{cluster="hpc", node="g1", instance="b"}', values: 90x3 70x10 90x20}
    alert_rule_test:
      - {alertname: TuneryGpuHot, eval_time: 12m}
      - alertname: TuneryGpuHot
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: hpc, node: g1}
            exp_annotations:
              summary: A GPU on g1 of hpc is above 87 °C.
