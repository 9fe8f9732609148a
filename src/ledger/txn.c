#include "ledger/txn.h"

#include "util/math.h"

#define NO_CELL UINT16_MAX

static_assert(LEDGER_SLOTS * KIND_COUNT + LEDGER_SHARED_MEM_MAX < NO_CELL, "cell numbers have 16 bits");

static _Atomic uint64_t *cell_word(const struct count *count, uint16_t cell)
{
    if (cell < share_cell(0))
        return &count->file->rows[count->gpu][cell / KIND_COUNT].cells[cell % KIND_COUNT];
    return &count->file->shared_mem[count->gpu][cell - share_cell(0)].cell;
}

static struct ledger_record *record_numbered(const struct count *count, uint32_t number)
{
    return &count->file->rows[count->gpu][number / 2].records[number % 2];
}

/* Only the version just before the record's is replaced, so a helper that wakes up late does no harm. */
static bool finish(const struct count *count, uint16_t cell, uint64_t word)
{
    if (cell == NO_CELL)
        return true;
    if (cell >= share_cell(LEDGER_SHARED_MEM_MAX))
        return false;
    uint64_t seen = atomic_load(cell_word(count, cell));
    if ((uint32_t)((seen >> 32) + 1) == word >> 32)
        atomic_compare_exchange_strong(cell_word(count, cell), &seen, word);
    return true;
}

bool count_begin(struct count *count, const struct ledger *ledger, int gpu)
{
    _Atomic uint64_t *head = &ledger->file->gpus[gpu].head;
    for (;;) {
        *count = (struct count){.file = ledger->file, .gpu = gpu, .head = *head, .cells = {NO_CELL, NO_CELL}};
        uint16_t named = (uint16_t)count->head;
        if (named == 0 || named > 2 * LEDGER_SLOTS)
            return count->head == 0;
        const struct ledger_record *record = record_numbered(count, named - 1);
        uint64_t totals = record->totals, targets = record->targets;
        uint64_t words[] = {record->words[0], record->words[1]};
        /* A record is rewritten only after the head has left it. */
        if (*head != count->head)
            continue;
        count->used = totals >> 32;
        count->pending = (uint32_t)totals;
        count->peak = targets >> 32;
        return finish(count, (uint16_t)targets, words[0]) &&
               finish(count, (uint16_t)(targets >> 16), words[1]);
    }
}

uint32_t count_get(const struct count *count, uint16_t cell)
{
    return (uint32_t)atomic_load(cell_word(count, cell));
}

void count_set(struct count *count, uint16_t cell, uint64_t pages)
{
    uint64_t old = atomic_load(cell_word(count, cell));
    bool is_pending = cell < share_cell(0) && cell % KIND_COUNT == CELL_PENDING;
    uint64_t *total = is_pending ? &count->pending : &count->used;
    uint64_t others = saturating_sub(*total, (uint32_t)old);
    pages = min_u64(pages, UINT32_MAX - others);
    *total = others + pages;
    count->cells[count->changes] = cell;
    count->words[count->changes++] = ((old >> 32) + 1) << 32 | pages;
}

bool count_commit(struct count *count, uint32_t writer)
{
    /* Of the writer's two records, the one that the head does not name. */
    uint32_t number = 2 * writer + ((uint16_t)count->head == 2 * writer + 1);
    struct ledger_record *record = record_numbered(count, number);
    uint64_t targets =
        max_u64(count->peak, count->used) << 32 | (uint32_t)count->cells[1] << 16 | count->cells[0];
    /* Release: a reader that sees one of these words must also see that the head has left this record. */
    atomic_store_explicit(&record->totals, count->used << 32 | count->pending, memory_order_release);
    atomic_store_explicit(&record->targets, targets, memory_order_release);
    atomic_store_explicit(&record->words[0], count->words[0], memory_order_release);
    atomic_store_explicit(&record->words[1], count->words[1], memory_order_release);
    uint64_t next = ((count->head >> 16) + 1) << 16 | (number + 1);
    return atomic_compare_exchange_strong(&count->file->gpus[count->gpu].head, &count->head, next);
}
