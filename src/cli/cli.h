/* What the subcommands share. Each is a file in cmd/, and a row of the table in main.c. */
#pragma once
#include "cli/options.h"
#include "quota/hierarchy.h"

enum {
    EXIT_TROUBLE = 1,
    EXIT_USAGE = 2,
    /* Of `run`, as with timeout(1). */
    EXIT_NOT_RUN = 125,
    EXIT_CANNOT_EXECUTE = 126,
    EXIT_NOT_FOUND = 127,
};

struct cli_context {
    struct effective_config config;
    bool is_preloaded; /* the library is loaded in this process, and is bypassed */
};

/* Describes this process. cli_init fills it in, before any subcommand runs. */
extern const struct cli_context *const ctx;
void cli_init(void);

/* Prints what is wrong with the variables or the config file. */
bool config_is_valid(void);

bool is_in_a_quota(const struct cli_context *process);

/* The ledger of the quota that this process itself is in, if it is in one. */
bool own_ledger(char path[LEDGER_PATH]);
