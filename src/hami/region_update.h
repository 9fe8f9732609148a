/* Copies a ledger's figures into the shared region. They are derived from the ledger alone, so any process
 * may do this at any time, and the next update repairs one that was interrupted. */
#pragma once
#include "hami/shared_region.h"
#include "ledger/ledger.h"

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
