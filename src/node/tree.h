/* Works out which of the quotas found lie inside which, so that sums count each byte once. */
#pragma once
#include "node/scan.h"

/* The findings are sorted by path. */
void link_nested_quotas(struct scan *scan);

/* What the quota has on a GPU, or NULL. */
const struct gpu_snapshot *quota_on_gpu(const struct found_quota *quota, const struct gpu_id *id);

/* Listing the GPUs is enough to enter them in a ledger; this tells those that the quota has asked
 * memory of. */
bool gpu_was_used(const struct gpu_snapshot *gpu);

/* The quota's compute share on the GPU, from 0 to 1; NaN if it has none. */
double share_on_gpu(const struct gpu_snapshot *gpu);
