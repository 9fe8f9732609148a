/* Every setting, in one table, whether it comes as a variable, a line of the config file or a flag. */
#pragma once
#include <stddef.h>

#include "ledger/format.h"
#include "util/error.h"

#define SETTING_PREFIX "GPUQUOTA_"

struct settings {
    struct limits limits;
    struct limits user; /* what the config file's sections allow the user of this process */
    bool has_headroom;  /* so that a headroom of 0 can beat a default */
    char ledger[LEDGER_PATH], dir[LEDGER_PATH];
};

struct setting {
    const char *name;
    const char *flag; /* of `run` and `set`; NULL if it has none */
    bool (*parse)(const struct setting *setting, const char *text, struct settings *settings,
                  struct error *error);
    enum quota_option choice;
    const char *words[2]; /* a choice's values 1 and 2; the first is the default */
};

extern const struct setting setting_table[];
extern const size_t setting_count;

const struct setting *setting_named(const char *name);
const struct setting *setting_nearest(const char *name);

/* The word for a choice's value, the default included. */
const char *option_word(enum quota_option choice, uint32_t value);

/* The origin, such as "--memory", opens the message. */
bool setting_apply(const struct setting *setting, const char *origin, const char *text,
                   struct settings *settings, struct error *error);

/* Fills in what the settings do not give: everything but the ledger, or only the modes and the headroom. */
void settings_default_modes_to(struct settings *settings, const struct settings *defaults);
void settings_default_to(struct settings *settings, const struct settings *defaults);
