/* What a process has been told by the config file, the baked defaults, its variables, a scheduler and the
 * library's name, and which ledgers that leads to. Nothing here opens or creates a ledger. */
#pragma once
#include "hami/env.h"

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
bool terms_tolerate_errors(const struct terms *terms);

/* Whether the process asks for a quota of its own, inside those that it is in without asking. */
bool instructions_name_a_quota(const struct instructions *instructions);

/* The ledgers of the config file's quotas, if it sets them up. The last gives the first that there is. */
bool instructions_machine_ledger(const struct instructions *instructions, char path[LEDGER_PATH]);
bool instructions_user_ledger(const struct instructions *instructions, char path[LEDGER_PATH]);
bool instructions_conf_ledger(const struct instructions *instructions, char path[LEDGER_PATH]);

/* The innermost ledger's path. */
bool instructions_own_ledger(const struct instructions *instructions, char path[LEDGER_PATH],
                             struct error *error);
