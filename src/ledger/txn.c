#include "ledger/txn.h"

#include "util/math.h"

#define NO_CELL UINT16_MAX

static_assert(LEDGER_SLOTS * KIND_COUNT + LEDGER_SHARED_MEM_MAX < NO_CELL, "cell numbers have 16 bits");

static _Atomic uint64_t *cell_word(const struct txn *txn, uint16_t cell)
{
    if (cell < shared_mem_cell(0))
        return &txn->rows[cell / KIND_COUNT].cells[cell % KIND_COUNT];
    return &txn->shared_mem[cell - shared_mem_cell(0)].cell;
}

static struct txn_record *record_numbered(const struct txn *txn, uint32_t number)
{
    return &txn->rows[number / 2].records[number % 2];
}

/* Only the version just before the record's is replaced, so a process that applies it late does no harm. */
static bool apply_to_cell(const struct txn *txn, uint16_t cell, uint64_t word)
{
    if (cell == NO_CELL)
        return true;
    if (cell >= shared_mem_cell(LEDGER_SHARED_MEM_MAX))
        return false;
    uint64_t seen = atomic_load(cell_word(txn, cell));
    if ((uint32_t)((seen >> 32) + 1) == word >> 32)
        atomic_compare_exchange_strong(cell_word(txn, cell), &seen, word);
    return true;
}

bool txn_begin(struct txn *txn, const struct ledger *ledger, int gpu)
{
    struct ledger_gpu *entry = gpu_entry(ledger, gpu);
    for (;;) {
        *txn = (struct txn){.ledger = ledger,
                            .entry = entry,
                            .rows = gpu_rows(ledger, gpu),
                            .shared_mem = gpu_shared_mem(ledger, gpu),
                            .head = entry->head,
                            .cells = {NO_CELL, NO_CELL}};
        uint16_t newest = (uint16_t)txn->head;
        if (newest == 0 || newest > 2 * LEDGER_SLOTS)
            return txn->head == 0;
        const struct txn_record *record = record_numbered(txn, newest - 1);
        uint64_t totals = record->totals, targets = record->targets;
        uint64_t words[] = {record->words[0], record->words[1]};
        /* A record is rewritten only after the head has left it. */
        if (entry->head != txn->head)
            continue;
        txn->used = txn->used_before = totals >> 32;
        txn->pending = (uint32_t)totals;
        txn->peak = targets >> 32;
        return apply_to_cell(txn, (uint16_t)targets, words[0]) &&
               apply_to_cell(txn, (uint16_t)(targets >> 16), words[1]);
    }
}

uint32_t txn_get(const struct txn *txn, uint16_t cell)
{
    return (uint32_t)atomic_load(cell_word(txn, cell));
}

void txn_set(struct txn *txn, uint16_t cell, uint64_t pages)
{
    uint64_t old = atomic_load(cell_word(txn, cell));
    bool is_pending = cell < shared_mem_cell(0) && cell % KIND_COUNT == CELL_PENDING;
    uint64_t *total = is_pending ? &txn->pending : &txn->used;
    uint64_t others = saturating_sub(*total, (uint32_t)old);
    pages = min_u64(pages, UINT32_MAX - others);
    *total = others + pages;
    txn->cells[txn->changes] = cell;
    txn->words[txn->changes++] = ((old >> 32) + 1) << 32 | pages;
}

bool txn_commit(struct txn *txn, uint32_t writer)
{
    if (txn->used < txn->used_before)
        intervals_raise(txn);
    /* Each slot has two records, and writes the one that the head does not point to. */
    uint32_t number = 2 * writer + ((uint16_t)txn->head == 2 * writer + 1);
    struct txn_record *record = record_numbered(txn, number);
    uint64_t targets = max_u64(txn->peak, txn->used) << 32 | (uint32_t)txn->cells[1] << 16 | txn->cells[0];
    /* Release: a reader that sees one of these words must also see that the head has left this record. */
    atomic_store_explicit(&record->totals, txn->used << 32 | txn->pending, memory_order_release);
    atomic_store_explicit(&record->targets, targets, memory_order_release);
    atomic_store_explicit(&record->words[0], txn->words[0], memory_order_release);
    atomic_store_explicit(&record->words[1], txn->words[1], memory_order_release);
    uint64_t next = ((txn->head >> 16) + 1) << 16 | (number + 1);
    return atomic_compare_exchange_strong(&txn->entry->head, &txn->head, next);
}
