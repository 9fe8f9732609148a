/* What a process has been told by the config file, the baked defaults, its variables, a scheduler and the
 * library's name, and which ledgers that leads to. Nothing here opens or creates a ledger. */
#pragma once
#include "hami/env.h"

struct effective_config {
    struct settings file, environment;
    struct hami_env hami;
    bool file_is_valid, environment_is_valid;
    struct error file_error, environment_error;
    char linked_ledger[LEDGER_PATH]; /* from the library's name, or "" */
};

void config_read(struct effective_config *config);

/* Whether GPU memory may be handed out uncounted if the chain cannot be opened. */
bool config_fails_open(const struct effective_config *config);
bool limits_fail_open(const struct limits *limits);

/* Whether the process asks for a quota of its own, inside those that it is in without asking. */
bool config_names_a_quota(const struct effective_config *config);

/* The ledgers of the config file's quotas, if it sets them up. The last gives the first that there is. */
bool config_machine_ledger(const struct effective_config *config, char path[LEDGER_PATH]);
bool config_user_ledger(const struct effective_config *config, char path[LEDGER_PATH]);
bool config_file_ledger(const struct effective_config *config, char path[LEDGER_PATH]);

/* The innermost ledger's path. */
bool config_own_ledger(const struct effective_config *config, char path[LEDGER_PATH], struct error *error);
