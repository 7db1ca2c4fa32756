global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: crossband
    static_configs:
      - targets: ["crossband:9757"]  # outside compose, each rig's --metrics address
