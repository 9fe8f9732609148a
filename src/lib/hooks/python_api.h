/* What the Python module calls, through ctypes; python/gpuquota/_library.py mirrors it. The two may be of
 * different releases, so nothing here may change. Each function concerns the process's innermost quota. */
#pragma once
#include "lib/hooks/hooks.h"
#include "util/layout.h"

struct api_gpu {
    uint64_t size, limit, used, free_bytes, peak; /* the limit and free_bytes may be NO_LIMIT */
    int32_t index, mig_instance;                  /* -1 if unknown, and for a whole GPU */
    char uuid[48];
};

/* The GPUs on which the quota has asked for memory. */
struct api_figures {
    char name[252];
    uint32_t gpu_count;
    struct api_gpu gpus[LEDGER_GPUS];
};

ASSERT_SIZE(api_gpu, 96);
ASSERT_SIZE(api_figures, 12544);
ASSERT_SIZE(error, 768);

EXPORT bool gpuquota_usage(struct api_figures *figures, struct error *error);
EXPORT bool gpuquota_mark(const char *label, struct error *error);

/* NULL on failure. A forked child must neither read nor close its parent's. */
EXPORT struct ledger_interval *gpuquota_peak_open(struct error *error);
EXPORT void gpuquota_peak_close(struct ledger_interval *interval);

/* Fills in only each GPU's identity and peak. */
EXPORT bool gpuquota_peak_read(const struct ledger_interval *interval, struct api_figures *figures,
                               struct error *error);
