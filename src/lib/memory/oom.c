#include "lib/memory/oom.h"

#include "ledger/ledger.h"
#include "lib/memory/memory.h"
#include "quota/paths.h"
#include "util/clock.h"

static int64_t quiet_until;

static void record(const struct allocation *block, int level, struct failure_facts facts)
{
    facts.kind = block->kind;
    facts.gpu = block->gpu->numbers[level];
    facts.slot_index = block->account->slots[level].slot_index;
    facts.asked = call_context.bytes;
    block->account->last_failures[level] = ledger_record_failure(&session.hierarchy.levels[level], &facts);
}

static const char *advice(const struct allocation *block, int level, uint64_t requested, uint64_t limit)
{
    uint64_t context = ledger_slot_bytes(&session.hierarchy.levels[level], block->gpu->numbers[level],
                                         &block->account->slots[level], KIND_CONTEXT);
    if (block->kind != KIND_CONTEXT)
        return "";
    if (context + requested > limit)
        return ". The quota is too small for this process's CUDA context alone; raise the limit";
    return " for a CUDA context or kernel code";
}

void report_refusal(const struct allocation *block, int level, bool only_warns, uint64_t requested,
                    uint64_t limit, uint64_t used)
{
    struct failure_facts facts = {
        .requested = requested, .limit = limit, .used = used, .card_free = NO_LIMIT};
    facts.cause = only_warns ? CAUSE_OVERRUN : CAUSE_QUOTA_FULL;
    record(block, level, facts);
    facts.cause = CAUSE_OUTER_QUOTA_FULL;
    for (int inner = 0; !only_warns && inner < level; inner++)
        record(block, inner, facts);

    int64_t now = clock_ns(CLOCK_MONOTONIC);
    if (now < quiet_until)
        return;
    quiet_until = now + 60 * SECOND;
    log_msg("%s on %s (quota %s): the limit is %s, %s is in use, and %s more was requested%s",
            only_warns ? "warning: over the limit" : "out of memory", gpu_label(&block->gpu->id).text,
            quota_name(session.hierarchy.levels[level].path).text, size_text(limit).text,
            size_text(used).text, size_text(requested).text, advice(block, level, requested, limit));
}

void report_driver_failure(const struct allocation *block, enum failure_cause cause, uint64_t card_free)
{
    uint64_t level_limits[LEVELS_MAX];
    gpu_limits(block->gpu, level_limits);
    for (int level = 0; level < session.hierarchy.depth; level++) {
        struct totals totals;
        ledger_totals(&session.hierarchy.levels[level], block->gpu->numbers[level], &totals);
        record(block, level,
               (struct failure_facts){.cause = cause,
                                      .requested = block->promised,
                                      .limit = level_limits[level],
                                      .used = totals.used,
                                      .card_free = card_free});
    }
}

void refusals_after_fork(void)
{
    quiet_until = 0;
}
