# `docker build .` makes the CPU image, and `docker build --target gpu .` one with CUDA and vLLM.
ARG PYTHON=python:3.11-slim-bookworm

FROM ${PYTHON} AS wheel
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev
COPY . /src
RUN pip wheel --no-deps --wheel-dir /wheel /src

FROM ${PYTHON} AS base
RUN apt-get update \
    && apt-get install -y --no-install-recommends libgomp1 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home blockq \
    && install -d -o blockq -g blockq /models /jobs
ENV HF_HOME=/models PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore PYTHONUNBUFFERED=1
WORKDIR /home/blockq
ENTRYPOINT ["blockq"]
CMD ["--help"]

FROM base AS gpu
# Triton and vLLM compile some code when a kernel first runs.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ libc6-dev \
    && rm -rf /var/lib/apt/lists/*
RUN pip install torch==2.13.0
COPY --from=wheel /wheel /wheel
RUN pip install "$(echo /wheel/*.whl)[worker,tables,s3]"
# This vLLM shares our torch and its Triton, but needs an older transformers.
ARG VLLM_VERSION=0.32.0
RUN python -m venv --system-site-packages /opt/vllm \
    && /opt/vllm/bin/pip install "vllm==${VLLM_VERSION#v}" \
    && ln -s /opt/vllm/bin/vllm /usr/local/bin/vllm
# What it compiles is kept with the models, and saves minutes at the next start.
ENV VLLM_CACHE_ROOT=/models/vllm
USER 10001

FROM base AS cpu
RUN pip install torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu
COPY --from=wheel /wheel /wheel
RUN pip install "$(echo /wheel/*.whl)[worker,tables,s3]"
USER 10001
