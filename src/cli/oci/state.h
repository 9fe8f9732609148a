/* What an OCI runtime tells a hook about its container. */
#pragma once
#include <limits.h>

#include "util/error.h"

struct oci_container {
    char id[NAME_MAX + 1]; /* fit to be a file's name */
    char bundle[PATH_MAX], root[PATH_MAX];
    int pid; /* 0 once it has stopped */
};

/* From stdin: all but the root. */
bool oci_read_state(struct oci_container *container, struct error *error);

/* From the bundle's config.json. */
bool oci_find_root(struct oci_container *container, struct error *error);
