/* Charges, refunds and totals. */
#include <string.h>

#include "ledger/txn.h"
#include "util/math.h"

static struct totals totals_of(const struct txn *txn)
{
    return (struct totals){txn->used * LEDGER_PAGE, txn->pending * LEDGER_PAGE, txn->peak * LEDGER_PAGE};
}

bool ledger_totals(const struct ledger *ledger, int gpu, struct totals *totals)
{
    struct txn txn;
    bool is_valid = txn_begin(&txn, ledger, gpu);
    *totals = totals_of(&txn);
    return is_valid;
}

enum charge_result ledger_try_charge(struct ledger *ledger, int gpu, const struct ledger_slot *slot,
                                     uint64_t bytes, uint64_t limit, struct totals *totals)
{
    uint16_t cell = slot_cell(slot->slot_index, CELL_PENDING);
    struct txn txn;
    do {
        if (!txn_begin(&txn, ledger, gpu))
            return CHARGE_DAMAGED;
        *totals = totals_of(&txn);
        if (limit != NO_LIMIT && txn.used + txn.pending + ledger_pages(bytes) > limit / LEDGER_PAGE)
            return CHARGE_REFUSED;
        txn_set(&txn, cell, txn_get(&txn, cell) + ledger_pages(bytes));
    } while (!txn_commit(&txn, slot->slot_index));
    return CHARGE_GRANTED;
}

static uint32_t own_pages(const struct ledger_row *row)
{
    uint32_t pages = row->exported;
    for (int kind = 0; kind < CELL_PENDING; kind++)
        pages += (uint32_t)row->cells[kind];
    return pages;
}

void ledger_commit(struct ledger *ledger, int gpu, const struct ledger_slot *slot, uint64_t pending,
                   enum kind kind, uint64_t taken)
{
    uint16_t pending_cell = slot_cell(slot->slot_index, CELL_PENDING),
             held = slot_cell(slot->slot_index, kind);
    struct ledger_row *row = &gpu_rows(ledger, gpu)[slot->slot_index];
    struct txn txn;
    uint32_t before;
    do {
        if (!txn_begin(&txn, ledger, gpu))
            return;
        before = own_pages(row);
        txn_set(&txn, pending_cell, saturating_sub(txn_get(&txn, pending_cell), ledger_pages(pending)));
        txn_set(&txn, held, txn_get(&txn, held) + ledger_pages(taken));
    } while (!txn_commit(&txn, slot->slot_index));
    atomic_raise(&row->peak, before + ledger_pages(taken));
}

void ledger_refund(struct ledger *ledger, int gpu, const struct ledger_slot *writer,
                   const struct ledger_slot *holder, enum kind kind, uint64_t bytes)
{
    uint16_t cell = slot_cell(holder->slot_index, kind);
    struct txn txn;
    do {
        if (!txn_begin(&txn, ledger, gpu) ||
            ledger->file->slots[holder->slot_index].generation != holder->generation)
            return;
        txn_set(&txn, cell, saturating_sub(txn_get(&txn, cell), ledger_pages(bytes)));
    } while (!txn_commit(&txn, writer->slot_index));
}

void ledger_reset_peak(struct ledger *ledger, int gpu, const struct ledger_slot *writer)
{
    struct txn txn;
    do {
        if (!txn_begin(&txn, ledger, gpu))
            return;
        txn.peak = 0;
    } while (!txn_commit(&txn, writer->slot_index));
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
    struct txn txn;
    return txn_begin(&txn, ledger, gpu) ? txn_get(&txn, slot_cell(slot->slot_index, kind)) * LEDGER_PAGE : 0;
}

void ledger_holdings(const struct ledger *ledger, int gpu, struct holdings *holdings)
{
    memset(holdings, 0, sizeof *holdings);
    struct txn txn;
    if (!gpu_entry(ledger, gpu)->has_rows || !txn_begin(&txn, ledger, gpu))
        return;
    for (uint32_t slot_index = 0; slot_index < ledger_slot_count(ledger); slot_index++)
        for (int kind = 0; kind < CELL_PENDING; kind++)
            holdings->pages[slot_index][kind] = txn_get(&txn, slot_cell(slot_index, kind));
    for (uint32_t index = 0; index < ledger_shared_mem_count(ledger, gpu); index++)
        holdings->pages[shared_mem_first_holder(ledger, &gpu_shared_mem(ledger, gpu)[index])][KIND_SHARED] +=
            txn_get(&txn, shared_mem_cell(index));
}

uint64_t holdings_bytes(const uint32_t pages[KIND_COUNT])
{
    uint64_t sum = 0;
    for (int kind = 0; kind < KIND_COUNT; kind++)
        sum += pages[kind];
    return sum * LEDGER_PAGE;
}
