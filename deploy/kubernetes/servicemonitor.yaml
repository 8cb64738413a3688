apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: seamline
  labels: {app.kubernetes.io/name: seamline}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: seamline}
  endpoints:
    - {port: metrics, interval: 15s}
