apiVersion: v1
kind: Service
metadata:
  name: seamline
  labels: {app.kubernetes.io/name: seamline}
spec:
  selector: {app.kubernetes.io/name: seamline}
  ports:
    - {name: http, port: 8790, targetPort: http}
    - {name: metrics, port: 9790, targetPort: metrics}
