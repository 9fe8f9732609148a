#include "cli/explain/explain.h"

#include <stdlib.h>

#include "util/math.h"

/* A failure lists slots, and a process with several driver clients has several. */
static void add_slot(struct holders *holders, const struct failure_holder *slot,
                     const struct gpu_snapshot *gpu, int32_t pid)
{
    struct holder *holder = holders->items, *end = holder + holders->count;
    while (holder < end && !(holder->gpu == gpu && same_process(&holder->process.id, &slot->process)))
        holder++;
    if (holder == end) {
        *holder = (struct holder){{slot->process, pid, slot->rank, .local_rank = slot->local_rank},
                                  gpu,
                                  .asked = holders->count == 0};
        str_copy(holder->process.command, sizeof holder->process.command, slot->command);
        holder->process.has_cut_command = *CUT_MARK(slot->command);
        holders->count++;
    }
    for (int kind = 0; kind < KIND_COUNT; kind++) {
        holder->process.bytes[kind] += slot->pages[kind] * LEDGER_PAGE;
        holder->process.used += slot->pages[kind] * LEDGER_PAGE;
    }
}

static int compare_holders(const void *left, const void *right)
{
    const struct holder *a = left, *b = right;
    if (a->gpu != b->gpu)
        return a->gpu < b->gpu ? -1 : 1;
    if (a->process.used != b->process.used)
        return a->process.used > b->process.used ? -1 : 1;
    if (a->process.rank != b->process.rank)
        return a->process.rank < b->process.rank ? -1 : 1;
    return (holder_pid(a) > holder_pid(b)) - (holder_pid(a) < holder_pid(b));
}

/* Another GPU on which this process holds more than anyone else does. Indexes cannot say which GPU is a
 * rank's own, since CUDA_VISIBLE_DEVICES renumbers them. */
static const struct gpu_snapshot *own_gpu_elsewhere(const struct holders *holders,
                                                    const struct holder *holder)
{
    const struct holder *end = holders->items + holders->count;
    for (struct holder *top = holders->items; top < holders->items + holders->count; top++) {
        bool is_largest =
            (top == holders->items || top[-1].gpu != top->gpu) &&
            (top + 1 == end || top[1].gpu != top->gpu || top[1].process.used < top->process.used);
        if (is_largest && top->gpu != holder->gpu && same_process(&top->process.id, &holder->process.id))
            return top->gpu;
    }
    return NULL;
}

static bool is_home_of_another_rank(const struct holders *holders, const struct holder *holder)
{
    for (struct holder *other = holders->items; other < holders->items + holders->count; other++) {
        int32_t rank = holder_rank(other);
        if (other->gpu == holder->gpu && rank >= 0 && rank != holder_rank(holder) &&
            !own_gpu_elsewhere(holders, other))
            return true;
    }
    return false;
}

static void sort_and_find_strays(struct holders *holders)
{
    qsort(holders->items, holders->count, sizeof *holders->items, compare_holders);
    for (struct holder *holder = holders->items; holder < holders->items + holders->count; holder++) {
        /* Shared memory is on a peer's GPU by design. */
        bool may_stray =
            holder_rank(holder) >= 0 && holder->process.used > holder->process.bytes[KIND_SHARED];
        const struct gpu_snapshot *home = may_stray ? own_gpu_elsewhere(holders, holder) : NULL;
        holder->home = home && is_home_of_another_rank(holders, holder) ? home : NULL;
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
    for (size_t i = 0; i < count; i++)
        add_slot(holders, &failure->holders[i], snapshot_gpu_numbered(quota, failure->holders[i].gpu),
                 pids[i]);
    sort_and_find_strays(holders);
    return true;
}

static bool list_holders(struct holders *holders, const struct quota_snapshot *quota, bool at_peak)
{
    size_t capacity = 1;
    for (size_t i = 0; i < quota->gpu_count; i++)
        capacity += quota->gpus[i].process_count;
    *holders = (struct holders){.items = calloc(capacity, sizeof *holders->items)};
    if (!holders->items)
        return false;
    for (const struct gpu_snapshot *gpu = quota->gpus; gpu < quota->gpus + quota->gpu_count; gpu++)
        for (size_t i = 0; i < gpu->process_count; i++) {
            struct holder holder = {gpu->processes[i], .gpu = gpu};
            if (at_peak)
                holder.process.used = holder.process.peak;
            if (holder.process.used)
                holders->items[holders->count++] = holder;
        }
    sort_and_find_strays(holders);
    return true;
}

bool holders_now(struct holders *holders, const struct quota_snapshot *quota)
{
    return list_holders(holders, quota, false);
}

bool holders_at_peak(struct holders *holders, const struct quota_snapshot *quota)
{
    return list_holders(holders, quota, true);
}

bool failure_lists_process(const struct ledger_failure *failure, const struct process_id *process)
{
    for (size_t i = 0; i < failure->facts.holder_count; i++)
        if (same_process(&failure->holders[i].process, process))
            return true;
    return false;
}

static bool is_rank_on_own_gpu(const struct holder *holder, const struct gpu_snapshot *gpu)
{
    return holder->gpu == gpu && holder_rank(holder) >= 0 && !holder->home && !holder->is_outside &&
           (holder->asked || holder->process.used > holder->process.bytes[KIND_SHARED]);
}

static void sum_ranks(struct holder_totals *totals, const struct holders *holders,
                      const struct gpu_snapshot *gpu)
{
    const struct holder *end = holders->items + holders->count;
    int32_t asker = -1;
    for (const struct holder *holder = holders->items; holder < end; holder++)
        asker = holder->asked ? holder_rank(holder) : asker;
    for (const struct holder *holder = holders->items; holder < end; holder++) {
        if (!is_rank_on_own_gpu(holder, gpu))
            continue;
        const struct holder *first = holders->items;
        while (!is_rank_on_own_gpu(first, gpu) || holder_rank(first) != holder_rank(holder))
            first++;
        totals->ranks += first == holder;
        totals->of_other_ranks += holder_rank(holder) == asker ? 0 : holder->process.used;
    }
}

struct holder_totals holders_sum(const struct holders *holders, const struct gpu_snapshot *gpu)
{
    struct holder_totals totals = {0};
    for (struct holder *holder = holders->items; holder < holders->items + holders->count; holder++) {
        if (holder->gpu != gpu || !holder->process.id.pid)
            continue;
        uint64_t context = holder->process.bytes[KIND_CONTEXT];
        totals.processes++;
        totals.with_context += context || holder->asked;
        totals.context += context;
        totals.largest_context = max_u64(totals.largest_context, context);
        totals.strays += holder->home != NULL;
        totals.stray += holder->home ? holder->process.used - holder->process.bytes[KIND_SHARED] : 0;
        totals.stray_context += holder->home ? context : 0;
    }
    sum_ranks(&totals, holders, gpu);
    return totals;
}
