apiVersion: 1
providers:
  - {name: Tunery, type: file, options: {path: /etc/grafana/dashboards}}
