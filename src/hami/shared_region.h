/* The shared region in HAMi's cache file, version 1.2, which the node's monitor maps. We write the figures,
 * and the monitor writes recent_kernel and utilization_switch. Any process in the pod can write any byte, so
 * nothing that is read here is used as an index. The ledger follows in the same file. */
#pragma once
#include <semaphore.h>

#include "ledger/ledger.h"
#include "util/layout.h"

#define HAMI_CACHE_MAGIC 19920718

enum {
    REGION_GPUS = 16,
    REGION_SLOTS = 1024,
    RECENTLY_LAUNCHED = 2, /* the monitor counts it down, and makes it negative to hold launches back */
};

struct region_memory {
    _Atomic uint64_t context, module, data, offset, total;
    uint64_t unused[3];
};

struct region_utilization {
    _Atomic uint64_t decoder, encoder, sm;
    uint64_t unused[3];
};

struct region_slot {
    _Atomic int32_t pid, host_pid;
    struct region_memory memory[REGION_GPUS];
    uint64_t monitored[REGION_GPUS];
    struct region_utilization utilization[REGION_GPUS];
    _Atomic int32_t is_live;
    uint64_t unused[3];
};

struct shared_region {
    _Atomic int32_t magic;
    int32_t major, minor, sm_is_ready;
    uint64_t owner_pid;
    sem_t semaphore; /* HAMi-core's lock; never taken here */
    _Atomic uint64_t gpu_count;
    char uuids[REGION_GPUS][96];
    _Atomic uint64_t limits[REGION_GPUS], sm_limits[REGION_GPUS];
    struct region_slot slots[REGION_SLOTS];
    _Atomic uint32_t slot_count;
    _Atomic int32_t utilization_switch, recent_kernel, priority;
    _Atomic int64_t last_kernel_time;
    uint64_t unused[4];

    /* Ours, beyond what HAMi reads: marks the ledger's slots whose processes have called exit. */
    _Atomic uint64_t exited[LEDGER_SLOTS];
};

ASSERT_SIZE(region_slot, 1960);
ASSERT_OFFSET(region_slot, memory[1].total, 8 + 64 + 32);
ASSERT_OFFSET(region_slot, utilization[1].sm, 1176 + 48);
ASSERT_OFFSET(region_slot, is_live, 1928);
ASSERT_OFFSET(shared_region, gpu_count, 56);
ASSERT_OFFSET(shared_region, limits, 1600);
ASSERT_OFFSET(shared_region, slots, 1856);
ASSERT_OFFSET(shared_region, slot_count, 2008896);
ASSERT_OFFSET(shared_region, last_kernel_time, 2008912);
ASSERT_OFFSET(shared_region, exited, 2008952);

/* Maps the file, creating it in place if need be: the monitor would not notice a new one. NULL on failure. */
struct shared_region *region_open(const char *path, mode_t mode, int32_t priority, struct error *error);

/* ---- The figures. They are derived from the ledger alone, so any process may write them at any time, and
 * the next update repairs one that was interrupted. ---- */

/* A ledger has a few more slots than the region, so its last ones are added to the region's first. */
static inline struct region_slot *region_slot_of(struct shared_region *region, uint32_t slot_index)
{
    return &region->slots[slot_index % REGION_SLOTS];
}

/* Writes the GPUs' UUIDs and limits, and every slot. */
void region_update(struct shared_region *region, const struct ledger *ledger, struct holdings *scratch);

/* Writes the limits of the GPUs that nobody has opened yet, and clears what HAMi-core or an earlier ledger
 * left. */
void region_update_at_start(struct shared_region *region, const struct ledger *ledger);

/* Leaves an exiting slot out from now on. The ledger counts it until it is reaped, and no process may remain
 * to do that. */
void region_mark_exited(struct shared_region *region, const struct ledger *ledger, uint32_t slot_index);
