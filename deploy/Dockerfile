# NOT RUN: no container engine has built this file.
#
# Its context is dist/, as `MOEBIUS_CUDA=1 scripts/package` leaves it; see docs/deployment.md. The binary needs nothing
# of NVIDIA's but the driver, which the container runtime mounts, and NCCL, for GPUs that cannot exchange directly.
FROM python:3.12-slim AS nccl
RUN pip install --no-cache-dir --no-deps --target /nccl nvidia-nccl-cu13==2.30.7

FROM debian:12-slim

# The certificates are for the hub. A new volume takes the owner of the folder that it is mounted on.
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates && rm -rf /var/lib/apt/lists/* \
    && install --directory --owner 10001 --group 10001 /models
COPY --from=nccl /nccl /opt/nccl
ADD moebius.tar.gz /opt/

ENV PATH=/opt/moebius/bin:$PATH HF_HOME=/models NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    MOEBIUS_NCCL_LIBRARY=/opt/nccl/nvidia/nccl/lib/libnccl.so.2
USER 10001:10001
EXPOSE 8000
ENTRYPOINT ["moebius", "serve", "--host", "0.0.0.0"]
