# The chart's image, with the node plugin and the exporter. Build it in the unpacked release tarball.
ARG BASE=docker.io/library/debian:13-slim

FROM ${BASE} AS plugin
RUN apt-get update && apt-get install -y --no-install-recommends golang-go golang-github-containerd-nri-dev
COPY share/gpuquota/nri /source
RUN cd /source && GO111MODULE=off GOPATH=/usr/share/gocode CGO_ENABLED=0 go build -o /gpuquota-nri

FROM ${BASE} AS runtime
RUN apt-get update && apt-get install -y --no-install-recommends libmicrohttpd12t64 && rm -rf /var/lib/apt/lists/*

FROM runtime
COPY --from=plugin /gpuquota-nri /usr/local/bin/gpuquota-nri
COPY bin/gpuquota /usr/local/bin/gpuquota
COPY lib/gpuquota/libgpuquota.so /usr/local/lib/gpuquota/libgpuquota.so
ENTRYPOINT ["gpuquota"]
