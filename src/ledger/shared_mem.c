#include "ledger/shared_mem.h"

#include <fcntl.h>

#include "ledger/charge.h"
#include "ledger/txn.h"
#include "util/file.h"
#include "util/math.h"

enum {
    WAY_BITS = 12,
    WAYS = 1 << WAY_BITS,
    LEDGER_ID_BITS = 17
};

static uint32_t tag_of(uint64_t state)
{
    return state >> 32;
}

static uint64_t next_state(uint32_t tag, uint64_t state)
{
    return (uint64_t)tag << 32 | (uint32_t)(state + 1);
}

/* The ledger's id is part of it, so that another quota's hold on the memory does not keep ours charged. */
static uint64_t first_anchor(const struct ledger *ledger, uint32_t tag)
{
    uint64_t ledger_bits = ledger->file->header.id % (1 << LEDGER_ID_BITS);
    return UINT64_C(1) << 62 | (ledger_bits << 32 | tag) << WAY_BITS;
}

void shared_mem_lock(const struct ledger *ledger, int fd, uint32_t tag, uint32_t way, bool held)
{
    /* Ways beyond the range share its last lock, which then stays until the descriptor is closed. */
    if (held || way < WAYS - 1)
        file_lock_byte(fd, held ? F_RDLCK : F_UNLCK, first_anchor(ledger, tag) + min_u64(way, WAYS - 1));
}

bool share_is_anchored(const struct ledger *ledger, const struct ctl_file *ctl, uint64_t state)
{
    return file_range_is_locked(ctl->fd, first_anchor(ledger, tag_of(state)), WAYS);
}

static uint32_t holder_of(const struct ledger_slot *slot)
{
    return (slot->slot_index + 1) << 16 | (uint16_t)slot->generation;
}

uint32_t share_holder_member(const struct ledger *ledger, uint32_t holder)
{
    uint32_t slot_index = (holder >> 16) - 1;
    bool current =
        slot_index < LEDGER_SLOTS && (uint16_t)ledger->file->slots[slot_index].generation == (uint16_t)holder;
    return current ? slot_index : LEDGER_SLOTS;
}

uint32_t shared_mem_first_holder(const struct ledger *ledger, int gpu, uint32_t share)
{
    uint32_t slot_index = LEDGER_SLOTS;
    for (int i = 0; i < LEDGER_SHARE_HOLDERS && slot_index == LEDGER_SLOTS; i++)
        slot_index = share_holder_member(ledger, ledger->file->shares[gpu][share].holders[i]);
    return slot_index;
}

static void swap_holder(struct ledger_share *entry, uint32_t from, uint32_t to)
{
    for (int i = 0; i < LEDGER_SHARE_HOLDERS; i++) {
        uint32_t seen = from;
        if (atomic_compare_exchange_strong(&entry->holders[i], &seen, to))
            return;
    }
}

/* Racing importers may each make an entry for one tag, but only one of them is ever charged. */
static int find_charged(const struct ledger *ledger, int gpu, uint32_t tag)
{
    uint32_t count = ledger_shared_mem_count(ledger, gpu);
    for (uint32_t share = 0; share < count; share++) {
        const struct ledger_share *entry = &ledger->file->shares[gpu][share];
        if (tag_of(entry->state) == tag && (uint32_t)entry->cell)
            return (int)share;
    }
    return -1;
}

int shared_mem_find_gpu(const struct ledger *ledger, uint32_t tag)
{
    struct count count;
    for (int gpu = 0; gpu < LEDGER_GPUS; gpu++)
        if (ledger_shared_mem_count(ledger, gpu) && count_begin(&count, ledger, gpu) &&
            find_charged(ledger, gpu, tag) >= 0)
            return gpu;
    return -1;
}

static int claim_entry(struct ledger *ledger, int gpu, uint32_t tag, uint64_t node)
{
    for (uint32_t share = 0; share < LEDGER_SHARED_MEM_MAX; share++) {
        struct ledger_share *entry = &ledger->file->shares[gpu][share];
        uint64_t seen = entry->state;
        if (tag_of(seen))
            continue;
        atomic_raise(&ledger->file->gpus[gpu].share_count, share + 1);
        if (atomic_compare_exchange_strong(&entry->state, &seen, next_state(tag, seen))) {
            entry->node = node;
            return (int)share;
        }
    }
    return -1;
}

/* A new generation voids the verdict of any sweep that saw the share without this holder. */
static bool renew(struct ledger_share *entry, uint32_t tag)
{
    uint64_t seen = entry->state;
    do {
        if (tag_of(seen) != tag)
            return false;
    } while (!atomic_compare_exchange_weak(&entry->state, &seen, next_state(tag, seen)));
    return true;
}

/* Commits even if the share is charged already, which defeats a sweep that is about to commit. */
static bool charge_entry(struct ledger *ledger, int gpu, const struct ledger_slot *slot, uint32_t share,
                         const struct shared_mem_claim *claim)
{
    struct count count;
    do {
        if (!count_begin(&count, ledger, gpu))
            return true; /* the next promise reports the damage */
        int charged = find_charged(ledger, gpu, claim->tag);
        if (charged >= 0 && charged != (int)share)
            return false;
        if (claim->from_kind >= 0) {
            uint16_t own = slot_cell(slot->slot_index, claim->from_kind);
            count_set(&count, own, saturating_sub(count_get(&count, own), ledger_pages(claim->bytes)));
        }
        if (charged < 0)
            count_set(&count, share_cell(share), ledger_pages(claim->bytes));
    } while (!count_commit(&count, slot->slot_index));
    return true;
}

bool shared_mem_hold(struct ledger *ledger, int gpu, const struct ledger_slot *slot,
                     const struct ctl_file *ctl, const struct shared_mem_claim *claim)
{
    shared_mem_lock(ledger, ctl->fd, claim->tag, slot->slot_index, true);
    for (;;) {
        int share = find_charged(ledger, gpu, claim->tag);
        if (share < 0)
            share = claim_entry(ledger, gpu, claim->tag, ctl->node);
        if (share < 0)
            break;
        struct ledger_share *entry = &ledger->file->shares[gpu][share];
        swap_holder(entry, 0, holder_of(slot));
        if (renew(entry, claim->tag) && charge_entry(ledger, gpu, slot, share, claim))
            return true;
        swap_holder(entry, holder_of(slot), 0);
    }
    shared_mem_lock(ledger, ctl->fd, claim->tag, slot->slot_index, false);
    return false;
}

void share_end(struct ledger *ledger, int gpu, uint32_t writer, uint32_t share, uint64_t state)
{
    struct ledger_share *entry = &ledger->file->shares[gpu][share];
    struct count count;
    do {
        if (!count_begin(&count, ledger, gpu) || entry->state != state)
            return;
        count_set(&count, share_cell(share), 0);
    } while (!count_commit(&count, writer));
    /* The cell must read 0 before the entry is anyone else's. */
    if (count_begin(&count, ledger, gpu))
        atomic_compare_exchange_strong(&entry->state, &state, next_state(0, state));
}

void shared_mem_release(struct ledger *ledger, int gpu, const struct ledger_slot *writer,
                        const struct ledger_slot *holder, const struct ctl_file *ctl, uint32_t tag)
{
    shared_mem_lock(ledger, ctl->fd, tag, holder->slot_index, false);
    uint32_t count = ledger_shared_mem_count(ledger, gpu);
    for (uint32_t share = 0; share < count; share++) {
        struct ledger_share *entry = &ledger->file->shares[gpu][share];
        uint64_t state = entry->state;
        if (tag_of(state) != tag)
            continue;
        swap_holder(entry, holder_of(holder), 0);
        if (shared_mem_first_holder(ledger, gpu, share) == LEDGER_SLOTS && entry->node == ctl->node &&
            !share_is_anchored(ledger, ctl, state))
            share_end(ledger, gpu, writer->slot_index, share, state);
    }
}
