/* Finds every quota on the machine that the caller may read. The caller may be root and the files a tenant's,
 * so who a quota belongs to is taken from where its file lies and who owns it, never from what it says. */
#pragma once
#include "ledger/snapshot.h"
#include "node/containers.h"
#include "quota/paths.h"

enum {
    PLACES_MOST = 32
};

struct places {
    size_t count;
    char directories[PLACES_MOST][LEDGER_PATH];
    const char *pod_logs; /* NULL for the kubelet's usual folder */
};

struct found_quota {
    struct quota_snapshot view;
    struct quota_name name;
    struct container container;
    uint64_t inode;
    int64_t last_launch;              /* see hami/read.h; 0 for a ledger that is in no cache */
    bool is_containers_own;           /* the container's quota, not one made inside it */
    const struct found_quota *parent; /* which counts all of this one's use too; never part of a cycle */
};

struct findings {
    size_t count;
    struct found_quota **quotas; /* by path */
    size_t unreadable;           /* ledgers */
    size_t cut_short;            /* users and containers that have more than a search will read */
    struct error trouble;        /* the first of either kind, or "" */
};

/* These serve --dir and --pod-logs, and say what is wrong. */
bool places_add(struct places *places, const char *directory);
bool places_set_pod_logs(struct places *places, const char *directory);

/* Changes the working directory while it runs. */
void search_quotas(struct findings *findings, const struct places *places);
void findings_free(struct findings *findings);
