/* Finds a quota by name or path, or all of the caller's, and reads them as snapshots. */
#pragma once
#include "ledger/snapshot.h"
#include "quota/hierarchy.h"

/* A process and its settings, which decide where quotas are looked for. */
struct cli_context {
    struct effective_config config;
    bool is_preloaded; /* the library is loaded in it, and is bypassed */
};

/* This process, once context_init has read its settings. */
extern const struct cli_context *const ctx;
void context_init(bool is_preloaded);

bool is_in_a_quota(const struct cli_context *process);

/* The ledger of the quota that this process is in, if it is in one. */
bool own_ledger(char path[LEDGER_PATH]);

/* Opens the driver's control device once, if there is one. */
const struct ctl_file *control_file(void);

/* Whether a file of this name, in a container's directory, holds the quota of the container as a whole. */
bool is_container_quota_file(const char *name);

/* If the name starts with / or no quota has it, it is taken as the path of a ledger, a cache file or a
 * container's directory, or a number as a PID. NULL stands for the caller's own quota. */
bool find_quota(const char *name, char path[LEDGER_PATH], struct error *error);

/* For find_quota (by_pid.c). The second improves the error if a colleague has a quota of that name. */
bool find_quota_of_process(int32_t pid, char path[LEDGER_PATH], struct error *error);
void note_if_name_is_anothers(const char *name, struct error *error);

/* A zeroed list is empty. Free it with quotas_free, also after a failure. */
struct quota_list {
    size_t count;
    struct quota_snapshot *items;
    size_t unreadable; /* ledgers that quotas_add_all has warned of */
};

bool quotas_add(struct quota_list *list, const char *path, unsigned flags, struct error *error);

/* Adds the user's quotas and the config file's, and sorts the list. */
void quotas_add_all(struct quota_list *list, unsigned flags);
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

const char *quota_state_name(const struct quota_snapshot *quota);

/* The quota's compute share of the GPU, from 0 to 1; NaN if it has none. */
double share_on_gpu(const struct gpu_snapshot *gpu);
