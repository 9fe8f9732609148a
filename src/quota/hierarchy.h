/* The quotas that a process is in, innermost first: its own, those that `run` nested it in, and then the
 * system quotas (the scheduler's, the user's and the machine's). Nothing here has unsynchronised state. */
#pragma once
#include "ledger/ledger.h"
#include "quota/effective_config.h"

enum {
    NESTING_MAX = 4,
    LEVELS_MAX = NESTING_MAX + SYSTEM_QUOTAS,
};

struct hierarchy {
    int depth;
    int own_depth; /* the levels before the system quotas */
    struct ledger levels[LEVELS_MAX];
    const struct ledger *hami; /* the level that is the scheduler's quota, or NULL */
    bool hami_was_idle;
    bool is_implicit;  /* no setting asked for a quota, so the one level is the user's default quota */
    unsigned borrowed; /* a bit for each level that another hierarchy has opened */
};

/* The quota that directly encloses the one at `path`; false if there is none. stored_parent is what that
 * ledger records (ledger_parent). The library and every command find enclosing quotas through this. */
bool hierarchy_parent(const struct system_quotas *system, const char *path, const char *stored_parent,
                      char parent[LEDGER_PATH]);

/* Opens every level, creating the ledgers that are missing, and applies the settings' limits to them. */
bool hierarchy_open(struct hierarchy *hierarchy, const struct effective_config *config, struct error *error);
void hierarchy_close(struct hierarchy *hierarchy);

/* For a process that has changed its effective user, with a config that was read since. Keeps the levels of
 * `previous`, which the new user may not be allowed to open, but swaps the user's quota, or an implicit
 * default one. `previous` must stay open: closing `next` leaves the shared levels alone. */
bool hierarchy_open_for_user(struct hierarchy *next, const struct hierarchy *previous,
                             const struct effective_config *config, struct error *error);

/* For a process that makes the quota at `path` inside its own: opens the process's hierarchy, and gives the
 * parent to store in the new ledger. */
bool hierarchy_open_around(struct hierarchy *enclosing, const struct effective_config *config,
                           const char *path, char stored_parent[LEDGER_PATH], struct error *error);

/* Whether some level has a memory limit that must hold even if an allocation then fails. */
bool hierarchy_is_strict(const struct hierarchy *hierarchy);

/* Each level's limit on a GPU, or NO_LIMIT; returns the tightest. */
uint64_t hierarchy_limits(const struct hierarchy *hierarchy, const struct gpu_id *gpu,
                          uint64_t level_limits[LEVELS_MAX]);

/* What the card and the quotas around this level allow it on a GPU. */
uint64_t hierarchy_parent_limit(const struct hierarchy *hierarchy, int level, const struct gpu_id *gpu);

/* The identity of the innermost quota around this level that was placed or has a reservation, or 0. */
uint64_t hierarchy_scope(const struct hierarchy *hierarchy, int level);

/* The shortest idle time after which any level is suspended, or 0. */
int64_t hierarchy_idle_suspend(const struct hierarchy *hierarchy);

/* The lowest priority that any level gives, or 0 if none gives one. */
uint32_t hierarchy_priority(const struct hierarchy *hierarchy);
