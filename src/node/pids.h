/* Fills in the PIDs of all the quotas found, in one pass over /proc. */
#pragma once
#include "node/scan.h"

/* Without memory they stay 0. */
void find_pids(struct scan *scan);
