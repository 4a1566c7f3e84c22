# docker compose up --scale worker=2                    on CPU
# docker compose --profile gpu up --scale worker=0      with vLLM, on one GPU or several
# docker compose --profile search up                    with an embedder and a reranker too
# docker compose --profile prometheus up                with metrics and alerts
#
# A .env file beside this one may hold any BLOCKQ_ variable; docs/settings.md lists them.
name: blockq

x-environment: &environment
  BLOCKQ_REDIS: redis://redis:6379
  BLOCKQ_QUEUE: ${BLOCKQ_QUEUE:-default}

x-model: &model ${BLOCKQ_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}

x-health: &health
  interval: 10s
  timeout: 10s
  retries: 3
  start_period: 30s

# With no `image`, each service gets a tag of its own: Docker refuses to build one tag twice at
# once. The images share all their layers.
x-role: &role
  pull_policy: build
  build: {context: ., target: cpu}
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  env_file: [{path: .env, required: false}]
  environment: *environment
  depends_on:
    redis: {condition: service_healthy}

x-worker: &worker
  <<: *role
  command: [worker]
  environment: &worker-environment
    <<: *environment
    BLOCKQ_MODEL: *model
    BLOCKQ_CORES_FILE: /models/cores # a worker takes all cores only while the others are idle
  volumes: ["models:/models"]
  healthcheck:
    <<: *health
    test: [CMD, blockq, health, worker]
    start_period: 30m # the first start downloads the model

services:
  redis:
    image: redis:7.4-alpine
    command:
      - redis-server
      - --appendonly
      - "yes"
      - --maxmemory-policy
      - noeviction
      - --stream-node-max-bytes
      - "512"
    restart: unless-stopped
    ports: ["127.0.0.1:${REDIS_PORT:-6379}:6379"]
    volumes: ["queue:/data"]
    healthcheck:
      <<: *health
      # With -e, an error reply such as LOADING fails the check too.
      test: [CMD, redis-cli, -e, ping]
      interval: 2s
      start_period: 5m

  aggregator:
    <<: *role
    command: [aggregator]
    healthcheck:
      <<: *health
      test: [CMD, blockq, health, aggregator]

  worker: *worker

  gateway:
    <<: *role
    # In its container it must listen on every address. Only the `127.0.0.1` in `ports` keeps other
    # machines out, so set BLOCKQ_API_KEYS before you change that. Keys hold despite --no-auth.
    command: [serve, --no-auth]
    environment:
      <<: *environment
      BLOCKQ_HOST: 0.0.0.0
      BLOCKQ_PORT: "8000"
      BLOCKQ_ALLOWED_HOSTS: gateway,${BLOCKQ_ALLOWED_HOSTS:-}
    ports: ["127.0.0.1:${GATEWAY_PORT:-8000}:8000"]
    healthcheck:
      <<: *health
      test: [CMD, blockq, health, serve]

  jobs:
    <<: *role
    command: [jobs]
    environment:
      <<: *environment
      BLOCKQ_JOB_STORE: ${BLOCKQ_JOB_STORE:-/jobs} # the volume below, or a URL such as s3://bucket/jobs
    volumes: ["jobs:/jobs"]
    healthcheck:
      <<: *health
      test: [CMD, blockq, health, jobs]

  embedder:
    <<: *worker
    profiles: [search]
    command: [worker, --extra-model]
    environment:
      <<: *worker-environment
      BLOCKQ_MODEL: ${EMBEDDER:-sentence-transformers/all-MiniLM-L6-v2}

  reranker:
    <<: *worker
    profiles: [search]
    command: [worker, --extra-model]
    environment:
      <<: *worker-environment
      BLOCKQ_MODEL: ${RERANKER:-cross-encoder/ms-marco-MiniLM-L6-v2}

  worker-gpu:
    <<: *worker
    profiles: [gpu, vllm]
    build: {context: ., target: gpu, args: [VLLM_VERSION]}
    command:
      - worker
      - --device
      - cuda:${GPU:-0}
      # The number of GPUs must divide the model's attention heads, of which the default model has 9.
      - --tensor-parallel
      - ${TENSOR_PARALLEL_SIZE:-${BLOCKQ_TENSOR_PARALLEL:-1}}
    shm_size: 16gb # vLLM's processes talk through shared memory
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  prometheus:
    profiles: [prometheus]
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]
    volumes: ["./deploy/prometheus:/etc/prometheus:ro", "metrics:/prometheus"]
    depends_on: [gateway]
    healthcheck:
      <<: *health
      test: [CMD, promtool, check, ready]

volumes:
  queue:
  jobs:
  models:
  metrics:
