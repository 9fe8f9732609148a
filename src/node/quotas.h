/* Finds a quota by name or path, or all of the caller's, and reads them as snapshots. */
#pragma once
#include "ledger/snapshot.h"
#include "node/search_dirs.h"
#include "quota/hierarchy.h"

/* The values of --user and --dir, for commands that take a quota's name. */
struct lookup {
    bool has_user;
    uint32_t user;
    struct search_dirs dirs;
};

/* A process and its settings, which decide where quotas are looked for. */
struct cli_context {
    struct effective_config config;
    bool is_preloaded; /* the library is loaded in it, and is bypassed */
    struct lookup lookup;
};

/* This process, once context_init has read its settings. */
extern const struct cli_context *const ctx;
void context_init(bool is_preloaded);
struct lookup *context_lookup(void); /* for the options to fill in */

/* Whether --user, if it was given, names this owner. */
bool lookup_includes(uint32_t owner);

bool is_in_a_quota(const struct cli_context *process);

/* Root outside any quota, whose `set` the config file's locks and caps do not bind. */
bool is_administrator(void);

/* The ledger of the quota that this process is in, if it is in one. */
bool own_ledger(char path[LEDGER_PATH]);

/* The same, if it exists and there is no --user: what a command acts on if it is given no name. */
bool default_ledger(char path[LEDGER_PATH]);

/* Whether it is the quota that the config file gives its owner, or the one that all users share. */
bool is_users_quota(const struct quota_snapshot *quota);
bool is_machine_quota(const struct quota_snapshot *quota);

/* Opens the driver's control device once, if there is one. */
const struct ctl_file *control_file(void);

/* What the totals of these quotas leave for a GPU, or NO_LIMIT. */
uint64_t room_in_totals(struct hierarchy *hierarchy, const struct gpu_id *gpu);

/* Whether a file of this name, in a container's directory, holds the quota of the container as a whole. */
bool is_container_quota_file(const char *name);

/* How the error begins if nothing has the name. */
#define NO_SUCH_QUOTA "there is no quota named"

/* Takes the first that fits: an absolute path, a quota of the caller's, a name that `top` shows, a relative
 * path, a PID. A path is that of a ledger, a cache file or a container's directory. NULL stands for the
 * caller's own quota, or the one that the config file gives the --user. */
bool find_quota(const char *name, char path[LEDGER_PATH], struct error *error);

/* A zeroed list is empty. Free it with quotas_free, also after a failure. */
struct quota_list {
    size_t count;
    struct quota_snapshot *items;
    size_t unreadable; /* ledgers that quotas_add_all has warned of */
};

bool quotas_add(struct quota_list *list, const char *path, unsigned flags, struct error *error);

/* Adds the caller's quotas and the config file's, or with --user or --dir those of a scan. Sorts the list. */
void quotas_add_all(struct quota_list *list, unsigned flags);

/* Adds the quotas of the scan, and those that only a record leads to, as far as --user includes them. */
struct scan;
void quotas_add_scanned(struct quota_list *list, const struct scan *scan, unsigned flags);
bool quotas_include(const struct quota_list *list, uint64_t identity);
void quotas_sort(struct quota_list *list);
void quotas_free(struct quota_list *list);

/* Active before ended, then newer before older. */
bool quota_sorts_before(const struct quota_snapshot *quota, const struct quota_snapshot *other);

/* Reads a quota and then those that enclose it, innermost first. One of those that cannot be read is left
 * out. */
bool ancestors_read(struct quota_list *ancestors, const char *path, struct error *error);

/* The tightest limit on a GPU from this level outwards, or NO_LIMIT. */
uint64_t ancestors_limit(const struct quota_list *ancestors, size_t first, const struct gpu_id *id);

/* NULL if the quota has no entry for the GPU. */
const struct gpu_snapshot *snapshot_gpu(const struct quota_snapshot *quota, const struct gpu_id *id);

/* Whether the quota has asked the GPU for memory, or reserved some. Merely listing a GPU also gives it an
 * entry. */
bool gpu_was_used(const struct gpu_snapshot *gpu);

/* The part of a reservation that is neither used nor held, because another program has taken it. */
uint64_t reservation_shortfall(uint64_t reserved, uint64_t used, uint64_t held);

/* Whether one of its processes is in this range of states. */
bool has_member_in_state(const struct quota_snapshot *quota, enum member_state first, enum member_state last);

const char *quota_state_name(const struct quota_snapshot *quota);

/* The quota's compute share of the GPU, from 0 to 1; NaN if it has none. */
double share_on_gpu(const struct gpu_snapshot *gpu);
