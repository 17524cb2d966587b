# Scrapes a Ray on this machine while it runs:
#   prometheus --config.file=examples/prometheus.yml --web.listen-address=127.0.0.1:9090
# Then query kgrl's metrics at http://127.0.0.1:9090, for example ray_kgrl_valid_mrr.

global:
  scrape_interval: 5s

scrape_configs:
  - job_name: ray
    # Ray picks a port for each run, and lists it in this file.
    file_sd_configs:
      - files: [/tmp/ray/prom_metrics_service_discovery.json]
    # The token file that training prints. Prometheus does not expand ~, so write your home directory here.
    authorization:
      credentials_file: /home/you/.ray/auth_token
