# Any Debian or Ubuntu image that has Python 3.11 or later, or can install it. A torch in it is kept.
ARG BASE_IMAGE=nvidia/cuda:13.0.1-base-ubuntu24.04

FROM ${BASE_IMAGE} AS base
USER root
# torch.compile needs the compiler, and NCCL loads the verbs libraries for InfiniBand and RoCE.
ARG PACKAGES="g++ python3-dev libibverbs1 ibverbs-providers"
RUN if ! python3 -c "import ensurepip" 2>/dev/null; then PACKAGES="$PACKAGES python3-venv ca-certificates"; fi \
 && if [ -n "$PACKAGES" ]; then \
      apt-get update \
      && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends $PACKAGES \
      && rm -rf /var/lib/apt/lists/*; \
    fi

FROM base AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
# pip's arguments for torch. With an --index-url, it can be a CPU build.
ARG TORCH="torch==2.13.0"
RUN python3 -m venv --system-site-packages /opt/outlast \
 && { /opt/outlast/bin/python -c "import torch" 2>/dev/null || /opt/outlast/bin/pip install $TORCH; }
# Further extras, such as "tensorboard,wandb".
ARG EXTRAS=""
COPY . /source
RUN /opt/outlast/bin/pip install "/source[gcs,azure${EXTRAS:+,$EXTRAS}]"

FROM base
COPY --from=build /opt/outlast /opt/outlast
RUN useradd --uid 10001 --user-group --create-home --home-dir /app outlast
# torch asks for the user's name, which fails without USER if the pod is given another uid.
ENV PATH=/opt/outlast/bin:$PATH HOME=/app USER=outlast OUTLAST_METRICS_HOST=0.0.0.0
USER 10001:10001
WORKDIR /app
EXPOSE 9477
# With no shell between, SIGTERM reaches the agent. It also reaps the orphans that PID 1 inherits.
ENTRYPOINT ["outlast"]
CMD ["--help"]
