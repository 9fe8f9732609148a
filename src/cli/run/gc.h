/* Ended quotas stay for a while, to be looked at, and are then removed by a later `run`. */
#pragma once
#include "config/settings.h"

enum {
    KEPT_HOURS = 24,
    KEPT_MAX = 16
};

/* These do nothing if some process has the ledger open. */
void remove_quota(const char *path);
void remove_profile_log(const char *path);

void remove_old_quotas(const struct settings *settings);
