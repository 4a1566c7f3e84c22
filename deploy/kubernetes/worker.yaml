apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
spec:
  # No `replicas`: KEDA sets them.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # there may be no spare GPU to surge onto
  selector:
    matchLabels: {app.kubernetes.io/name: blockq, app.kubernetes.io/component: worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: blockq, app.kubernetes.io/component: worker}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # they would set BLOCKQ_ variables
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      # On SIGTERM a worker publishes what is finished, hands its other requests back at once, and
      # exits when its step ends. It needs no preStop hook.
      terminationGracePeriodSeconds: 60
      containers:
        - name: worker
          image: blockq
          args: [worker]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          # So that a restarted container knows which CUDA path broke its GPU.
          env: [{name: XDG_STATE_HOME, value: /models/state}]
          envFrom:
            - configMapRef: {name: blockq}
            - secretRef: {name: blockq-redis}
          # No liveness probe: a hung worker exits by itself, and one that waits for Redis should live.
          readinessProbe:
            exec:
              command: [blockq, health, worker]
            periodSeconds: 20
            timeoutSeconds: 15
          resources:
            # A worker fits its threads and its KV cache to these limits.
            # For a GPU, use the image's `gpu` target and add `nvidia.com/gpu: 1`. For several,
            # also give that number as BLOCKQ_TENSOR_PARALLEL. vLLM needs 16Gi of memory or more.
            limits: {cpu: "2", memory: 4Gi}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        # Each new pod downloads the model. A shared volume here makes scaling up faster.
        - {name: models, emptyDir: {}}
        # vLLM's processes talk through it, and a pod's own has only 64 MiB.
        - {name: shm, emptyDir: {medium: Memory}}
