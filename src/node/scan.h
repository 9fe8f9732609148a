/* Finds every quota on the machine that the caller may read. The caller may be root and the files a tenant's,
 * so who a quota belongs to is taken from where its file lies and who owns it, never from what it says. */
#pragma once
#include "ledger/snapshot.h"
#include "node/containers.h"
#include "quota/paths.h"

enum {
    SEARCH_DIRS_MAX = 32
};

struct search_dirs {
    size_t count;
    char directories[SEARCH_DIRS_MAX][LEDGER_PATH];
    const char *pod_logs; /* NULL for the kubelet's usual folder */
};

struct found_quota {
    struct quota_snapshot snapshot;
    struct quota_name name;
    struct container container;
    uint64_t inode;
    int64_t last_launch;              /* see hami/read.h; 0 for a ledger that is in no cache */
    bool is_container_quota;          /* the container's quota, not one made inside it */
    const struct found_quota *parent; /* which counts all of this one's use too; never part of a cycle */
};

struct scan {
    size_t count;
    struct found_quota **quotas; /* by path */
    size_t unreadable;           /* ledgers */
    size_t truncated_count;      /* users and containers that have more than a search will read */
    struct error warning;        /* the first of either kind, or "" */
};

/* These serve --dir and --pod-logs, and say what is wrong. */
bool search_dirs_add(struct search_dirs *dirs, const char *directory);
bool search_dirs_set_pod_logs(struct search_dirs *dirs, const char *directory);

/* Changes the working directory while it runs. */
void scan_quotas(struct scan *scan, const struct search_dirs *dirs);
void scan_free(struct scan *scan);
