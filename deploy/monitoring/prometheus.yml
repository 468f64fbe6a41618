# A Prometheus for one controller on this machine. List standbys too.
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: isn  # the rules and the dashboard go by this name
    static_configs:
      - targets: ["127.0.0.1:9180"]
        labels: {fabric: main}  # the same for a leader and its standbys
    # Under --tls:
    # scheme: https
    # tls_config: {ca_file: viewer/ca.pem, cert_file: viewer/cert.pem, key_file: viewer/key.pem}
