/* What a process that joins a quota may do to the limits that the ledger already holds. It never lifts them
 * by accident, and one line says so whenever its own limits are not the ones that hold.
 *
 *   quota             nobody has the ledger open                  the ledger is in use
 *   run's             keeps its limits                            keeps its limits
 *   GPUQUOTA_LEDGER   keeps its limits                            keeps its limits
 *   default           takes the process's limits                  takes them, but not looser ones from a
 *                                                                 child of a process that has a limit
 *   scheduler's       takes those of the container's start; or    keeps its limits
 *                     else the process's, but not what it omits
 *   user's, machine's take the config file's                      take the config file's
 *
 * A ledger takes the same limits only once, so what `gpuquota set` changed lasts until the source changes.
 * A ledger that has no limit yet takes any. */
#pragma once
#include "quota/effective_config.h"

bool apply_limits(struct ledger *ledger, enum quota_kind kind, const struct effective_config *config,
                  bool was_idle, struct error *error);

/* Says where the scheduler's quota is not what the process might expect. The ledger may be closed. */
void warn_of_scheduler(const struct ledger *ledger, const struct effective_config *config);

/* Warns, once for the quota, of a limit that is well above the size of this GPU. */
void warn_of_oversized_limit(struct ledger *ledger, const struct gpu_id *gpu);

/* Where the config file has come to give no limit, takes the old one off the processes that still run. */
void remove_lifted_limits(const struct system_quotas *system, const struct effective_config *config);
