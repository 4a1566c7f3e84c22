# For the `prometheus` profile of docker-compose.yml, which mounts this folder at /etc/prometheus.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: blockq
    # A gateway with --api-keys wants one here too:
    # authorization: {credentials_file: api-key}
    static_configs:
      - targets: ["gateway:8000"]
