/* The GPUs that this process can see, as NVML describes them. The figures are the real ones, also inside a
 * quota. NVML is loaded at run time. */
#pragma once
#include "ledger/limits.h"
#include "util/error.h"

enum {
    INVENTORY_MOST = 128
};

struct card {
    struct gpu_id id; /* a MIG instance follows its GPU, and has that GPU's UUID and index */
    void *handle;     /* NVML's */
    char uuid[96];    /* its own, which for an instance begins with MIG- */
    char name[96], pci[32];
    int minor;
    uint64_t free_bytes;
};

struct inventory {
    size_t count;
    struct card cards[INVENTORY_MOST];
};

bool inventory_read(struct inventory *inventory, struct error *error);

/* An NVML function, or NULL. Only after inventory_read. */
void *nvml_function(const char *name);

/* Turns each rule's index or prefix into the whole UUID, so that it means the same in every container.
 * With warn set, says which GPUs the terms leave without a limit. */
bool resolve_gpu_limits(struct limits *limits, bool warn, struct error *error);
