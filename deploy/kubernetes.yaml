# NOT RUN: no cluster has applied this file. It needs the image and the secret that docs/deployment.md describes.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: moebius
spec:
  replicas: 1
  strategy:
    type: Recreate # a second pod would need GPUs and a volume of its own
  selector:
    matchLabels: {app: moebius}
  template:
    metadata:
      labels: {app: moebius}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      terminationGracePeriodSeconds: 140 # more than preStop and --shutdown-timeout together
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: moebius
          image: registry.example.com/moebius:0.1.0
          args: [Qwen/Qwen3-30B-A3B, --shutdown-timeout, "120"]
          env:
            - name: MOEBIUS_API_KEY
              valueFrom:
                secretKeyRef: {name: moebius, key: api-key}
            - name: MOEBIUS_ADMIN_API_KEY # without it, the control routes are closed
              valueFrom:
                secretKeyRef: {name: moebius, key: admin-api-key, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "8", memory: 16Gi}
            limits: {nvidia.com/gpu: 2}
          # /live answers while the model downloads and loads, so no startup probe is needed.
          livenessProbe:
            httpGet: {path: /live, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            # Requests keep coming until the service has heard that the pod is leaving, and SIGTERM would refuse them.
            preStop:
              exec: {command: [sleep, "10"]}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: moebius-models}
        - name: shared-memory # NCCL needs more than the default 64 MB between GPUs without peer access
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: moebius-models
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 100Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: moebius
spec:
  selector: {app: moebius}
  ports:
    - {name: http, port: 8000, targetPort: http}
