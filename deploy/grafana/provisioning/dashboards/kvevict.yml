apiVersion: 1
providers:
  - name: kvevict
    type: file
    options: {path: /etc/grafana/dashboards}
