/* The GPUs that this process can see, as NVML describes them. Only the CLI uses this, and it bypasses the
 * preload library, so the figures are the real ones also inside a quota. NVML is loaded at run time. */
#pragma once
#include "util/error.h"
#include "util/gpu_id.h"

enum {
    NVML_GPUS_MAX = 128,
    NVML_PROCESSES_MAX = 2048, /* the driver gives at most 950 compute and 950 graphics processes */
};

struct nvml_gpu {
    struct gpu_id id; /* a MIG instance follows its GPU in the list, and has that GPU's UUID and index here */
    void *handle;
    char uuid[96]; /* its own, which for an instance begins with MIG- */
    char name[96], pci[32];
    int minor;
    bool is_unified; /* it has no memory of its own */
    uint64_t free_bytes;
};

struct nvml_gpu_list {
    size_t count;
    struct nvml_gpu items[NVML_GPUS_MAX];
};

struct nvml_process {
    int32_t pid;
    uint64_t bytes; /* UINT64_MAX if the driver does not say */
};

/* Loads and starts NVML if need be. The other functions may be called once this has succeeded. */
bool nvml_list_gpus(struct nvml_gpu_list *list, struct error *error);

/* The GPU or MIG instance that has this UUID of its own, as cuDeviceGetUuid_v2 gives it; or NULL. */
const struct nvml_gpu *nvml_find_gpu(const struct nvml_gpu_list *list, const uint8_t uuid[16]);

bool nvml_driver_version(char *version, unsigned size);

/* The GPU's free memory now. All of it for one that has none of its own, and 0 if the driver does not answer.
 */
uint64_t nvml_free_bytes(const struct nvml_gpu *gpu);

/* In percent, or -1. */
int nvml_utilization(const struct nvml_gpu *gpu);

/* The compute and graphics processes that hold memory, each once. False if NVML lists no compute processes
 * for this caller. */
bool nvml_list_processes(const struct nvml_gpu *gpu, struct nvml_process processes[NVML_PROCESSES_MAX],
                         size_t *process_count);
