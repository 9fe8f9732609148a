# HAMi's device plugin with gpuquota in HAMi-core's place. Build it in the unpacked release tarball.
# With --target rollback it keeps HAMi-core, for going back without ending running jobs.
ARG VERSION=v2.10.0
ARG BASE=docker.io/projecthami/hami:${VERSION}
FROM ${BASE} AS rollback
COPY share/gpuquota/kubernetes/cp-by-rename /usr/local/bin/cp

FROM rollback
# The plugin prefers the file that is named after its own version.
ARG VERSION
COPY lib/gpuquota/libgpuquota.so /k8s-vgpu/lib/nvidia/libvgpu.so.${VERSION}
