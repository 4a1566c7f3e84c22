apiVersion: apps/v1
kind: Deployment
metadata:
  name: aggregator
spec:
  replicas: 1 # it holds nothing of its own, so requests only wait while it restarts
  selector:
    matchLabels: {app.kubernetes.io/name: blockq, app.kubernetes.io/component: aggregator}
  template:
    metadata:
      labels: {app.kubernetes.io/name: blockq, app.kubernetes.io/component: aggregator}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # they would set BLOCKQ_ variables
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: aggregator
          image: blockq
          args: [aggregator]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          envFrom:
            - configMapRef: {name: blockq}
            - secretRef: {name: blockq-redis}
          readinessProbe:
            exec:
              command: [blockq, health, aggregator]
            periodSeconds: 20
            timeoutSeconds: 15
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 1Gi}
