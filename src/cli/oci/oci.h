/* The two hooks of the CDI spec. The runtime calls them on the host, with the container's state on stdin. */
#pragma once
#include <limits.h>

#include "util/error.h"

/* Inside the container. The directory is at the top, so that its path passes no symbolic link of the image.
 */
#define CONTAINER_DIR ".gpuquota"
#define CONTAINER_LIBRARY "/" CONTAINER_DIR "/lib/libgpuquota.so"
#define CONTAINER_PROGRAM "/" CONTAINER_DIR "/bin/gpuquota"

/* Called once for each preset chosen, with its lines for the container's config file. In both, `id` replaces
 * the runtime's ID as the name of the container's directory, unless it is NULL. */
bool oci_hook_create(const char *id, const char *setting, struct error *error);

/* Also deletes the container's files from the node directory, unless that is NULL. */
bool oci_hook_stop(const char *id, const char *node_dir, struct error *error);

/* What the runtime says of the container (state.c). */
struct oci_container {
    char id[NAME_MAX + 1]; /* valid as a file name */
    char bundle[PATH_MAX], root[PATH_MAX];
    int pid; /* 0 once it has stopped */
};

/* Reads the state from stdin. It has everything but the root. */
bool oci_read_state(struct oci_container *container, const char *id, struct error *error);

/* From the bundle's config.json. */
bool oci_find_root(struct oci_container *container, struct error *error);
