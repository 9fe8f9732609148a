#include "ledger/internal.h"

#include <string.h>

#include "ledger/txn.h"
#include "util/math.h"

static struct totals totals_of(const struct count *count)
{
    return (struct totals){count->used * LEDGER_PAGE, count->pending * LEDGER_PAGE,
                           count->peak * LEDGER_PAGE};
}

bool ledger_totals(const struct ledger *ledger, int gpu, struct totals *totals)
{
    struct count count;
    bool sound = count_begin(&count, ledger, gpu);
    *totals = totals_of(&count);
    return sound;
}

enum charge_result ledger_try_charge(struct ledger *ledger, int gpu, const struct ledger_slot *slot,
                                     uint64_t bytes, uint64_t limit, struct totals *totals)
{
    uint16_t cell = slot_cell(slot->slot_index, CELL_PENDING);
    struct count count;
    do {
        if (!count_begin(&count, ledger, gpu))
            return CHARGE_DAMAGED;
        *totals = totals_of(&count);
        if (limit != NO_LIMIT && count.used + count.pending + ledger_pages(bytes) > limit / LEDGER_PAGE)
            return CHARGE_REFUSED;
        count_set(&count, cell, count_get(&count, cell) + ledger_pages(bytes));
    } while (!count_commit(&count, slot->slot_index));
    return CHARGE_GRANTED;
}

static uint32_t own_pages(const struct ledger_row *row)
{
    uint32_t pages = row->exported;
    for (int kind = 0; kind < CELL_PENDING; kind++)
        pages += (uint32_t)row->cells[kind];
    return pages;
}

void ledger_commit(struct ledger *ledger, int gpu, const struct ledger_slot *slot, uint64_t pending_bytes,
                   enum kind kind, uint64_t taken)
{
    uint16_t pending = slot_cell(slot->slot_index, CELL_PENDING), held = slot_cell(slot->slot_index, kind);
    struct ledger_row *row = &gpu_rows(ledger, gpu)[slot->slot_index];
    struct count count;
    uint32_t before;
    do {
        if (!count_begin(&count, ledger, gpu))
            return;
        before = own_pages(row);
        count_set(&count, pending, saturating_sub(count_get(&count, pending), ledger_pages(pending_bytes)));
        count_set(&count, held, count_get(&count, held) + ledger_pages(taken));
    } while (!count_commit(&count, slot->slot_index));
    atomic_raise(&row->peak, before + ledger_pages(taken));
}

void ledger_refund(struct ledger *ledger, int gpu, const struct ledger_slot *writer,
                   const struct ledger_slot *holder, enum kind kind, uint64_t bytes)
{
    uint16_t cell = slot_cell(holder->slot_index, kind);
    struct count count;
    do {
        if (!count_begin(&count, ledger, gpu) ||
            ledger->file->slots[holder->slot_index].generation != holder->generation)
            return;
        count_set(&count, cell, saturating_sub(count_get(&count, cell), ledger_pages(bytes)));
    } while (!count_commit(&count, writer->slot_index));
}

void ledger_reset_peak(struct ledger *ledger, int gpu, const struct ledger_slot *writer)
{
    struct count count;
    do {
        if (!count_begin(&count, ledger, gpu))
            return;
        count.peak = 0;
    } while (!count_commit(&count, writer->slot_index));
    for (uint32_t slot_index = 0; slot_index < ledger_slot_count(ledger); slot_index++) {
        struct ledger_row *row = &gpu_rows(ledger, gpu)[slot_index];
        row->peak = 0;
        if (ledger_slot_holds(ledger, gpu, slot_index))
            atomic_raise(&row->peak, own_pages(row));
    }
}

uint64_t ledger_slot_bytes(const struct ledger *ledger, int gpu, const struct ledger_slot *slot,
                           enum kind kind)
{
    struct count count;
    return count_begin(&count, ledger, gpu)
               ? count_get(&count, slot_cell(slot->slot_index, kind)) * LEDGER_PAGE
               : 0;
}

void ledger_holdings(const struct ledger *ledger, int gpu, struct holdings *holdings)
{
    memset(holdings, 0, sizeof *holdings);
    struct count count;
    if (!gpu_entry(ledger, gpu)->has_rows || !count_begin(&count, ledger, gpu))
        return;
    for (uint32_t slot_index = 0; slot_index < ledger_slot_count(ledger); slot_index++)
        for (int kind = 0; kind < CELL_PENDING; kind++)
            holdings->pages[slot_index][kind] = count_get(&count, slot_cell(slot_index, kind));
    for (uint32_t share = 0; share < ledger_shared_mem_count(ledger, gpu); share++)
        holdings->pages[shared_mem_first_holder(ledger, &gpu_shared_mem(ledger, gpu)[share])][KIND_SHARED] +=
            count_get(&count, share_cell(share));
}

uint64_t holdings_bytes(const uint32_t pages[KIND_COUNT])
{
    uint64_t sum = 0;
    for (int kind = 0; kind < KIND_COUNT; kind++)
        sum += pages[kind];
    return sum * LEDGER_PAGE;
}
