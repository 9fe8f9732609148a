/* The variables that HAMi, Volcano and KAI set for HAMi-core, read as a quota's settings. */
#pragma once
#include "config/settings.h"

enum core_policy {
    CORE_POLICY_MONITOR, /* the share holds while the node's monitor says so */
    CORE_POLICY_FORCE,
    CORE_POLICY_DISABLE,
};

enum {
    SCHEDULED_GPUS = 16,
    DEFAULT_PRIORITY = 1,
};

struct scheduling {
    struct settings settings; /* its ledger is "" where there is no scheduler; hami/paths.h places it */
    char cache[LEDGER_PATH];
    char mount[LEDGER_PATH], pod[256], container[256]; /* KAI gives these instead of the cache */
    enum core_policy policy;
    int32_t priority, log_level;
    bool gives_limits; /* even if only to say that there are none */
    bool is_good;
    struct error error;
};

/* Reads on after a bad value; the error is the first. */
void scheduling_from_environment(struct scheduling *scheduling);

/* Whether NAME=value sets one of these variables. Safe in a signal handler. */
bool alias_is_entry(const char *entry);

/* Whether it sets a limit or the cache, and so shows that a scheduler is at work. Likewise safe. */
bool alias_marks_a_quota(const char *entry);
