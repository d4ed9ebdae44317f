# One image for the head and the workers. From the folder that holds cluster/:
#   docker build --file cluster/Dockerfile --build-context package=platform/truetune --tag truetune:0.4.0 .
# torch's wheel brings CUDA and NCCL, so a node needs only NVIDIA's driver and container toolkit.
FROM python:3.11-slim

# The kernels and Triton compile with gcc, KubeRay's probes use wget, and the cluster launcher uses ssh and rsync.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev openssh-client procps rsync wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/truetune
COPY constraints.txt cluster/runtime-env-pip.yaml ./
RUN sed -n 's/^  - \([a-z]\)/\1/p' runtime-env-pip.yaml > requirements.txt
RUN pip install --no-cache-dir --constraint constraints.txt --requirement requirements.txt
COPY --from=package . lib/truetune
# For a RayJob, which uploads nothing.
COPY jobs jobs

ENV PYTHONPATH=/opt/truetune/lib RAY_USAGE_STATS_ENABLED=0
