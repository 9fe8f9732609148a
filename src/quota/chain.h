/* The quotas that a process belongs to, innermost first. docs/settings.md gives the order of the search. */
#pragma once
#include "config/aliases.h"
#include "ledger/ledger.h"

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

/* What the process has been told. */
struct instructions {
    struct settings conf, environment;
    struct scheduling scheduling;
    bool conf_is_good, environment_is_good;
    struct error conf_error, environment_error;
    char linked_ledger[LEDGER_PATH]; /* from the library's name, or "" */
};

void instructions_read(struct instructions *instructions);

/* Whether GPU memory may be handed out uncounted if the chain cannot be opened. */
bool instructions_are_lenient(const struct instructions *instructions);

/* The ledger of the config file's quota for the machine, or else for this user, if it sets one up. */
bool instructions_conf_ledger(const struct instructions *instructions, char path[LEDGER_PATH]);

/* The innermost ledger's path, without opening anything. */
bool instructions_own_ledger(const struct instructions *instructions, char path[LEDGER_PATH],
                             struct error *error);

/* Opens every level, creating what the instructions describe. */
bool chain_open(struct chain *chain, const struct instructions *instructions, struct error *error);
void chain_close(struct chain *chain);

/* Whether some level has a memory limit that must hold even at the price of a failed allocation. */
bool chain_is_strict(const struct chain *chain);

/* Each level's limit on a GPU, or NO_LIMIT; returns the tightest. */
uint64_t chain_limits(const struct chain *chain, const struct gpu_id *gpu, uint64_t limits[CHAIN_LEVELS]);
