/* Finds quotas and reads them, for the verbs that report. */
#pragma once
#include "cli/cli.h"
#include "ledger/snapshot.h"

#define CDI_LEDGER "container.ledger"

struct quota_list {
    size_t count, room;
    struct quota_snapshot *items;
    size_t unreadable; /* each has been reported */
};

/* Opens the control device once, if there is one. */
const struct ctl_file *control_file(void);

/* Whether a file of this name, in a container's directory, holds the quota of the container as a whole. */
bool is_container_quota_file(const char *file);

/* Active before ended, then newer before older. */
bool quota_sorts_before(const struct quota_snapshot *quota, const struct quota_snapshot *other);

/* A name that starts with / or is no quota's is the path of a ledger, a cache or a container's directory.
 * Without a name it is the caller's own quota. */
bool find_quota(const char *name, char path[LEDGER_PATH], struct error *error);

bool quotas_add(struct quota_list *list, const char *path, unsigned flags, struct error *error);

/* The user's quotas and the config file's, active ones first, then the newest first. */
void quotas_add_all(struct quota_list *list, unsigned flags);
void quotas_free(struct quota_list *list);

/* Calls the visitor with the path of each file in a directory whose name has the suffix. */
void visit_files(const char *directory, const char *suffix, void (*visit)(const char *path, void *context),
                 void *context);

/* The quota itself comes first. An enclosing one that cannot be read is left out. Free with quotas_free. */
bool ancestors_read(struct quota_list *ancestors, const char *path, struct error *error);

/* The tightest limit on a GPU from this level outwards, or NO_LIMIT. */
uint64_t ancestors_limit(const struct quota_list *ancestors, size_t first, const struct gpu_id *id);
