/* Reads every source of settings, decides which wins, and names the ledgers that follow. Nothing here opens
 * a ledger: hierarchy.h does, and apply_limits.h decides what is then written to it.
 *
 * Limits never override each other: each source makes a quota, the quotas nest, and the tightest limit holds.
 * Within one quota, a setting comes from the first source in its column that has it:
 *
 *   source                               own quota   scheduler's   user's   machine's
 *   a lock in the embedded defaults          1            1           1         1
 *   a lock in the config file                2            2
 *   flags of `run`                           3
 *   /overrideEnv                             4            3
 *   the container's variables at its start                4 (if they can be found and give a limit)
 *   the process's variables                  5            4 (otherwise)
 *   [user NAME], [group NAME], then [users]                           2
 *   the top of the config file               6 *          5 *         3 **      2
 *   the embedded defaults                    7            6           4         3
 *
 *   * only if it defines no machine's quota    ** only options and headroom */
#pragma once
#include "hami/env.h"

struct effective_config {
    struct settings file, environment; /* with their defaults filled in */
    struct settings embedded;
    struct hami_env hami;     /* the scheduler's quota */
    struct hami_env own_hami; /* as this process's own variables have it */
    bool differs_from_start;  /* those ask for something else, and do not get it */
    char default_name[16];    /* of the DEFAULT_QUOTA */
    bool file_is_valid, environment_is_valid;
    struct error file_error, environment_error;
    char linked_ledger[LEDGER_PATH]; /* from the library's name, or "" */
};

/* Keeps no state, so threads may call it at once. */
void config_read(struct effective_config *config);

/* Gives the file's settings every lock, the locked values and the embedded defaults. Returns the bits of
 * those that the file had set to something else. */
uint32_t config_apply_embedded(struct settings *file, const struct settings *embedded);

/* Puts locked settings back, with a warning for each that had another value. */
void config_apply_locks(const struct effective_config *config, struct settings *settings);

/* Whether GPU memory may be handed out uncounted if the ledgers cannot be opened. */
bool config_fails_open(const struct effective_config *config);
bool limits_fail_open(const struct limits *limits);

enum quota_kind {
    /* The system quotas, innermost first. A process is in them without asking. */
    SCHEDULER_QUOTA,
    USER_QUOTA,
    MACHINE_QUOTA,
    SYSTEM_QUOTAS,
    /* A process's own quota, which lies inside those. */
    LINKED_QUOTA = SYSTEM_QUOTAS, /* made by `run` */
    PATH_QUOTA,                   /* named by GPUQUOTA_LEDGER */
    DEFAULT_QUOTA,
};

struct system_quotas {
    char paths[SYSTEM_QUOTAS][LEDGER_PATH]; /* "" where there is none */
};

/* The ledgers of the system quotas that a process of this user would be in. */
void config_system_quotas(const struct effective_config *config, uid_t user, struct system_quotas *system);

/* The machine's ledger, or else this user's. False if the config file defines neither. */
bool config_file_ledger(const struct effective_config *config, char path[LEDGER_PATH]);

/* Whether the process asks for a quota of its own. */
bool config_names_a_quota(const struct effective_config *config);
enum quota_kind config_own_kind(const struct effective_config *config);

/* The path of the innermost ledger. */
bool config_own_ledger(const struct effective_config *config, char path[LEDGER_PATH], struct error *error);

/* The limits that the settings give to the quota of this kind. */
const struct limits *config_limits(const struct effective_config *config, enum quota_kind kind);

/* Whether this is a container that the Kubernetes plugin limits. */
bool config_is_from_annotations(const struct effective_config *config);
