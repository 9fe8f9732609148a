/* Records a failed request in the ledgers, and tells the user in one line. */
#pragma once
#include "lib/memory/allocation.h"

/* The quota at this level is full. At most one line a minute. */
void report_refusal(const struct allocation *block, int level, bool only_warns, uint64_t requested,
                    uint64_t limit, uint64_t used);

/* The quota had room, but the driver had none. The program reports that itself. */
void report_driver_failure(const struct allocation *block, enum failure_cause cause, uint64_t card_free);

void refusals_after_fork(void);
