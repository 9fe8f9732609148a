/* The counting protocol, private to the ledger; tests/model/ledger.pml is its model.
 *
 * A GPU's head names the record of the newest change. To make a change: finish that record by copying it into
 * its cells, write a record of one's own, and swap the head. A writer that dies or stops has either swapped
 * the head, and then the next one finishes its work, or it has changed nothing.
 *
 *     struct count count;
 *     do {
 *         if (!count_begin(&count, ledger, gpu)) ...damaged...
 *         count_set(&count, cell, count_get(&count, cell) + pages);
 *     } while (!count_commit(&count, writer));
 *
 * Whatever is read between the two calls was true at the commit, if the commit succeeds. */
#pragma once
#include "ledger/internal.h"

struct count {
    struct ledger_file *file;
    int gpu;
    uint64_t head;
    uint64_t used, pending, peak; /* pages */
    unsigned changes;
    uint16_t cells[2];
    uint64_t words[2];
};

static inline uint16_t slot_cell(uint32_t slot_index, int kind)
{
    return slot_index * KIND_COUNT + kind;
}

static inline uint16_t share_cell(uint32_t share)
{
    return LEDGER_SLOTS * KIND_COUNT + share;
}

/* False if the head or its record makes no sense. */
bool count_begin(struct count *count, const struct ledger *ledger, int gpu);
uint32_t count_get(const struct count *count, uint16_t cell);

/* At most two different cells in one change. */
void count_set(struct count *count, uint16_t cell, uint64_t pages);
bool count_commit(struct count *count, uint32_t writer);
