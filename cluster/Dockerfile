# One image for the head and the workers. From the folder that holds cluster/:
#   docker build --file cluster/Dockerfile --build-context package=platform/truetune --tag truetune:0.4.0 .
# torch's wheel brings CUDA and NCCL, so a node needs only NVIDIA's driver and container toolkit.
# On AWS, add --build-arg EFA_VERSION=latest, or a release of AWS's EFA installer from 1.42 on.
FROM python:3.11-slim-bookworm

# The kernels and Triton compile with gcc, KubeRay's probes use wget, and the cluster launcher uses ssh and rsync.
# NCCL reaches InfiniBand and RoCE through libibverbs. Without that, or EFA's plugin, it falls back to slow sockets.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev openssh-client procps rsync wget \
        ibverbs-providers libibverbs1 librdmacm1 \
    && rm -rf /var/lib/apt/lists/*

ARG EFA_VERSION
RUN if [ -n "$EFA_VERSION" ]; then \
        wget -qO- "https://efa-installer.amazonaws.com/aws-efa-installer-$EFA_VERSION.tar.gz" | tar -xz -C /tmp \
        && cd /tmp/aws-efa-installer && apt-get update \
        && ./efa_installer.sh --yes --skip-kmod --skip-limit-conf --no-verify \
        && rm -rf /tmp/aws-efa-installer /var/lib/apt/lists/*; \
    fi
ENV LD_LIBRARY_PATH=/opt/amazon/ofi-nccl/lib:/opt/amazon/ofi-nccl/lib/x86_64-linux-gnu:/opt/amazon/efa/lib

WORKDIR /opt/truetune
COPY constraints.txt cluster/runtime-env-pip.yaml ./
RUN sed -n 's/^  - \([a-z]\)/\1/p' runtime-env-pip.yaml > requirements.txt
RUN pip install --no-cache-dir --constraint constraints.txt --requirement requirements.txt
COPY --from=package . lib/truetune
# For a RayJob, which uploads nothing.
COPY jobs jobs

ENV PYTHONPATH=/opt/truetune/lib RAY_USAGE_STATS_ENABLED=0
