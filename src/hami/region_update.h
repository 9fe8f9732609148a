/* Writes a ledger's figures into the cache. The cache holds no state of its own, so any process may do this
 * at any time, and what a killed one left half done is mended by the next. */
#pragma once
#include "hami/shared_region.h"
#include "ledger/ledger.h"

/* A ledger has a few more seats than the cache has slots; the last ones share with the first. */
static inline struct cache_slot *slot_of(struct cache *cache, uint32_t slot_index)
{
    return &cache->slots[slot_index % CACHE_SLOTS];
}

/* The GPUs' names and limits, and every slot. */
void reflect(struct cache *cache, const struct ledger *ledger, struct holdings *scratch);

/* Gives the limits of the GPUs that nobody has opened yet, and clears what HAMi-core or an earlier ledger
 * left. */
void reflect_at_start(struct cache *cache, const struct ledger *ledger);

/* Leaves an exiting member out from now on: the ledger counts it until someone sweeps, and it may be the
 * last. */
void reflect_farewell(struct cache *cache, const struct ledger *ledger, uint32_t slot_index);
