apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: seamline
  labels: {app.kubernetes.io/name: seamline}
spec:
  # Your cluster's Gateway, and its listener that ends TLS. Buffering, the largest body and the idle timeout are set
  # on the Gateway, each implementation in its own way: it must not buffer responses, and must allow 128 MB.
  parentRefs:
    - {name: gateway, sectionName: https}
  hostnames: [seamline.example.com]
  rules:
    # Only /v1: the console and the management API stay inside the cluster.
    - matches:
        - path: {type: PathPrefix, value: /v1}
      # No limit on a whole request. Some Gateways would end a stream after 15 seconds.
      timeouts: {request: 0s}
      backendRefs:
        - {name: seamline, port: 8790}
