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
        seccompProfile: {type: RuntimeDefault}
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
          readinessProbe:
            exec:
              command: [blockq, health, jobs]
            periodSeconds: 20
            timeoutSeconds: 15
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
