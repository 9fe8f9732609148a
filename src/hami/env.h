/* The variables that HAMi, Volcano and KAI set for HAMi-core, read as a quota's settings. */
#pragma once
#include "config/env.h"

enum core_policy {
    CORE_POLICY_MONITOR, /* the share holds while the node's monitor says so */
    CORE_POLICY_FORCE,
    CORE_POLICY_DISABLE,
};

enum {
    HAMI_GPUS_MAX = 16,
    HAMI_DEFAULT_PRIORITY = 1,
};

struct hami_env {
    struct settings settings; /* its ledger is "" where there is no scheduler; hami_read sets it */
    char cache[LEDGER_PATH];
    char mount[LEDGER_PATH], pod[256], container[256]; /* KAI gives these instead of the cache */
    enum core_policy policy;
    int32_t priority, log_level;
    bool gives_limits; /* some limit variable is set, even if to 0 */
    bool is_valid;
    struct error error;
};

/* Reads on after a bad value; the error is the first. */
void hami_env_read(const struct environment *environment, struct hami_env *hami);

/* Whether NAME=value sets one of these variables. Safe in a signal handler. */
bool hami_is_variable(const char *entry);

/* Whether it sets a limit or the cache, and so shows that there is a scheduler. Also signal-safe. */
bool hami_variable_names_a_quota(const char *entry);
