/* What a process that joins a quota may do to the limits that the ledger already holds. */
#pragma once
#include "quota/effective_config.h"

/* was_idle: no process had the ledger open before this one. */
bool apply_limits(struct ledger *ledger, enum quota_kind kind, const struct effective_config *config,
                  bool was_idle, struct error *error);
