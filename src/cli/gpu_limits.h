/* Checks the limits that `run` and `set` were given against the GPUs of this machine. */
#pragma once
#include "ledger/limits.h"
#include "util/error.h"

/* Turns each index, UUID prefix and MIG UUID into a GPU's whole UUID, which means the same in every
 * container. For a new quota, warns of GPUs without a limit. Starting NVML is slow, so it is started only
 * if a limit names a GPU. */
bool resolve_gpu_limits(struct limits *limits, bool is_new_quota, struct error *error);
