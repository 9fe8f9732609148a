/* Records a failed request in the ledgers, and tells the user in one line. */
#include <stdlib.h>

#include "config/file.h"
#include "config/parse.h"
#include "lib/memory/allocation.h"
#include "quota/paths.h"
#include "util/clock.h"

static int64_t quiet_until;

#pragma weak on_exit /* musl lacks it */

/* Only the process itself knows its exit status, which tells `explain` that it survived a failure. This takes
 * no lock, since the program may exit from a signal handler. */
static void note_exit(int status, void *unused)
{
    (void)unused;
    struct hierarchy *hierarchy = runtime_hierarchy();
    struct process_id self = process_self();
    for (int level = 0; status == 0 && hierarchy && level < hierarchy->depth; level++)
        if (ledger_guard(&hierarchy->levels[level]))
            ledger_note_clean_exit(&hierarchy->levels[level], &self);
}

static void record(const struct allocation *allocation, struct level *level, struct failure_facts facts)
{
    static bool watches_exit;
    if (!watches_exit && on_exit)
        watches_exit = on_exit(note_exit, NULL) == 0;
    facts.kind = allocation->kind;
    facts.gpu = level->gpu;
    facts.slot_index = level->slot->slot_index;
    facts.asked = call_context.bytes;
    level->last_failure = ledger_record_failure(level->ledger, &facts);
}

static const char *advice(const struct allocation *allocation, const struct level *level, uint64_t requested,
                          uint64_t limit)
{
    if (allocation->kind != KIND_CONTEXT)
        return "";
    if (ledger_slot_bytes(level->ledger, level->gpu, level->slot, KIND_CONTEXT) + requested > limit)
        return ". The quota is too small for this process's CUDA context alone; raise the limit";
    return " for a CUDA context or kernel code";
}

/* Returns whether a line is to be printed. */
static bool record_refusal(const struct allocation *allocation, const struct level *full, bool only_warns,
                           struct failure_facts facts)
{
    facts.card_free = NO_LIMIT;
    FOR_EACH_LEVEL (level, allocation->account) {
        facts.cause = level < full ? CAUSE_OUTER_QUOTA_FULL : only_warns ? CAUSE_OVERRUN : CAUSE_QUOTA_FULL;
        if (level == full || (level < full && !only_warns))
            record(allocation, level, facts);
        else if (!only_warns)
            ledger_slot_add_flags(level->ledger, level->slot, SLOT_REFUSED_INSIDE);
    }

    int64_t now = clock_ns(CLOCK_MONOTONIC);
    if (now < quiet_until)
        return false;
    quiet_until = now + 60 * SECOND;
    return true;
}

static void log_closed_gpu(const struct ledger *ledger, const struct gpu_id *gpu, bool only_warns)
{
    struct limits limits;
    ledger_read_limits(ledger, &limits);
    if (gpu_is_allowed(&limits.allowed, gpu))
        runtime_log(
            "%s%s is closed to the quota %s: run --gpus gave it other GPUs. Keep the CUDA_VISIBLE_DEVICES "
            "that the job was started with, or ask for more with --gpus",
            only_warns ? "warning: " : "", gpu_label(gpu).text, quota_label(ledger->path).text);
    else
        runtime_log("%s%s is closed to the quota %s: " CONFIG_PATH " has allowed_gpus = %s%s",
                    only_warns ? "warning: " : "", gpu_label(gpu).text, quota_label(ledger->path).text,
                    allowed_gpus_text(&limits.allowed).text,
                    limits.allowed.count ? ". Choose among those with CUDA_VISIBLE_DEVICES, or leave that "
                                           "unset and use gpuquota run"
                                         : "");
}

void oom_total_full(const struct allocation *allocation, const struct level *full, bool only_warns,
                    uint64_t requested, uint64_t total, uint64_t used)
{
    struct failure_facts facts = {.requested = requested, .limit = total, .used = used, .is_total = 1};
    if (record_refusal(allocation, full, only_warns, facts))
        runtime_log(
            "%s on %s (quota %s): the limit is %s on all GPUs together, %s is in use or reserved, and %s "
            "more was requested",
            only_warns ? "warning: over the limit" : "out of memory",
            gpu_label(&allocation->account->gpu->id).text, quota_label(full->ledger->path).text,
            size_text(total).text, size_text(used).text, size_text(requested).text);
}

void oom_quota_full(const struct allocation *allocation, const struct level *full, bool only_warns,
                    uint64_t requested, uint64_t limit, uint64_t used)
{
    if (!record_refusal(allocation, full, only_warns,
                        (struct failure_facts){.requested = requested, .limit = limit, .used = used}))
        return;
    if (ledger_gpu_is_closed(full->ledger, &allocation->account->gpu->id)) {
        log_closed_gpu(full->ledger, &allocation->account->gpu->id, only_warns);
        return;
    }
    runtime_log("%s on %s (quota %s): the limit is %s, %s is in use, and %s more was requested%s",
                only_warns ? "warning: over the limit" : "out of memory",
                gpu_label(&allocation->account->gpu->id).text, quota_label(full->ledger->path).text,
                size_text(limit).text, size_text(used).text, size_text(requested).text,
                advice(allocation, full, requested, limit));
}

void oom_driver_failed(const struct allocation *allocation, enum failure_cause cause, uint64_t card_free)
{
    struct account *account = allocation->account;
    uint64_t limits[LEVELS_MAX];
    gpu_limits(account->client->hierarchy, account->gpu, limits);
    FOR_EACH_LEVEL (level, account) {
        struct totals totals;
        ledger_totals(level->ledger, level->gpu, &totals);
        record(allocation, level,
               (struct failure_facts){.cause = cause,
                                      .requested = allocation->pending,
                                      .limit = limits[level - account->levels],
                                      .used = totals.used,
                                      .card_free = card_free});
    }
}

void oom_after_fork(void)
{
    quiet_until = 0;
}
