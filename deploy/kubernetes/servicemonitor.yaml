apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: kvevict
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: kvevict}
  endpoints:
    - {port: http, path: /metrics, interval: 15s}
