/* Finds every quota on the machine that the caller may read, and works out which lie inside which. The caller
 * may be root and the files a user's, so a quota's owner and container are taken from the file's owner and
 * location, never from its contents. */
#pragma once
#include "node/containers.h"
#include "node/quotas.h"
#include "quota/record.h"

enum {
    QUOTA_LABEL_MAX = 400
};

struct found_quota {
    struct quota_snapshot snapshot;
    struct quota_name name;
    char label[QUOTA_LABEL_MAX]; /* what people call it: quota_label, or its container */
    struct container container;
    uint64_t inode;
    int64_t last_launch;              /* see hami/read.h; 0 for a ledger that is not in a cache file */
    bool is_container_quota;          /* the container's quota, not one made inside it */
    const struct found_quota *parent; /* which counts all of this one's use too; never part of a cycle */
};

struct scan {
    size_t count;
    struct found_quota **quotas; /* sorted by path, so those of one container are adjacent */
    size_t unreadable;           /* ledgers */
    size_t truncated_count;      /* users and containers that have more ledgers than a scan reads */
    struct error warning;        /* about the first of either kind, or "" */
};

void scan_quotas(struct scan *scan, const struct search_dirs *dirs);
void scan_free(struct scan *scan);

/* The label of the quota at this path, wherever it is. Only a container's takes a scan. */
void label_of_quota(const char *path, char label[QUOTA_LABEL_MAX]);

/* The label of the outermost quota around this one that awaits `resume`; false if there is none. */
bool find_suspended_ancestor(const char *path, char label[QUOTA_LABEL_MAX]);

/* Whether the quota lies in the one whose ledger has this identity, at any depth. */
bool quota_is_inside(const struct found_quota *quota, uint64_t identity);

/* NULL if the scan has not found the path. */
const struct found_quota *scan_at_path(const struct scan *scan, const char *path);

/* Whether the scan has read the ledger of this record's quota. */
bool scan_has_ledger(const struct scan *scan, const struct record *record);

/* Gives each claim the pod and the container that have it mounted, if one is running (claims.c). */
void scan_find_claim_pods(struct scan *scan);

/* Sets every quota's parent (tree.c). */
void scan_link_parents(struct scan *scan);

/* The quota of the container that quotas[index] is in, or NULL. A restarted container may leave an old cache
 * file beside the current one. */
const struct found_quota *scan_container_quota(const struct scan *scan, size_t index);
