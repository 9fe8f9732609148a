/* Shares: memory that several members, or a bare descriptor, keep alive. A share is known by a tag that
 * every holder can read off the memory. It is charged once, and stays charged while any anchor of its tag
 * remains (see struct witness). */
#pragma once
#include "ledger/slot.h"

/* Each way of holding a tag has a lock of its own: a member's number, or a slot of an exported descriptor. */
static inline uint32_t shared_mem_export_lock_index(uint32_t slot)
{
    return LEDGER_SLOTS + slot;
}

void shared_mem_lock(const struct ledger *ledger, int fd, uint32_t tag, uint32_t way, bool held);

/* The GPU on which a tag is charged, or -1. */
int shared_mem_find_gpu(const struct ledger *ledger, uint32_t tag);

struct shared_mem_claim {
    uint32_t tag;
    uint64_t bytes;
    int from_kind; /* the member's cell that has paid for it so far, or -1 */
};

/* Makes the member a holder, and charges the share if nobody has. Never refuses for the limit.
 * False if the table is full. */
bool shared_mem_hold(struct ledger *ledger, int gpu, const struct ledger_slot *slot,
                     const struct ctl_file *ctl, const struct shared_mem_claim *claim);

/* The holder lets go; the share is refunded at once if that was its last anchor. */
void shared_mem_release(struct ledger *ledger, int gpu, const struct ledger_slot *writer,
                        const struct ledger_slot *holder, const struct ctl_file *ctl, uint32_t tag);

/* LEDGER_SLOTS if none is listed. */
uint32_t shared_mem_first_holder(const struct ledger *ledger, int gpu, uint32_t share);

/* For the sweep. */
uint32_t share_holder_member(const struct ledger *ledger, uint32_t holder); /* LEDGER_SLOTS if stale */
bool share_is_anchored(const struct ledger *ledger, const struct ctl_file *ctl, uint64_t state);
void share_end(struct ledger *ledger, int gpu, uint32_t writer, uint32_t share, uint64_t state);
