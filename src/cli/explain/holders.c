#include "cli/explain/explain.h"

#include <stdlib.h>

#include "util/math.h"

/* A process with several driver clients has several seats. */
static void add(struct holders *holders, const struct holder *slot, const uint64_t bytes[KIND_COUNT])
{
    struct holder *holder = holders->items, *end = holder + holders->count;
    while (holder < end && !(holder->gpu == slot->gpu && same_process(&holder->id, &slot->id)))
        holder++;
    if (holder == end)
        holders->items[holders->count++] = *slot;
    for (int kind = 0; kind < KIND_COUNT; kind++) {
        holder->bytes[kind] += bytes[kind];
        holder->used += bytes[kind];
    }
}

static int compare_holders(const void *left, const void *right)
{
    const struct holder *a = left, *b = right;
    if (a->gpu != b->gpu)
        return a->gpu < b->gpu ? -1 : 1;
    if (a->used != b->used)
        return a->used > b->used ? -1 : 1;
    if (a->rank != b->rank)
        return a->rank < b->rank ? -1 : 1;
    return (a->pid > b->pid) - (a->pid < b->pid);
}

/* Another GPU on which this process holds more than anyone else does. Indexes cannot say which GPU is a
 * rank's own, since CUDA_VISIBLE_DEVICES renumbers them. */
static const struct gpu_snapshot *own_gpu_elsewhere(const struct holders *holders,
                                                    const struct holder *holder)
{
    const struct holder *end = holders->items + holders->count;
    for (struct holder *top = holders->items; top < holders->items + holders->count; top++) {
        bool leads = (top == holders->items || top[-1].gpu != top->gpu) &&
                     (top + 1 == end || top[1].gpu != top->gpu || top[1].used < top->used);
        if (leads && top->gpu != holder->gpu && same_process(&top->id, &holder->id))
            return top->gpu;
    }
    return NULL;
}

static bool another_rank_lives_here(const struct holders *holders, const struct holder *visitor)
{
    for (struct holder *host = holders->items; host < holders->items + holders->count; host++) {
        int32_t rank = rank_of(host->rank, host->local_rank);
        if (host->gpu == visitor->gpu && rank >= 0 && rank != rank_of(visitor->rank, visitor->local_rank) &&
            !own_gpu_elsewhere(holders, host))
            return true;
    }
    return false;
}

static void arrange(struct holders *holders)
{
    qsort(holders->items, holders->count, sizeof *holders->items, compare_holders);
    for (struct holder *holder = holders->items; holder < holders->items + holders->count; holder++) {
        /* Shared memory is on a peer's GPU by design. */
        bool may_stray =
            rank_of(holder->rank, holder->local_rank) >= 0 && holder->used > holder->bytes[KIND_SHARED];
        const struct gpu_snapshot *home = may_stray ? own_gpu_elsewhere(holders, holder) : NULL;
        holder->home = home && another_rank_lives_here(holders, holder) ? home : NULL;
    }
}

bool holders_at_failure(struct holders *holders, const struct quota_snapshot *quota,
                        const struct ledger_failure *failure)
{
    size_t count = failure->facts.holder_count;
    *holders = (struct holders){.left_out = failure->facts.holders_left_out,
                                .items = calloc(count, sizeof *holders->items)};
    if (!holders->items)
        return false;
    const struct process_id *ids[LEDGER_FAILURE_HOLDERS] = {0};
    int32_t pids[LEDGER_FAILURE_HOLDERS];
    for (size_t i = 0; i < count; i++)
        ids[i] = &failure->holders[i].process;
    process_translate(ids, pids, count);
    for (size_t i = 0; i < count; i++) {
        const struct failure_holder *slot = &failure->holders[i];
        uint64_t bytes[KIND_COUNT];
        for (int kind = 0; kind < KIND_COUNT; kind++)
            bytes[kind] = slot->pages[kind] * LEDGER_PAGE;
        add(holders,
            &(struct holder){.id = slot->process,
                             .pid = pids[i] ? pids[i] : slot->process.pid,
                             .rank = slot->rank,
                             .local_rank = slot->local_rank,
                             .gpu = snapshot_gpu_numbered(quota, slot->gpu),
                             .command = slot->command,
                             .asked = i == 0},
            bytes);
    }
    arrange(holders);
    return true;
}

bool holders_now(struct holders *holders, const struct quota_snapshot *quota)
{
    size_t most = 1;
    for (size_t i = 0; i < quota->gpu_count; i++)
        most += quota->gpus[i].process_count;
    *holders = (struct holders){.items = calloc(most, sizeof *holders->items)};
    if (!holders->items)
        return false;
    for (const struct gpu_snapshot *gpu = quota->gpus; gpu < quota->gpus + quota->gpu_count; gpu++)
        for (size_t i = 0; i < gpu->process_count; i++) {
            const struct process_snapshot *slot = &gpu->processes[i];
            if (slot->used)
                add(holders,
                    &(struct holder){.id = slot->id,
                                     .pid = slot->pid ? slot->pid : slot->id.pid,
                                     .rank = slot->rank,
                                     .local_rank = slot->local_rank,
                                     .gpu = gpu,
                                     .command = slot->command},
                    slot->bytes);
        }
    arrange(holders);
    return true;
}

struct holder_totals holders_sum(const struct holders *holders, const struct gpu_snapshot *gpu)
{
    struct holder_totals totals = {0};
    for (struct holder *holder = holders->items; holder < holders->items + holders->count; holder++) {
        if (holder->gpu != gpu || !holder->id.pid)
            continue;
        uint64_t context = holder->bytes[KIND_CONTEXT];
        totals.processes++;
        totals.ranks += rank_of(holder->rank, holder->local_rank) > 0;
        totals.with_context += context || holder->asked;
        totals.context += context;
        totals.largest_context = max_u64(totals.largest_context, context);
        totals.strays += holder->home != NULL;
        totals.stray += holder->home ? holder->used - holder->bytes[KIND_SHARED] : 0;
        totals.stray_context += holder->home ? context : 0;
    }
    return totals;
}
