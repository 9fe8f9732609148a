/* What the verbs share. Each verb is a file of its own. */
#pragma once
#include <getopt.h>

#include "quota/hierarchy.h"

enum {
    EXIT_TROUBLE = 1,
    EXIT_USAGE = 2,
    /* Of `run`, as with timeout(1). */
    EXIT_NOT_RUN = 125,
    EXIT_CANNOT_EXECUTE = 126,
    EXIT_NOT_FOUND = 127,
};

struct verb {
    const char *name, *usage, *summary;
    int place;           /* in --help */
    const char *options; /* the rest of its --help */
    int (*main)(const struct verb *verb, int argc, char **argv);
};

/* Defines a verb and enters it in the list, which the linker gathers. */
#define VERB(...)                                       \
    static const struct verb this_verb = {__VA_ARGS__}; \
    static const struct verb *const verb_entry __attribute__((section("verbs"), used)) = &this_verb

struct cli_context {
    struct effective_config config;
    bool is_preloaded; /* a copy of the library is in this process; it has been told to stand down */
};

extern struct cli_context ctx;

/* Says what is wrong with the variables or the config file. */
bool config_is_valid(void);

/* The ledger of the quota that this process itself is in, if it is in one. */
bool own_ledger(char path[LEDGER_PATH]);

enum {
    OPTION_BAD = '?',
    OPTION_END = -1
};

/* getopt_long, with --help served and mistakes reported. With stop_at_word, the first other word ends the
 * options. */
int next_option(const struct verb *verb, int argc, char **argv, const struct option *options,
                bool stop_at_word);

/* These two say what is wrong. */
bool no_word_is_left(const struct verb *verb, int argc, char **argv);
bool parse_seconds(const char *flag, const char *text, double *seconds);

/* For a verb whose only option is --json and which takes at most one name; name may be NULL if it
 * takes none. */
bool parse_report_arguments(const struct verb *verb, int argc, char **argv, bool *json, const char **name);

/* Applies the flag of the settings table that getopt_long found. */
bool apply_flag(const char *flag, const char *text, struct settings *settings);
