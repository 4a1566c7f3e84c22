apiVersion: apps/v1
kind: Deployment
metadata:
  name: gateway
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: blockq, app.kubernetes.io/component: gateway}
  template:
    metadata:
      labels: {app.kubernetes.io/name: blockq, app.kubernetes.io/component: gateway}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # they would set BLOCKQ_ variables
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      terminationGracePeriodSeconds: 60
      containers:
        - name: gateway
          image: blockq
          # It starts only if the Secret blockq-gateway holds BLOCKQ_API_KEYS.
          args: [serve, --host, 0.0.0.0, --port, "8000"]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          envFrom:
            - configMapRef: {name: blockq}
            - secretRef: {name: blockq-redis}
            - secretRef: {name: blockq-gateway}
          env:
            # Long enough for a call to wait while the first worker starts.
            - {name: BLOCKQ_OUTAGE_SECONDS, value: "300"}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            # Open calls end in this time, while new ones go to the other pods.
            preStop:
              sleep: {seconds: 30}
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 1Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: gateway
spec:
  selector: {app.kubernetes.io/name: blockq, app.kubernetes.io/component: gateway}
  ports:
    - {name: http, port: 8000, targetPort: http}
