global:
  scrape_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: seamline
    static_configs:
      - targets: ["seamline:9790"]
