global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

# The alerts select these two job names. Compose's DNS gives one address for each replica.
scrape_configs:
  - job_name: resay-worker
    dns_sd_configs:
      - {names: [worker], type: A, port: 9464, refresh_interval: 10s}
  - job_name: resay-gateway
    dns_sd_configs:
      - {names: [gateway], type: A, port: 8080, refresh_interval: 10s}
