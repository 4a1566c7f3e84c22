# docs/deployment.md says which two Secrets to make first.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: blockq
resources:
  - redis.yaml
  - aggregator.yaml
  - worker.yaml
  - gateway.yaml
  - jobs.yaml
  - autoscaling.yaml
images:
  - name: blockq
    newName: blockq # where you pushed the image that the Dockerfile makes
    newTag: 0.1.0
configMapGenerator:
  # Any variable of docs/settings.md. A change here restarts the roles.
  - name: blockq
    literals:
      - BLOCKQ_QUEUE=default # autoscaling.yaml names it too
      - BLOCKQ_MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
      - BLOCKQ_JOB_STORE=/jobs/store # on the volume of jobs.yaml, or a URL such as s3://bucket/jobs
      - BLOCKQ_LOG_FORMAT=json
