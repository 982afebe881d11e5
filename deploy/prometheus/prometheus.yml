global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # The alerts and the dashboard expect this name.
  - job_name: tunery
    authorization:
      credentials_file: /run/secrets/metrics_token
    static_configs:
      # Each API process by its own address, never through a balancer.
      - targets: ["api:8080"]
