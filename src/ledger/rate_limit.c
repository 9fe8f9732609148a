#include "ledger/rate_limit.h"

#include "ledger/format.h"

struct pace pace_of(const struct ledger *ledger, int gpu, uint32_t slot_index)
{
    return (struct pace){gpu_entry(ledger, gpu), 0, slot_index, &gpu_rows(ledger, gpu)[slot_index]};
}

void pace_add_wait(struct pace pace, int64_t wait_ns)
{
    pace.gpu->wait_ns += wait_ns;
    pace.row->wait_ns += wait_ns;
}

void pace_add_gpu_time(struct pace pace, int64_t gpu_ns)
{
    pace.gpu->gpu_ns += gpu_ns;
    pace.row->gpu_ns += gpu_ns;
}

uint64_t pace_gpu_time(struct pace pace)
{
    return pace.gpu->gpu_ns;
}

int64_t pace_capped_until(struct pace pace)
{
    return pace.gpu->capped_until;
}

void pace_cap_until(struct pace pace, int64_t until)
{
    pace.gpu->capped_until = until;
}

static int64_t clamp(int64_t value, int64_t lowest, int64_t highest)
{
    return value < lowest ? lowest : value > highest ? highest : value;
}

static int64_t price(struct pace pace, int64_t gpu_ns)
{
    return clamp(gpu_ns, -PACE_LONGEST_WAIT, PACE_LONGEST_WAIT) * SHARE_WHOLE / pace.share;
}

int64_t pace_turn_length(struct pace pace, int64_t now, int64_t cost, bool is_contended)
{
    struct ledger_gpu *gpu = pace.gpu;
    int64_t turn = is_contended
                       ? PACE_CONTENDED_TURN
                       : clamp(PACE_PERIOD * pace.share / SHARE_WHOLE, PACE_SHORTEST_TURN, PACE_PERIOD);
    /* Turns go round, so they must be equally long: beside one with long kernels, short ones would starve. */
    int64_t longest = gpu->longest_until > now ? clamp(gpu->longest_turn, 0, SECOND) : 0;
    if (cost > turn && (cost >= longest || gpu->longest_slot == pace.slot_index)) {
        gpu->longest_turn = cost;
        gpu->longest_slot = pace.slot_index;
        gpu->longest_until = clamp(gpu->paid_until, now, now + PACE_LONGEST_WAIT) + 2 * price(pace, cost);
    } else if (gpu->longest_slot != pace.slot_index && longest > turn) {
        turn = longest;
    }
    return cost > turn ? cost : turn;
}

int64_t pace_book(struct pace pace, int64_t now, int64_t gpu_ns)
{
    int64_t seen = pace.gpu->paid_until, start;
    do
        start = clamp(seen, now - PACE_CREDIT, now + PACE_LONGEST_WAIT);
    while (!atomic_compare_exchange_weak(&pace.gpu->paid_until, &seen, start + price(pace, gpu_ns)));
    return start;
}

void pace_correct(struct pace pace, int64_t now, int64_t gpu_ns)
{
    /* The work began that much earlier, and has earned its share of the time since. */
    int64_t earliest = now - PACE_CREDIT - clamp(gpu_ns, 0, PACE_LONGEST_WAIT);
    int64_t seen = pace.gpu->paid_until, paid;
    do
        paid = clamp(seen, earliest, now + PACE_LONGEST_WAIT) + price(pace, gpu_ns);
    while (!atomic_compare_exchange_weak(&pace.gpu->paid_until, &seen,
                                         clamp(paid, earliest, now + PACE_LONGEST_WAIT)));
}
