/* The quotas that a process belongs to, innermost first. docs/settings.md gives the order of the search. */
#pragma once
#include "ledger/ledger.h"
#include "quota/effective_config.h"

enum {
    NESTING_MOST = 4,
    CHAIN_LEVELS = NESTING_MOST + 3, /* the scheduler's, the user's and the machine's quotas come on top */
};

struct chain {
    int depth;
    struct ledger levels[CHAIN_LEVELS];
    const struct ledger *scheduled; /* the level that is the scheduler's quota, or NULL */
    bool scheduled_was_idle;
};

/* Opens every level, creating what the instructions describe. */
bool chain_open(struct chain *chain, const struct instructions *instructions, struct error *error);
void chain_close(struct chain *chain);

/* Whether some level has a memory limit that must hold even at the price of a failed allocation. */
bool chain_is_strict(const struct chain *chain);

/* Each level's limit on a GPU, or NO_LIMIT; returns the tightest. */
uint64_t chain_limits(const struct chain *chain, const struct gpu_id *gpu, uint64_t limits[CHAIN_LEVELS]);
