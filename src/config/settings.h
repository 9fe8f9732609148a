/* The settings. To add one, add a row to setting_table in settings.c and describe it in gpuquota.conf(5).
 * The row gives its variable (GPUQUOTA_ON_ERROR), and with that its key in the config file (on_error), its
 * flag with the help text, and its parser. A setting of two words needs only a new enum quota_option; the
 * ledger then stores it, and ledger_option reads it. quota/effective_config.h says which source wins. */
#pragma once
#include <stddef.h>

#include "ledger/ledger.h"
#include "util/error.h"

#define SETTING_PREFIX "GPUQUOTA_"

struct settings {
    struct limits limits;
    struct limits user;     /* what the config file's sections allow the user of this process */
    bool has_headroom;      /* so that a headroom of 0 overrides a default */
    bool has_sections;      /* the config file has [users], [group NAME] or [user NAME] */
    bool has_none;          /* the config file says `none` above its first section */
    uint32_t locked;        /* by GPUQUOTA_LOCK: a bit for each row of the table */
    bool memory_is_implied; /* the memory limits are only those that the reservation implies */
    uint64_t max_reserve;   /* what this user may reserve on a GPU in all, as an amount; 0 for no cap */
    uint32_t max_priority;  /* in the config file a priority is the highest that this user may have, or 0 */
    char ledger[LEDGER_PATH], dir[LEDGER_PATH], node_dir[LEDGER_PATH];
};

struct setting {
    const char *name;
    struct {
        const char *name, *value, *help;
    } flag; /* of `run` and `set`; the name is NULL if there is none */
    bool (*parse)(const struct setting *setting, const char *text, struct settings *settings,
                  struct error *error);
    enum quota_option option;
    const char *words[2]; /* an option's values 1 and 2; the first is the default */
};

extern const struct setting setting_table[];
extern const size_t setting_count;

const struct setting *setting_named(const char *name);
const struct setting *setting_nearest(const char *name);

/* A key is a variable's name in either case, with or without the prefix. */
const struct setting *setting_of_key(const char *key, struct error *error);

/* The word for an option's value, the default included. */
const char *option_word(enum quota_option option, uint32_t value);

const char *priority_word(uint32_t stored);

/* Parses the text into the settings. An error begins with the origin, such as "--memory". */
bool setting_apply(const struct setting *setting, const char *origin, const char *text,
                   struct settings *settings, struct error *error);

/* For flags and the config file, where "none" takes the memory limit or the share off. False for other text.
 */
bool setting_apply_none(const struct setting *setting, const char *text, struct settings *settings);

/* Gives the settings that `locks` has locked the values that it has, and lowers the priority to its
 * highest. Returns the bits of those that had been set to something else. */
uint32_t settings_apply_locks(struct settings *settings, const struct settings *locks);

/* A reservation without a memory limit also sets that limit. False if it is certainly above a given one. */
bool settings_complete_reserve(struct settings *settings, struct error *error);

/* The value of an option, or of the headroom. */
struct short_text setting_mode_text(const struct setting *setting, const struct limits *limits);

/* For messages: "memory 2 GiB, 1=4 GiB, compute 30%, mode warn". */
struct limits_summary {
    char text[240];
};
struct limits_summary limits_summary(const struct limits *limits);

/* These fill in what is not set: the first only the options and the headroom, the second all but the ledger.
 */
void settings_default_modes_to(struct settings *settings, const struct settings *defaults);
void settings_default_to(struct settings *settings, const struct settings *defaults);
