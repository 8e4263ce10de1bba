# One image for the head, the trainers and the decode nodes. From the repository's root:
#   docker build -f cluster/Dockerfile -t ingest:0.2.0 .
# torch's wheel brings CUDA 13's libraries. The node brings the driver, which has to be 580 or later.
FROM python:3.11-slim-bookworm

# Ray's launcher needs ssh and rsync, KubeRay's probes wget, and `ray stop` ps. On a GPU, torch
# compiles some kernels with Triton when they are first used, and that needs a C compiler.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ffmpeg gcc libc6-dev openssh-client procps rsync wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/ingest
COPY pyproject.toml README.md LICENSE ./
COPY ingest ingest
COPY train train
# The launcher's autoscaler calls AWS through boto3. KubeRay's file names this release of Ray.
RUN pip install --no-cache-dir '.[cluster,hub,hdf5,lance,mcap,rlds,zarr]' \
    'ray==2.61.0' 'torchcodec>=1.0' boto3

ENV RAY_USAGE_STATS_ENABLED=0 NVIDIA_DRIVER_CAPABILITIES=compute,utility,video
# With Ray's defaults, a node that is unreachable for 30 s is lost for good, and the run restarts.
ENV RAY_health_check_failure_threshold=7 RAY_grpc_keepalive_timeout_ms=90000
