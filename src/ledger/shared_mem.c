/* Memory that has several holders and is charged once. */
#include <fcntl.h>

#include "ledger/txn.h"
#include "util/filelock.h"
#include "util/math.h"

enum {
    LOCK_INDEX_BITS = 12,
    LOCKS_PER_TAG = 1 << LOCK_INDEX_BITS,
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

/* The ledger's id is part of the offset, so that a holder in another quota does not keep the memory charged
 * in this one. A tag has a lock for each slot, followed by one for each position in an exported descriptor.
 */
static uint64_t first_lock(const struct ledger *ledger, uint32_t tag)
{
    uint64_t ledger_bits = ledger->file->header.id % (1 << LEDGER_ID_BITS);
    return UINT64_C(1) << 62 | (ledger_bits << 32 | tag) << LOCK_INDEX_BITS;
}

static void shared_mem_lock(const struct ledger *ledger, int fd, uint32_t tag, uint32_t lock_index, bool held)
{
    /* Indexes beyond the range share its last lock, which then stays until the descriptor is closed. */
    if (held || lock_index < LOCKS_PER_TAG - 1)
        file_lock_byte(fd, held ? F_RDLCK : F_UNLCK,
                       first_lock(ledger, tag) + min_u64(lock_index, LOCKS_PER_TAG - 1));
}

void shared_mem_lock_export(const struct ledger *ledger, int fd, uint32_t position, uint32_t tag, bool held)
{
    shared_mem_lock(ledger, fd, tag, LEDGER_SLOTS + position, held);
}

uint32_t ledger_shared_mem_count(const struct ledger *ledger, int gpu)
{
    const struct ledger_gpu *entry = gpu_entry(ledger, gpu);
    return entry->has_shared_mem ? min_u64(entry->shared_mem_count, LEDGER_SHARED_MEM_MAX) : 0;
}

bool shared_mem_is_locked(const struct ledger *ledger, const struct ctl_file *ctl, uint64_t state)
{
    return file_range_is_locked(ctl->fd, first_lock(ledger, tag_of(state)), LOCKS_PER_TAG);
}

static uint32_t holder_of(const struct ledger_slot *slot)
{
    return (slot->slot_index + 1) << 16 | (uint16_t)slot->generation;
}

uint32_t shared_mem_holder_slot(const struct ledger *ledger, uint32_t holder)
{
    uint32_t slot_index = (holder >> 16) - 1;
    bool current =
        slot_index < LEDGER_SLOTS && (uint16_t)ledger->file->slots[slot_index].generation == (uint16_t)holder;
    return current ? slot_index : LEDGER_SLOTS;
}

uint32_t shared_mem_first_holder(const struct ledger *ledger, const struct shared_mem *entry)
{
    uint32_t slot_index = LEDGER_SLOTS;
    for (int i = 0; i < SHARED_MEM_HOLDERS && slot_index == LEDGER_SLOTS; i++)
        slot_index = shared_mem_holder_slot(ledger, entry->holders[i]);
    return slot_index;
}

uint32_t shared_mem_exporter(const struct ledger *ledger, int gpu, uint32_t tag)
{
    const struct shared_mem *entries = gpu_shared_mem(ledger, gpu);
    for (uint32_t index = 0; tag && index < ledger_shared_mem_count(ledger, gpu); index++)
        if (tag_of(entries[index].state) == tag)
            return shared_mem_first_holder(ledger, &entries[index]);
    return LEDGER_SLOTS;
}

static void swap_holder(struct shared_mem *entry, uint32_t from, uint32_t to)
{
    for (int i = 0; i < SHARED_MEM_HOLDERS; i++) {
        uint32_t seen = from;
        if (atomic_compare_exchange_strong(&entry->holders[i], &seen, to))
            return;
    }
}

/* Racing importers may each make an entry for one tag, but only one of them is ever charged. */
static int find_charged(const struct ledger *ledger, int gpu, uint32_t tag)
{
    uint32_t count = ledger_shared_mem_count(ledger, gpu);
    for (uint32_t index = 0; index < count; index++) {
        const struct shared_mem *entry = &gpu_shared_mem(ledger, gpu)[index];
        if (tag_of(entry->state) == tag && (uint32_t)entry->cell)
            return (int)index;
    }
    return -1;
}

int shared_mem_find_gpu(const struct ledger *ledger, uint32_t tag)
{
    struct txn txn;
    for (int gpu = 0, gpu_count = ledger_gpu_count(ledger); gpu < gpu_count; gpu++)
        if (ledger_shared_mem_count(ledger, gpu) && txn_begin(&txn, ledger, gpu) &&
            find_charged(ledger, gpu, tag) >= 0)
            return gpu;
    return -1;
}

static int claim_entry(struct ledger *ledger, int gpu, uint32_t tag, uint64_t node)
{
    for (uint32_t index = 0; index < LEDGER_SHARED_MEM_MAX; index++) {
        struct shared_mem *entry = &gpu_shared_mem(ledger, gpu)[index];
        uint64_t seen = entry->state;
        if (tag_of(seen))
            continue;
        atomic_raise(&gpu_entry(ledger, gpu)->shared_mem_count, index + 1);
        if (atomic_compare_exchange_strong(&entry->state, &seen, next_state(tag, seen))) {
            entry->node = node;
            return (int)index;
        }
    }
    return -1;
}

/* The new generation stops any reaper that saw the entry without this holder. */
static bool advance_generation(struct shared_mem *entry, uint32_t tag)
{
    uint64_t seen = entry->state;
    do {
        if (tag_of(seen) != tag)
            return false;
    } while (!atomic_compare_exchange_weak(&entry->state, &seen, next_state(tag, seen)));
    return true;
}

/* Commits even if the entry is charged already, which makes a concurrent reaper start again. */
static bool charge_entry(struct ledger *ledger, int gpu, const struct ledger_slot *slot, uint32_t index,
                         const struct shared_mem_claim *claim)
{
    struct txn txn;
    do {
        if (!txn_begin(&txn, ledger, gpu))
            return true; /* the next charge reports the damage */
        int charged = find_charged(ledger, gpu, claim->tag);
        if (charged >= 0 && charged != (int)index)
            return false;
        if (claim->from_kind >= 0) {
            uint16_t own = slot_cell(slot->slot_index, claim->from_kind);
            txn_set(&txn, own, saturating_sub(txn_get(&txn, own), ledger_pages(claim->bytes)));
        }
        if (charged < 0)
            txn_set(&txn, shared_mem_cell(index), ledger_pages(claim->bytes));
    } while (!txn_commit(&txn, slot->slot_index));
    return true;
}

bool shared_mem_hold(struct ledger *ledger, int gpu, const struct ledger_slot *slot,
                     const struct ctl_file *ctl, const struct shared_mem_claim *claim)
{
    shared_mem_lock(ledger, ctl->fd, claim->tag, slot->slot_index, true);
    for (;;) {
        int index = find_charged(ledger, gpu, claim->tag);
        if (index < 0)
            index = claim_entry(ledger, gpu, claim->tag, ctl->node);
        if (index < 0)
            break;
        struct shared_mem *entry = &gpu_shared_mem(ledger, gpu)[index];
        swap_holder(entry, 0, holder_of(slot));
        if (advance_generation(entry, claim->tag) && charge_entry(ledger, gpu, slot, index, claim)) {
            if (claim->from_kind >= 0)
                gpu_rows(ledger, gpu)[slot->slot_index].exported += ledger_pages(claim->bytes);
            return true;
        }
        swap_holder(entry, holder_of(slot), 0);
    }
    shared_mem_lock(ledger, ctl->fd, claim->tag, slot->slot_index, false);
    return false;
}

void shared_mem_refund(struct ledger *ledger, int gpu, uint32_t writer, uint32_t index, uint64_t state)
{
    struct shared_mem *entry = &gpu_shared_mem(ledger, gpu)[index];
    struct txn txn;
    do {
        if (!txn_begin(&txn, ledger, gpu) || entry->state != state)
            return;
        txn_set(&txn, shared_mem_cell(index), 0);
    } while (!txn_commit(&txn, writer));
    /* The cell must read 0 before the entry can be reused. */
    if (txn_begin(&txn, ledger, gpu))
        atomic_compare_exchange_strong(&entry->state, &state, next_state(0, state));
}

void shared_mem_release(struct ledger *ledger, int gpu, const struct ledger_slot *writer,
                        const struct ledger_slot *holder, const struct ctl_file *ctl,
                        const struct shared_mem_claim *claim)
{
    uint32_t tag = claim->tag;
    struct ledger_row *row = &gpu_rows(ledger, gpu)[holder->slot_index];
    if (claim->from_kind >= 0 && writer->slot_index == holder->slot_index)
        row->exported = saturating_sub(row->exported, ledger_pages(claim->bytes));
    shared_mem_lock(ledger, ctl->fd, tag, holder->slot_index, false);
    uint32_t count = ledger_shared_mem_count(ledger, gpu);
    for (uint32_t index = 0; index < count; index++) {
        struct shared_mem *entry = &gpu_shared_mem(ledger, gpu)[index];
        uint64_t state = entry->state;
        if (tag_of(state) != tag)
            continue;
        swap_holder(entry, holder_of(holder), 0);
        if (shared_mem_first_holder(ledger, entry) == LEDGER_SLOTS && entry->node == ctl->node &&
            !shared_mem_is_locked(ledger, ctl, state))
            shared_mem_refund(ledger, gpu, writer->slot_index, index, state);
    }
}
