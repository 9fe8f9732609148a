# Volcano's vGPU device plugin with gpuquota in HAMi-core's place. Build it in the unpacked release tarball.
# With --target rollback it keeps HAMi-core, for going back without ending running jobs.
ARG BASE=docker.io/projecthami/volcano-vgpu-device-plugin:v1.12.0
FROM ${BASE} AS rollback
COPY share/gpuquota/kubernetes/cp-by-rename /usr/local/bin/cp

FROM rollback
COPY lib/gpuquota/libgpuquota.so /k8s-vgpu/lib/nvidia/libvgpu.so
