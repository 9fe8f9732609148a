/* What an OCI runtime tells a hook about its container. */
#pragma once
#include <limits.h>

#include "util/error.h"

struct oci_container {
    char id[NAME_MAX + 1]; /* valid as a file name */
    char bundle[PATH_MAX], root[PATH_MAX];
    int pid; /* 0 once it has stopped */
};

/* Reads the state from stdin. It has everything but the root. */
bool oci_read_state(struct oci_container *container, struct error *error);

/* From the bundle's config.json. */
bool oci_find_root(struct oci_container *container, struct error *error);
