/* Records a failed request in the ledgers, and tells the user in one line. */
#include <stdlib.h>
#include <string.h>

#include "config/file.h"
#include "config/parse.h"
#include "lib/memory/allocation.h"
#include "lib/memory/growth.h"
#include "quota/paths.h"
#include "util/clock.h"

atomic_bool memory_awaits_launch;
static atomic_bool has_failed_since_launch;
static _Atomic uint32_t launches_seen;
static int64_t quiet_until;

static struct gpu_growth {
    struct gpu_growth *next;
    const struct gpu *gpu;
    struct growth growth;
} * growths;

#pragma weak on_exit /* musl lacks it */

/* This takes no lock, since the program may exit from a signal handler. */
static void add_flags(uint32_t flags)
{
    struct hierarchy *hierarchy = runtime_hierarchy();
    struct process_id self = process_self();
    for (int level = 0; hierarchy && level < hierarchy->depth; level++)
        if (ledger_guard(&hierarchy->levels[level]))
            ledger_add_process_flags(&hierarchy->levels[level], &self, flags);
}

/* Only the process itself knows its exit status, which tells `explain` that it survived a failure. */
static void note_exit(int status, void *unused)
{
    (void)unused;
    if (status == 0)
        add_flags(SLOT_EXITED_CLEANLY);
}

void memory_note_launch(void)
{
    memory_awaits_launch = false;
    launches_seen++;
    if (!atomic_exchange(&has_failed_since_launch, false))
        return;
    struct caller_state caller = runtime_enter();
    add_flags(SLOT_WORKED_ON);
    runtime_leave(caller);
}

/* Locked. NULL without memory. */
static struct growth *growth_on(const struct gpu *gpu)
{
    struct gpu_growth *found = growths;
    while (found && found->gpu != gpu)
        found = found->next;
    if (!found && (found = calloc(1, sizeof *found))) {
        found->gpu = gpu;
        found->next = growths;
        growths = found;
    }
    return found ? &found->growth : NULL;
}

static struct growth_sample sample_of(const struct level *level)
{
    return (struct growth_sample){clock_ns(CLOCK_MONOTONIC_COARSE),
                                  ledger_slot_bytes(level->ledger, level->gpu, level->slot, KIND_DATA),
                                  launches_seen};
}

void oom_note_grant(const struct allocation *allocation)
{
    FOR_EACH_LEVEL (level, allocation->account)
        if (level->last_failure)
            ledger_note_grant(level->ledger, level->last_failure, allocation->bytes);
    struct growth *growth = allocation->kind == KIND_DATA ? growth_on(allocation->account->gpu) : NULL;
    if (growth && growth_add(growth, sample_of(allocation->account->levels)))
        memory_awaits_launch = true;
}

/* Locked. The details may be NULL. */
static void record(const struct allocation *allocation, struct level *level, struct failure_facts facts,
                   struct failure_details *details)
{
    static bool watches_exit;
    if (!watches_exit && on_exit)
        watches_exit = on_exit(note_exit, NULL) == 0;
    facts.kind = allocation->kind;
    facts.gpu = level->gpu;
    facts.slot_index = level->slot->slot_index;
    facts.asked = call_context.bytes;
    const struct growth *growth = details ? growth_on(allocation->account->gpu) : NULL;
    if (growth)
        details->growth_bytes = growth_if_steady(growth, sample_of(level), &details->growth_ns);
    /* Its readers may not be allowed to see what this process can. */
    for (uint32_t i = 0; details && level->ledger->is_multi_user && i < details->neighbour_count; i++)
        memset(details->neighbours[i].command, 0, sizeof details->neighbours[i].command);
    bool has_details = details && (details->growth_bytes || details->idle_gpus || details->neighbour_count);
    level->last_failure = ledger_record_failure(level->ledger, &facts, has_details ? details : NULL);
    has_failed_since_launch = true;
    memory_awaits_launch = true;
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
    struct failure_details *details = calloc(1, sizeof *details);
    if (details && !only_warns)
        survey_quota(details, allocation->account, full, facts.is_total);
    facts.card_free = NO_LIMIT;
    runtime_lock();
    FOR_EACH_LEVEL (level, allocation->account) {
        facts.cause = level < full ? CAUSE_OUTER_QUOTA_FULL : only_warns ? CAUSE_OVERRUN : CAUSE_QUOTA_FULL;
        if (level == full || (level < full && !only_warns))
            record(allocation, level, facts, details);
        else if (!only_warns)
            ledger_slot_add_flags(level->ledger, level->slot, SLOT_REFUSED_INSIDE);
    }
    int64_t now = clock_ns(CLOCK_MONOTONIC);
    bool is_due = now >= quiet_until;
    quiet_until = is_due ? now + 60 * SECOND : quiet_until;
    runtime_unlock();
    free(details);
    return is_due;
}

/* A percentage of a closed GPU is 0 too, so the level that refused may lie inside the one that forbids it. */
static const struct ledger *forbidding_quota(struct account *account, struct allowed_gpus *allowed)
{
    FOR_EACH_LEVEL (level, account) {
        struct limits limits;
        ledger_read_limits(level->ledger, &limits);
        *allowed = limits.allowed;
        if (!gpu_is_allowed(allowed, &account->gpu->id))
            return level->ledger;
    }
    return NULL;
}

void oom_total_full(const struct allocation *allocation, const struct level *full, bool only_warns,
                    uint64_t requested, uint64_t total, uint64_t used)
{
    struct failure_facts facts = {.requested = requested, .limit = total, .used = used, .is_total = 1};
    if (record_refusal(allocation, full, only_warns, facts))
        log_msg("%s on %s (quota %s): the limit is %s on all GPUs together, %s is in use or reserved, and %s "
                "more was requested",
                only_warns ? "warning: over the limit" : "out of memory",
                gpu_label(&allocation->account->gpu->id).text, quota_label(full->ledger->path).text,
                size_text(total).text, size_text(used).text, size_text(requested).text);
}

void oom_quota_full(const struct allocation *allocation, const struct level *full, bool only_warns,
                    uint64_t requested, uint64_t limit, uint64_t used)
{
    const struct gpu_id *gpu = &allocation->account->gpu->id;
    struct allowed_gpus allowed;
    const struct ledger *forbidding = limit ? NULL : forbidding_quota(allocation->account, &allowed);
    struct failure_facts facts = {
        .requested = requested, .limit = limit, .used = used, .is_forbidden = forbidding != NULL};
    if (!record_refusal(allocation, full, only_warns, facts))
        return;
    runtime_lock();
    if (forbidding)
        runtime_log("%s%s is closed to the quota %s: " CONFIG_PATH " has allowed_gpus = %s%s",
                    only_warns ? "warning: " : "", gpu_label(gpu).text, quota_label(forbidding->path).text,
                    allowed_gpus_text(&allowed).text,
                    allowed.count ? ". Choose among those with CUDA_VISIBLE_DEVICES, or leave that unset and "
                                    "use gpuquota run"
                                  : "");
    else if (ledger_gpu_is_closed(full->ledger, gpu))
        runtime_log(
            "%s%s is closed to the quota %s: run --gpus gave it other GPUs. Keep the CUDA_VISIBLE_DEVICES "
            "that the job was started with, or ask for more with --gpus",
            only_warns ? "warning: " : "", gpu_label(gpu).text, quota_label(full->ledger->path).text);
    else
        runtime_log("%s on %s (quota %s): the limit is %s, %s is in use, and %s more was requested%s",
                    only_warns ? "warning: over the limit" : "out of memory",
                    gpu_label(&allocation->account->gpu->id).text, quota_label(full->ledger->path).text,
                    size_text(limit).text, size_text(used).text, size_text(requested).text,
                    advice(allocation, full, requested, limit));
    runtime_unlock();
}

void oom_driver_failed(const struct allocation *allocation, const struct request *request,
                       enum failure_cause cause)
{
    struct account *account = allocation->account;
    uint64_t card_free = gpu_free_bytes(rm_client_of(request), request->object);
    runtime_lock();
    gpu_reap(account->client->hierarchy, account->gpu, request->fd, REAP_NOW);
    runtime_unlock();
    struct failure_details *details = calloc(1, sizeof *details);
    if (details && cause == CAUSE_CARD_FULL)
        survey_card(details, account, request, card_free);
    runtime_lock();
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
                                      .card_free = card_free},
               details);
    }
    runtime_unlock();
    free(details);
}

void oom_after_fork(void)
{
    quiet_until = 0;
    has_failed_since_launch = false;
    growths = NULL;
}
