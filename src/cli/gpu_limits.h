/* Checks the limits that `run` and `set` were given against the GPUs of this machine. */
#pragma once
#include "ledger/limits.h"
#include "util/error.h"

/* Turns each index, UUID prefix and MIG UUID into a GPU's whole UUID, which means the same in every
 * container. Warns of a limit that is larger than its GPU and, for a new quota, of GPUs without a limit. */
bool resolve_gpu_limits(struct limits *limits, bool is_new_quota, struct error *error);
