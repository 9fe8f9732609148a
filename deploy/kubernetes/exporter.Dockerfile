# The image that exporter.yaml runs. Build it in the unpacked release tarball.
ARG BASE=docker.io/library/debian:12-slim
FROM ${BASE}
RUN apt-get update && apt-get install -y --no-install-recommends libmicrohttpd12 && rm -rf /var/lib/apt/lists/*
COPY bin/gpuquota /usr/local/bin/gpuquota
ENTRYPOINT ["gpuquota"]
