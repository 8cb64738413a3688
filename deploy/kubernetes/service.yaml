apiVersion: v1
kind: Service
metadata:
  name: seamline
spec:
  ports:
    - {name: http, port: 8790, targetPort: http}
    - {name: metrics, port: 9790, targetPort: metrics}
