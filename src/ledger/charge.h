/* Charges to a member. A request is first promised, which counts against the limit, and then settled, which
 * also counts as use and towards the peak. Sizes are bytes, rounded up to whole pages. */
#pragma once
#include "ledger/slot.h"

enum charge_result {
    CHARGE_GRANTED,
    CHARGE_REFUSED,
    CHARGE_DAMAGED
};

struct totals {
    uint64_t used, pending, peak;
};

/* False if the ledger is damaged. */
bool ledger_totals(const struct ledger *ledger, int gpu, struct totals *totals);

/* The totals are those that the verdict rests on, without this request. */
enum charge_result ledger_try_charge(struct ledger *ledger, int gpu, const struct ledger_slot *slot,
                                     uint64_t bytes, uint64_t limit, struct totals *totals);

/* Ends a promise and charges what was really taken, which may be nothing. */
void ledger_commit(struct ledger *ledger, int gpu, const struct ledger_slot *slot, uint64_t promised,
                   enum kind kind, uint64_t taken);

/* The writer differs from the holder when a forked child frees what its parent took. */
void ledger_refund(struct ledger *ledger, int gpu, const struct ledger_slot *writer,
                   const struct ledger_slot *holder, enum kind kind, uint64_t bytes);

/* Lowers the peaks, the members' too, to the current use. */
void ledger_reset_peak(struct ledger *ledger, int gpu, const struct ledger_slot *writer);

/* Who holds what on one GPU, in pages. Shared memory goes to its first holder, or else to the extra row. */
struct holdings {
    uint32_t pages[LEDGER_SLOTS + 1][KIND_COUNT];
};

void ledger_holdings(const struct ledger *ledger, int gpu, struct holdings *holdings);
uint64_t holdings_bytes(const uint32_t pages[KIND_COUNT]);

static inline uint64_t ledger_pages(uint64_t bytes)
{
    return bytes / LEDGER_PAGE + (bytes % LEDGER_PAGE != 0);
}

/* True while only one member has ever joined and nothing has been shared: there is nobody else to sweep. */
static inline bool ledger_has_one_holder(const struct ledger *ledger, int gpu)
{
    return ledger_slot_count(ledger) <= 1 && !ledger_shared_mem_count(ledger, gpu);
}
