# KAI's resource isolator with gpuquota in HAMi-core's place. Build it in the unpacked release tarball.
# With --target rollback it keeps HAMi-core, for going back without ending running jobs.
ARG BASE=docker.io/projecthami/kai-resource-isolator:latest
FROM ${BASE} AS rollback
COPY share/gpuquota/kubernetes/cp-by-rename /usr/local/bin/cp

FROM rollback
COPY lib/gpuquota/libgpuquota.so /artifacts/libvgpu.so
