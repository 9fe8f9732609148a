/* Which container a directory of ledgers belongs to, as far as the node can tell. All text is sanitized. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define CLAIMS_DIR "/claims/"
#define POD_LOGS "/var/log/pods"
#define CONTAINER_LABEL_PREFIX "container " /* then the start of its ID */

/* What is unknown is "". */
struct container {
    uint64_t key; /* identifies its directory; 0 for no container */
    char name[128], pod_uid[64];
    char pod[256], namespace[64]; /* the pod is called by its UID if its name cannot be found */
    bool is_claim;                /* the name is the UID of a claim of HAMi's DRA driver */
};

/* Whether the name has the form <pod UID>_<container>. */
bool is_pod_directory(const char *dir);

/* The directory is named <pod UID>_<container>, or by a container's ID. */
void container_from_directory(struct container *container, const char *dir, uint64_t key);

/* The kubelet's log directory, whose entries are named <namespace>_<pod>_<UID>. It is read on first use. */
struct pod_names {
    const char *dir;
    bool is_read;
    int count;
    struct dirent **entries;
};

void container_find_pod(struct container *container, struct pod_names *names);
void pod_names_free(struct pod_names *names);
