# The ledger that the replicas share. Make its password first:
#
#     kubectl create secret generic seamline-ledger --from-literal=password="$(openssl rand -hex 24)"
#
# This is one instance with no backup. To use a managed PostgreSQL, leave this file out of kustomization.yaml, name
# that server in seamline.toml, and put its password in the same Secret.
apiVersion: v1
kind: Service
metadata:
  name: seamline-ledger
spec:
  selector: {app.kubernetes.io/name: seamline-ledger}
  ports:
    - {name: postgres, port: 5432}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: seamline-ledger
spec:
  serviceName: seamline-ledger
  selector:
    matchLabels: {app.kubernetes.io/name: seamline-ledger}
  template:
    metadata:
      labels: {app.kubernetes.io/name: seamline-ledger}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        # The image's postgres user.
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: postgres
          image: postgres:17
          env:
            - {name: POSTGRES_USER, value: seamline}
            # Below the volume's root, which may hold lost+found and belongs to root.
            - {name: PGDATA, value: /var/lib/postgresql/data/ledger}
            - name: POSTGRES_PASSWORD
              valueFrom:
                secretKeyRef: {name: seamline-ledger, key: password}
          ports:
            - {name: postgres, containerPort: 5432}
          readinessProbe:
            exec: {command: [pg_isready, --host, 127.0.0.1, --username, seamline]}
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/postgresql/data}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
