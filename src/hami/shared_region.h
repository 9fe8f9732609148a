/* HAMi's cache file, version 1.2, which the node's monitor maps. We write the figures, and it writes
 * recent_kernel and utilization_switch. Anyone in the pod can write any byte, so nothing read is an index.
 * The ledger follows further on in the same file. */
#pragma once
#include <semaphore.h>

#include "ledger/ledger.h"
#include "util/layout.h"

#define HAMI_CACHE_MAGIC 19920718

enum {
    CACHE_GPUS = 16,
    CACHE_SLOTS = 1024,
    RECENTLY_LAUNCHED = 2, /* the monitor counts it down, and makes it negative to hold launches back */
};

struct cache_memory {
    _Atomic uint64_t context, module, data, offset, total;
    uint64_t unused[3];
};

struct cache_utilization {
    _Atomic uint64_t decoder, encoder, sm;
    uint64_t unused[3];
};

struct cache_slot {
    _Atomic int32_t pid, host_pid;
    struct cache_memory memory[CACHE_GPUS];
    uint64_t monitored[CACHE_GPUS];
    struct cache_utilization utilization[CACHE_GPUS];
    _Atomic int32_t is_live;
    uint64_t unused[3];
};

struct cache {
    _Atomic int32_t magic;
    int32_t major, minor, sm_is_ready;
    uint64_t owner_pid;
    sem_t semaphore; /* HAMi-core's lock; never taken here */
    _Atomic uint64_t gpu_count;
    char uuids[CACHE_GPUS][96];
    _Atomic uint64_t limits[CACHE_GPUS], sm_limits[CACHE_GPUS];
    struct cache_slot slots[CACHE_SLOTS];
    _Atomic uint32_t slot_count;
    _Atomic int32_t utilization_switch, recent_kernel, priority;
    _Atomic int64_t last_kernel_time;
    uint64_t unused[4];

    /* Ours alone, past what HAMi reads: which of the ledger's members have said that they are exiting. */
    _Atomic uint64_t farewells[LEDGER_SLOTS];
};

ASSERT_SIZE(cache_slot, 1960);
ASSERT_OFFSET(cache_slot, memory[1].total, 8 + 64 + 32);
ASSERT_OFFSET(cache_slot, utilization[1].sm, 1176 + 48);
ASSERT_OFFSET(cache_slot, is_live, 1928);
ASSERT_OFFSET(cache, gpu_count, 56);
ASSERT_OFFSET(cache, limits, 1600);
ASSERT_OFFSET(cache, slots, 1856);
ASSERT_OFFSET(cache, slot_count, 2008896);
ASSERT_OFFSET(cache, last_kernel_time, 2008912);
ASSERT_OFFSET(cache, farewells, 2008952);

/* Maps the file, creating it in place if need be: the monitor would not notice a new one. NULL on failure. */
struct cache *cache_open(const char *path, mode_t mode, int32_t priority, struct error *error);
