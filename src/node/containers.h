/* Which container a folder of ledgers belongs to, from what can be known on the node. All text is defused. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define POD_LOGS "/var/log/pods"

/* What is unknown is "". */
struct container {
    uint64_t key; /* names its folder; 0 for no container */
    char name[128], pod_uid[64];
    char pod[256], namespace[64]; /* the pod is called by its UID if its name cannot be found */
};

/* Whether this is certainly <pod UID>_<container>. */
bool names_a_pod(const char *folder);

/* The folder is called <pod UID>_<container>, or by a container's ID. */
void container_from_folder(struct container *container, const char *folder, uint64_t key);

/* The kubelet's log folder, whose entries are called <namespace>_<pod>_<UID>. It is read at the
 * first need. */
struct pod_names {
    const char *folder;
    bool is_read;
    int count;
    struct dirent **entries;
};

void container_find_pod(struct container *container, struct pod_names *names);
void pod_names_free(struct pod_names *names);
