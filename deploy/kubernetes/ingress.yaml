apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: seamline
  annotations:
    # Buffering would hold events back. The timeouts outlast upstream_timeout_seconds.
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-request-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-body-size: 128m
    nginx.ingress.kubernetes.io/proxy-read-timeout: "720"
    nginx.ingress.kubernetes.io/proxy-send-timeout: "720"
spec:
  ingressClassName: nginx
  tls:
    - {hosts: [seamline.example.com], secretName: seamline-tls}
  rules:
    - host: seamline.example.com
      http:
        paths:
          # Only /v1: the management API stays inside the cluster.
          - path: /v1
            pathType: Prefix
            backend:
              service: {name: seamline, port: {name: http}}
