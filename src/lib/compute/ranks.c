#include "lib/compute/ranks.h"

enum {
    LAG_MAX = 1024 /* a count that is further ahead is that of an earlier or unrelated group of ranks */
};

void rank_note_collective(struct rank *rank, struct ledger *quota)
{
    struct collectives *shared = ledger_collectives(quota);
    uint32_t launched = ++rank->launched;
    if (!shared)
        return;
    if (shared->most - launched > LAG_MAX)
        shared->most = launched;
    uint32_t before = shared->all++;
    if (atomic_exchange(&rank->all_at_last, before + 1) != before && launched > 1)
        rank->has_peers = true;
}

bool rank_is_awaited(const struct rank *rank, const struct ledger *quota)
{
    return rank->has_peers && ledger_collectives(quota)->most - rank->launched - 1 < LAG_MAX;
}
