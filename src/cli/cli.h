/* What the subcommands share. Each is a file in cmd/, and a row of the table in main.c. */
#pragma once
#include "cli/options.h"
#include "node/quotas.h"

enum {
    EXIT_TROUBLE = 1,
    EXIT_USAGE = 2,
    /* Of `run`, as with timeout(1). */
    EXIT_TIMED_OUT = 124,
    EXIT_NOT_RUN = 125,
    EXIT_CANNOT_EXECUTE = 126,
    EXIT_NOT_FOUND = 127,
};

/* Runs before any subcommand. */
void cli_init(int argc, char **argv);

/* What ps and pkill see of a helper process: its name, and then as many of the words as fit. It overwrites
 * the strings of argv. */
void set_process_title(const char *name, char *const *words);

/* To append where a name has led to an ended quota of root's, which hides any other of that name. */
const char *other_users_hint(void);

/* Prints what is wrong with the variables or the config file. */
bool config_is_valid(void);
