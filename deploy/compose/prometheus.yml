global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: natter
    # Docker's DNS has an address for each replica.
    dns_sd_configs:
      - { names: [natter], type: A, port: 9464, refresh_interval: 10s }
  - job_name: natter-gateway
    dns_sd_configs:
      - { names: [gateway], type: A, port: 9464, refresh_interval: 10s }
