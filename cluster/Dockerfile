# One image for the head and the workers. From the repository's root:
#   docker build --file cluster/Dockerfile --tag truetune:0.2.0 .
# torch's wheel brings CUDA and NCCL, so a node needs only NVIDIA's driver and container toolkit.
FROM python:3.11-slim

# Triton compiles with gcc, KubeRay's probes use wget, and the cluster launcher uses ssh and rsync.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev openssh-client procps rsync wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/truetune
COPY pyproject.toml constraints.txt README.md ./
COPY platform platform
RUN pip install --no-cache-dir --constraint constraints.txt .
# For a RayJob, which uploads nothing.
COPY jobs jobs

ENV RAY_USAGE_STATS_ENABLED=0
