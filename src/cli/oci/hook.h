/* The two hooks of the CDI spec. The runtime calls them on the host, with the container's state on stdin. */
#pragma once
#include "util/error.h"

/* Inside the container. The directory is at the top, so that its path passes no symbolic link of the image.
 */
#define CONTAINER_DIR ".gpuquota"
#define CONTAINER_LIBRARY "/" CONTAINER_DIR "/lib/libgpuquota.so"
#define CONTAINER_PROGRAM "/" CONTAINER_DIR "/bin/gpuquota"

/* Called once for each preset chosen, with its line for the container's config file. */
bool oci_hook_create(const char *setting, struct error *error);

bool oci_hook_stop(struct error *error);
