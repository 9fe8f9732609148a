/* Lock-free updates of a GPU's totals and cells. Private to this folder; tests/model/ledger.pml is the model.
 *
 * The GPU's head points to the record of the newest transaction. A writer applies that record to its cells,
 * prepares a record of its own, and publishes it with one compare-and-swap of the head. A writer that dies or
 * stops has either published, and then the next writer applies its record, or it has changed nothing.
 *
 *     struct txn txn;
 *     do {
 *         if (!txn_begin(&txn, ledger, gpu)) ...damaged...
 *         txn_set(&txn, cell, txn_get(&txn, cell) + pages);
 *     } while (!txn_commit(&txn, writer));
 *
 * If the commit succeeds, every cell that was read since txn_begin still had that value. */
#pragma once
#include "ledger/internal.h"

struct txn {
    const struct ledger *ledger;
    struct ledger_gpu *entry;
    struct ledger_row *rows;
    struct shared_mem *shared_mem;
    uint64_t head;
    uint64_t used_before, used, pending, peak; /* pages */
    unsigned changes;
    uint16_t cells[2];
    uint64_t words[2];
};

static inline uint16_t slot_cell(uint32_t slot_index, int kind)
{
    return slot_index * KIND_COUNT + kind;
}

static inline uint16_t shared_mem_cell(uint32_t index)
{
    return LEDGER_SLOTS * KIND_COUNT + index;
}

/* False if the head or its record is damaged. */
bool txn_begin(struct txn *txn, const struct ledger *ledger, int gpu);
uint32_t txn_get(const struct txn *txn, uint16_t cell);

/* At most two different cells in one transaction. */
void txn_set(struct txn *txn, uint16_t cell, uint64_t pages);
bool txn_commit(struct txn *txn, uint32_t writer);

/* intervals.c. For a transaction that is about to lower the use. */
void intervals_raise(const struct txn *txn);
