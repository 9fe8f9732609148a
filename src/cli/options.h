/* Subcommands and their options. Each option is declared once, as an argp_option: the parser, --help, the
 * man page and the shell completions all derive from that declaration. */
#pragma once
#include <argp.h>
#include <stdbool.h>
#include <stddef.h>

enum {
    /* Keys start here, because argp makes a short option of every printable key. */
    KEY_FIRST = 256,
    /* A flag for OPTION_ARG_OPTIONAL: the value may also be the next word. */
    OPTION_ARG_NEXT_WORD = 0x100,
    OPTION_GROUPS_MAX = 4,
};

/* After an option's row: keeps a released abbreviation of it, which a newer option would make ambiguous. */
#define ABBREVIATION(prefix)                          \
    {                                                 \
        prefix, .flags = OPTION_ALIAS | OPTION_HIDDEN \
    }

/* Becomes one argp child parser. The completions offer files for a value named FILE or DIR, and the
 * alternatives for one named "a|b". */
struct option_group {
    const struct argp_option *options;
    /* Prints a message if it returns false. */
    bool (*apply)(int key, const char *value, void *target);
};

/* The flags of the settings table. The target is a struct settings. */
extern const struct option_group limit_options;
/* --json. The target is a bool. */
extern const struct option_group json_option;
/* --dir and --pod-logs. The target is a struct places. */
extern const struct option_group search_options;
/* --user and --dir, for a command that takes a NAME. They go into ctx->lookup, and need no target. */
extern const struct option_group lookup_options;

/* For such a command's notes. */
#define NAME_NOTE                                                                                          \
    "NAME is any name that top shows (a quota, a user, POD/CONTAINER, a container's ID or a PID), or the " \
    "path of a ledger, a HAMi cache file or a container's directory. Your own quotas are tried first. "

/* What the words that are not options mean. */
enum operands {
    OPERANDS_NONE,
    OPERANDS_QUOTA,   /* at most one */
    OPERANDS_FILE,    /* any number */
    OPERANDS_COMMAND, /* the first one ends the options */
    OPERANDS_USER,    /* at most one */
};

struct command {
    const char *name, *summary;
    enum operands operands;
    const char *usage; /* of the operands, such as "[NAME]" */
    const char *notes; /* printed after the options */
    struct {
        const struct option_group *group;
        size_t offset; /* of its target, in what parse_options is given */
    } groups[OPTION_GROUPS_MAX];
    bool is_unlisted;
    int (*main)(const struct command *command, int argc, char **argv);
};

/* Applies the options and returns the operands, followed by NULL. Returns NULL after printing what is wrong.
 * Exits after --help. */
char **parse_options(const struct command *command, int argc, char **argv, void *arguments);

/* Prints the message with a pointer to --help, and returns false. */
bool usage_error(const struct command *command, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* From 0.1 to 3600. Prints a message if it returns false. */
bool parse_seconds(const char *flag, const char *text, double *seconds);

/* Prints the declarations as JSON, for scripts/manual.py. The list ends with NULL. */
void describe_commands(const struct command *const *commands);
