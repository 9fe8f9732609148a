/* The quotas that a process belongs to, innermost first. docs/settings.md gives the order of the search. */
#pragma once
#include "ledger/ledger.h"
#include "quota/effective_config.h"

enum {
    NESTING_MAX = 4,
    LEVELS_MAX = NESTING_MAX + 3, /* the scheduler's, the user's and the machine's quotas come on top */
};

struct hierarchy {
    int depth;
    struct ledger levels[LEVELS_MAX];
    const struct ledger *hami; /* the level that is the scheduler's quota, or NULL */
    bool hami_was_idle;
};

/* Opens every level, creating what the instructions describe. */
bool hierarchy_open(struct hierarchy *hierarchy, const struct effective_config *config, struct error *error);
void hierarchy_close(struct hierarchy *hierarchy);

/* Whether some level has a memory limit that must hold even at the price of a failed allocation. */
bool hierarchy_is_strict(const struct hierarchy *hierarchy);

/* Each level's limit on a GPU, or NO_LIMIT; returns the tightest. */
uint64_t hierarchy_limits(const struct hierarchy *hierarchy, const struct gpu_id *gpu,
                          uint64_t level_limits[LEVELS_MAX]);
