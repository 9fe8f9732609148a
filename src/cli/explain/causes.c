#include "cli/explain/explain.h"

#include "util/math.h"

/* An upper bound on what the driver uses for each process without counting it to the process. */
#define DRIVER_OVERHEAD (16 * MIB)

/* A rank with less data than this has not started its work, and is no measure for the others. */
#define WORKING_BYTES (64 * MIB)

bool ranks_share_gpu(const struct diagnosis *diagnosis)
{
    return diagnosis->totals.ranks > 1 && diagnosis->details->idle_gpus;
}

/* Ranks may share a GPU on purpose. It is the cause only if no limit would let them all do what this one
 * tried. */
static bool is_due_to_sharing(const struct diagnosis *diagnosis, uint64_t missing)
{
    const struct failure_facts *facts = &diagnosis->failure->facts;
    const struct holder_totals *totals = &diagnosis->totals;
    uint64_t each = saturating_sub(facts->used, totals->of_other_ranks) + facts->requested;
    return ranks_share_gpu(diagnosis) && totals->of_other_ranks >= missing &&
           (facts->cause == CAUSE_CARD_FULL || each > diagnosis->gpu->id.size / totals->ranks);
}

/* The peers count with their peaks, since at the failure they may only have been behind. */
static bool is_due_to_one_rank(struct diagnosis *diagnosis, uint64_t missing)
{
    const struct holder *top = diagnosis->holders.items, *end = top + diagnosis->holders.count;
    const struct quota_snapshot *quota = diagnosis->quota;
    while (top < end && (top->gpu != diagnosis->gpu || holder_rank(top) < 0 || top->is_outside))
        top++;
    if (top == end)
        return false;
    uint64_t peer_peak = 0;
    for (const struct gpu_snapshot *gpu = quota->gpus; gpu < quota->gpus + quota->gpu_count; gpu++)
        for (const struct process_snapshot *peer = gpu->processes; peer < gpu->processes + gpu->process_count;
             peer++) {
            int32_t rank = rank_of(peer->rank, peer->local_rank);
            peer_peak = rank >= 0 && rank != holder_rank(top) ? max_u64(peer_peak, peer->peak) : peer_peak;
        }
    diagnosis->largest_rank = top;
    diagnosis->peer_peak = peer_peak;
    return peer_peak >= top->process.bytes[KIND_CONTEXT] + WORKING_BYTES &&
           top->process.used >= peer_peak + max_u64(peer_peak / 2, missing);
}

/* Looks for memory that the user did not mean to use, and without which the request would have fitted. */
static enum reason find_waste(struct diagnosis *diagnosis, uint64_t room, uint64_t missing)
{
    const struct failure_facts *facts = &diagnosis->failure->facts;
    const struct holder_totals *totals = &diagnosis->totals;
    uint64_t contexts = totals->context + (facts->kind == KIND_CONTEXT ? facts->requested : 0);
    if (facts->asked > room)
        return REASON_NONE;
    if (totals->strays && totals->stray + (contexts - totals->context) >= missing)
        return REASON_STRAY_RANKS;
    if (is_due_to_sharing(diagnosis, missing))
        return REASON_RANKS_SHARE_GPU;
    if (diagnosis->details->growth_bytes && diagnosis->details->growth_bytes >= missing)
        return REASON_STEADY_GROWTH;
    if (is_due_to_one_rank(diagnosis, missing))
        return REASON_UNEVEN_RANKS;
    if (totals->with_context > 1 && contexts >= room / 2 && contexts - totals->largest_context >= missing)
        return REASON_MANY_CONTEXTS;
    return REASON_NONE;
}

static enum reason reason_of_full_card(struct diagnosis *diagnosis)
{
    const struct failure_facts *facts = &diagnosis->failure->facts;
    uint64_t size = diagnosis->gpu->id.size, own_room = saturating_sub(size, facts->used);
    uint64_t free_bytes = facts->card_free == NO_LIMIT ? 0 : facts->card_free;
    uint64_t outside = saturating_sub(own_room, free_bytes);
    diagnosis->others = outside > DRIVER_OVERHEAD * (diagnosis->totals.processes + 1) ? outside : 0;
    bool fits_alone = facts->requested <= own_room && facts->asked <= size;
    uint64_t suspect = max_u64(max_u64(diagnosis->totals.stray, diagnosis->details->growth_bytes),
                               ranks_share_gpu(diagnosis) ? diagnosis->totals.of_other_ranks : 0);
    if (fits_alone && diagnosis->others > suspect)
        return REASON_CARD_FULL;
    enum reason waste = find_waste(diagnosis, size, saturating_sub(facts->requested, free_bytes));
    if (waste)
        return waste;
    return fits_alone && (diagnosis->others || facts->requested <= free_bytes) ? REASON_CARD_FULL
                                                                               : REASON_CARD_TOO_SMALL;
}

enum reason find_reason(struct diagnosis *diagnosis)
{
    const struct failure_facts *facts = &diagnosis->failure->facts;
    if (facts->cause == CAUSE_DRIVER_LIMIT)
        return REASON_DRIVER_LIMIT;
    if (facts->cause == CAUSE_CARD_FULL)
        return reason_of_full_card(diagnosis);
    if (facts->is_forbidden)
        return REASON_GPU_NOT_ALLOWED;
    if (facts->is_total)
        return REASON_TOTAL_FULL;
    if (diagnosis->gpu->is_closed && !facts->limit)
        return REASON_GPU_CLOSED;
    uint64_t own_context = diagnosis->failure->holders[0].pages[KIND_CONTEXT] * LEDGER_PAGE;
    if (own_context + (facts->kind == KIND_CONTEXT ? facts->requested : 0) > facts->limit)
        return REASON_QUOTA_BELOW_CONTEXT;
    enum reason waste =
        find_waste(diagnosis, facts->limit, saturating_sub(facts->used + facts->requested, facts->limit));
    return waste ? waste : REASON_QUOTA_FULL;
}
