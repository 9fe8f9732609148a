# KAI's resource isolator with gpuquota in HAMi-core's place. Build it in the unpacked release tarball.
ARG BASE=docker.io/projecthami/kai-resource-isolator:latest
FROM ${BASE}
COPY lib/gpuquota/libgpuquota.so /artifacts/libvgpu.so
