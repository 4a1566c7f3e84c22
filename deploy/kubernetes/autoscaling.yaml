apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: worker
spec:
  scaleTargetRef: {name: worker}
  minReplicaCount: 0 # make it 1 where a chat must never wait for a model to load
  maxReplicaCount: 8
  pollingInterval: 5
  cooldownPeriod: 600
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # A worker that leaves gives up its prefix cache, and the work on its unfinished requests.
        scaleDown:
          stabilizationWindowSeconds: 300
          policies:
            - {type: Pods, value: 1, periodSeconds: 60}
  triggers:
    # The aggregator empties the inbox streams at once, even with no worker, so their length says
    # nothing. `records` has a field for each request from then until its result, and KEDA's list
    # scaler takes the length of a hash too.
    - type: redis
      metadata:
        address: redis.blockq.svc:6379 # KEDA runs in another namespace
        listName: "blockq:{default}:records"
        listLength: "64" # unfinished requests for each worker; no more than one worker holds
        activationListLength: "0"
      authenticationRef: {name: redis}
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: redis
spec:
  secretTargetRef:
    - {parameter: password, name: blockq-redis, key: REDIS_PASSWORD}
