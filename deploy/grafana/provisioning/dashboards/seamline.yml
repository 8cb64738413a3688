apiVersion: 1
providers:
  - name: Seamline
    type: file
    options:
      path: $DASHBOARDS
