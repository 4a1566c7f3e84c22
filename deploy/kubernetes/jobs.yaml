apiVersion: apps/v1
kind: Deployment
metadata:
  name: jobs
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: blockq, app.kubernetes.io/component: jobs}
  template:
    metadata:
      labels: {app.kubernetes.io/name: blockq, app.kubernetes.io/component: jobs}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # they would set BLOCKQ_ variables
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      affinity:
        podAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            # All runners go to one node, since most disks can be shared only there.
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app.kubernetes.io/name: blockq, app.kubernetes.io/component: jobs}
      volumes:
        - name: job-store
          persistentVolumeClaim: {claimName: job-store}
      containers:
        - name: jobs
          image: blockq
          args: [jobs]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          envFrom:
            - configMapRef: {name: blockq}
            - secretRef: {name: blockq-redis}
            - secretRef: {name: blockq-webhooks, optional: true}
            - secretRef: {name: blockq-job-store, optional: true}
          volumeMounts:
            - {name: job-store, mountPath: /jobs}
          readinessProbe:
            exec:
              command: [blockq, health, jobs]
            periodSeconds: 20
            timeoutSeconds: 15
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 2Gi}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: job-store
spec:
  accessModes: [ReadWriteOnce] # with ReadWriteMany, the runners need no `affinity`
  resources:
    requests: {storage: 100Gi}
