/* The variables that HAMi, Volcano and KAI set for HAMi-core, read as a quota's settings. */
#pragma once
#include "config/env.h"

#define HAMI_GPU_LIST "NVIDIA_VISIBLE_DEVICES"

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
    struct settings settings; /* its ledger is "" where there is no scheduler; quota/scheduler.h sets it */
    char cache[LEDGER_PATH];
    char mount[LEDGER_PATH], pod[256], container[256]; /* KAI gives these instead of the cache */
    enum core_policy policy;
    int32_t priority, log_level;
    bool gives_limits; /* some limit variable is set, even if to 0 */
    /* Those that are set: bit 0 for NAME, bit 1 for NAME_0, and so on. */
    uint32_t memory_variables, compute_variables;
    uint64_t start_id; /* if these are the variables that the container was started with, names that start */
    bool has_lost_variables; /* the scheduler's directory is mounted, but no variable gives a limit */
    bool is_in_fallback;     /* KAI's directory cannot be created, so the cache is elsewhere */
    bool is_valid;
    struct error error;
};

/* Reads on after a bad value; the error is the first. */
void hami_env_read(const struct environment *environment, struct hami_env *hami);

/* These limits, except that the memory or the share comes from the others where no variable that is set
 * contradicts it. */
struct limits hami_limits_over(const struct hami_env *hami, const struct limits *others);

/* Whether NAME=value sets one of these variables. Safe in a signal handler. */
bool hami_is_variable(const char *entry);

/* Whether it sets a limit or the cache, and so shows that there is a scheduler. Also signal-safe. */
bool hami_variable_names_a_quota(const char *entry);
bool hami_variable_sets_a_limit(const char *entry);
