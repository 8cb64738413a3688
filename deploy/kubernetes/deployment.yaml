apiVersion: apps/v1
kind: Deployment
metadata:
  name: seamline
  labels: {app.kubernetes.io/name: seamline}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: seamline}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  template:
    metadata:
      labels: {app.kubernetes.io/name: seamline}
    spec:
      # A Service named seamline would otherwise set SEAMLINE_PORT to a tcp:// URL.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # The preStop sleep, plus drain_seconds, plus a margin.
      terminationGracePeriodSeconds: 620
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: seamline
          image: seamline
          args: [serve, --config, /etc/seamline/seamline.toml]
          env:
            - name: PGPASSWORD
              valueFrom:
                secretKeyRef: {name: seamline-ledger, key: password}
          envFrom:
            - secretRef: {name: seamline, optional: true}
          ports:
            - {name: http, containerPort: 8790}
            - {name: metrics, containerPort: 9790}
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # Lets the endpoint be withdrawn before new requests start to get 529.
            preStop:
              exec: {command: [sleep, "10"]}
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/seamline, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: seamline}
        - name: tmp
          emptyDir: {medium: Memory}
