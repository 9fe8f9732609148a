# Volcano's vGPU device plugin with gpuquota in HAMi-core's place. Build it in the unpacked release tarball.
ARG BASE=docker.io/projecthami/volcano-vgpu-device-plugin:v1.12.0
FROM ${BASE}
COPY lib/gpuquota/libgpuquota.so /k8s-vgpu/lib/nvidia/libvgpu.so
