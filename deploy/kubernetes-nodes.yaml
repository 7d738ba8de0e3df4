# NOT RUN: no cluster has applied this file. It is one server on two nodes of eight GPUs. It needs the LeaderWorkerSet
# controller, which sets the LWS_ variables, and the image and the secret that docs/nodes.md describes.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: moebius
spec:
  replicas: 1
  leaderWorkerTemplate:
    size: 2
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate:
      metadata:
        labels: {app: moebius, role: leader}
        annotations:
          prometheus.io/scrape: "true"
          prometheus.io/port: "8000"
      spec:
        terminationGracePeriodSeconds: 140 # more than preStop and --shutdown-timeout together
        automountServiceAccountToken: false
        securityContext: &pod-security
          runAsNonRoot: true
          runAsUser: 10001
          runAsGroup: 10001
          fsGroup: 10001
          seccompProfile: {type: RuntimeDefault}
        volumes: &volumes
          - name: models
            persistentVolumeClaim: {claimName: moebius-models}
          - name: shm # for NCCL
            emptyDir: {medium: Memory, sizeLimit: 2Gi}
        containers:
          - name: moebius
            image: &image registry.example.com/moebius:0.1.0
            args: &args
              - Qwen/Qwen3-235B-A22B
              - --nnodes=$(LWS_GROUP_SIZE)
              - --node-rank=$(LWS_WORKER_INDEX)
              - --dist-init-addr=$(LWS_LEADER_ADDRESS):20000
              - --shutdown-timeout=120
            env:
              - &join-key
                name: MOEBIUS_JOIN_KEY # no node starts without it
                valueFrom:
                  secretKeyRef: {name: moebius, key: join-key}
              - name: MOEBIUS_API_KEY
                valueFrom:
                  secretKeyRef: {name: moebius, key: api-key}
              - name: MOEBIUS_ADMIN_API_KEY # without it, the control routes are closed
                valueFrom:
                  secretKeyRef: {name: moebius, key: admin-api-key, optional: true}
            ports:
              - {name: http, containerPort: 8000}
            # Add your cluster's RDMA devices to the limits, or NCCL will use TCP.
            resources: &resources
              requests: {cpu: "32", memory: 64Gi}
              limits: {nvidia.com/gpu: 8}
            # The HTTP port opens once all nodes have joined, which may take the 600 seconds of --dist-timeout.
            startupProbe:
              httpGet: {path: /live, port: http}
              periodSeconds: 10
              failureThreshold: 70
            livenessProbe:
              httpGet: {path: /live, port: http}
              timeoutSeconds: 5
            readinessProbe:
              httpGet: {path: /health, port: http}
              periodSeconds: 5
              timeoutSeconds: 5
            # Requests keep coming until the service has heard that the pod is leaving, and SIGTERM would refuse them.
            lifecycle: &lifecycle
              preStop:
                exec: {command: [sleep, "10"]}
            securityContext: &container-security
              allowPrivilegeEscalation: false
              readOnlyRootFilesystem: true
              capabilities: {drop: [ALL]}
            volumeMounts: &mounts
              - {name: models, mountPath: /models}
              - {name: shm, mountPath: /dev/shm}
    # A worker has no port to probe. It exits when the leader does, and the leader when it does.
    workerTemplate:
      metadata:
        labels: {app: moebius, role: worker}
      spec:
        terminationGracePeriodSeconds: 140
        automountServiceAccountToken: false
        securityContext: *pod-security
        volumes: *volumes
        containers:
          - name: moebius
            image: *image
            args: *args
            env: [*join-key]
            resources: *resources
            lifecycle: *lifecycle
            securityContext: *container-security
            volumeMounts: *mounts
---
# Only the HTTP port is open to other pods. The nodes' own traffic, NCCL's included, is not encrypted.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: moebius
spec:
  podSelector:
    matchLabels: {app: moebius}
  ingress:
    - ports:
        - port: 8000
    - from:
        - podSelector:
            matchLabels: {app: moebius}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: moebius-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 600Gi}
---
# The controller's own service for the nodes has the name moebius.
apiVersion: v1
kind: Service
metadata:
  name: moebius-api
spec:
  selector: {app: moebius, role: leader}
  ports:
    - {name: http, port: 8000, targetPort: http}
