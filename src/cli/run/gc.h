/* Ended quotas stay for a while, to be looked at, and are then removed by a later `run`. */
#pragma once
#include "cli/run/setup.h"

enum {
    KEPT_HOURS = 24,
    KEPT_MAX = 16,
    /* Nothing shows whether a task is still to come for a quota that `prepare` made, so more of them stay.
     * Their ledgers have the sticky bit. */
    PREPARED_KEPT_MAX = 256
};

/* Closes the ledger. An unnamed quota that saw no GPU is removed, unless somebody else has it open. */
void job_quota_close(struct job_quota *quota, bool has_survivors);

/* For a job that never started: removes the quota, unless somebody else has it open. */
void job_quota_discard(struct job_quota *quota);

/* Does nothing while the ledger at this path is open. */
void remove_profile_log(const char *path);

void remove_old_quotas(const struct settings *settings);
