global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [generated/alerts.json]

scrape_configs:
  - job_name: russet
    static_configs:
      - targets: ["exporter:9478"]
