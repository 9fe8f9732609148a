/* Checks the limits that `run` and `set` were given against the GPUs of this machine, and lists those. */
#pragma once
#include "ledger/limits.h"
#include "nvidia/nvml.h"
#include "util/error.h"

/* Turns each index, UUID prefix and MIG UUID into a GPU's whole UUID, which means the same in every
 * container. May warn of GPUs without a limit. Starting NVML is slow, so it is started only if a limit names
 * a GPU. */
bool resolve_gpu_limits(struct limits *limits, bool should_warn, struct error *error);

/* The GPUs that a job can run on. A split GPU is listed as its MIG instances. */
struct visible_gpus {
    size_t count;
    const struct nvml_gpu *items[NVML_GPUS_MAX];
    bool has_mig; /* anywhere on the machine */
};

/* The second leaves out those that CUDA_VISIBLE_DEVICES hides. Both fail if there are none. */
bool list_all_gpus(struct visible_gpus *list, struct error *error);
bool list_visible_gpus(struct visible_gpus *list, struct error *error);
