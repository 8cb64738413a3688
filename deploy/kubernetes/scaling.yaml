apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: seamline
  labels: {app.kubernetes.io/name: seamline}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: seamline}
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 60}
  behavior:
    scaleDown: {stabilizationWindowSeconds: 600}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: seamline
  labels: {app.kubernetes.io/name: seamline}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: seamline}
