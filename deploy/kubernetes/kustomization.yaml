apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - service.yaml
  - scaling.yaml
  - route.yaml
  - postgres.yaml
  - servicemonitor.yaml
# Point this at the image that you built from deploy/Dockerfile.
images:
  - {name: seamline, newName: registry.example.com/seamline, newTag: 0.3.0}
configMapGenerator:
  - name: seamline
    files: [seamline.toml]
    # A fixed name, so that an edit is reloaded in place and restarts no pod.
    options:
      disableNameSuffixHash: true
      labels: {app.kubernetes.io/name: seamline}
