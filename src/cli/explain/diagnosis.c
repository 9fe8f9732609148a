#include "cli/explain/explain.h"

#include <stdlib.h>
#include <string.h>

#include "ledger/ledger.h"
#include "util/math.h"

/* An error handler may still take a little memory. A program that takes this much has recovered. */
#define RECOVERY_BYTES (64 * MIB)

#define VLLM_FRACTION 0.92 /* the highest default of any release */

struct run_result run_result_of(const struct quota_snapshot *quota)
{
    if (!quota->run_ended_at || (quota->active && quota->wait_status == 0))
        return (struct run_result){RUN_UNKNOWN, 0};
    return (struct run_result){quota->wait_status ? RUN_FAILED : RUN_SUCCEEDED, 0};
}

uint32_t process_flags(const struct quota_snapshot *quota, const struct process_id *process)
{
    uint32_t flags = 0;
    for (const struct gpu_snapshot *gpu = quota->gpus; gpu < quota->gpus + quota->gpu_count; gpu++)
        for (size_t i = 0; i < gpu->process_count; i++)
            flags |= same_process(&gpu->processes[i].id, process) ? gpu->processes[i].flags : 0;
    return flags;
}

static bool is_alive(const struct quota_snapshot *quota, const struct process_id *process)
{
    for (const struct gpu_snapshot *gpu = quota->gpus; gpu < quota->gpus + quota->gpu_count; gpu++)
        for (size_t i = 0; i < gpu->process_count; i++)
            if (same_process(&gpu->processes[i].id, process) && gpu->processes[i].alive)
                return true;
    return false;
}

/* The process whose request failed must itself have gone on to work. An exit code of 0 is not enough: a
 * program may catch the error, print it and end. Nor is a launch, which its error handler may make. */
static bool has_recovered(const struct quota_snapshot *quota, const struct ledger_failure *failure)
{
    const struct process_id *process = &failure->holders[0].process;
    uint64_t granted = failure->granted_after;
    uint32_t flags = process_flags(quota, process);
    return (granted && granted >= min_u64(failure->facts.requested, RECOVERY_BYTES)) ||
           (flags & SLOT_WORKED_ON && (flags & SLOT_EXITED_CLEANLY || is_alive(quota, process)));
}

/* Later grants are recorded only in a process's newest failure. */
static bool is_superseded(const struct quota_snapshot *quota, const struct ledger_failure *failure)
{
    for (const struct ledger_failure *newer = quota->failures; newer < failure; newer++)
        if (same_process(&newer->holders[0].process, &failure->holders[0].process))
            return true;
    return false;
}

/* Takes the newest of the failures with the most serious outcome. */
static void choose_failure(struct diagnosis *diagnosis)
{
    const struct quota_snapshot *quota = diagnosis->quota;
    for (size_t i = 0; i < quota->failure_count; i++) {
        const struct ledger_failure *failure = &quota->failures[i];
        enum outcome outcome = OUTCOME_OUT_OF_MEMORY;
        if (failure->facts.cause == CAUSE_OVERRUN)
            outcome = OUTCOME_OVER_LIMIT;
        else if (is_superseded(quota, failure) || has_recovered(quota, failure))
            outcome = OUTCOME_RECOVERED;
        if (failure->facts.at >= diagnosis->result.since && outcome > diagnosis->outcome) {
            diagnosis->outcome = outcome;
            diagnosis->failure = failure;
        }
    }
}

static bool has_record(const struct quota_snapshot *quota, const struct process_snapshot *process)
{
    for (size_t i = 0; i < quota->failure_count; i++)
        if (same_process(&quota->failures[i].holders[0].process, &process->id))
            return true;
    return false;
}

/* A ledger keeps few records, so those of processes that recovered can push out that of one that died. Such a
 * failure has no time, so it is looked for only when all of the quota's history is asked about. */
static void check_lost_records(struct diagnosis *diagnosis)
{
    const struct quota_snapshot *quota = diagnosis->quota;
    for (const struct gpu_snapshot *gpu = quota->gpus; gpu < quota->gpus + quota->gpu_count; gpu++) {
        for (const struct process_snapshot *process = gpu->processes;
             process < gpu->processes + gpu->process_count; process++)
            if (process->flags & SLOT_HAS_FAILED && !(process->flags & SLOT_EXITED_CLEANLY) &&
                !process->alive && !has_record(quota, process))
                diagnosis->process = process;
        if (diagnosis->process || (quota->failure_count == 0 && (gpu->refusals || gpu->driver_failures)))
            diagnosis->reason = REASON_RECORD_LOST;
    }
}

/* Failures that have no record outrank a recovery, but not a later failure that has one. */
static void check_unrecorded(struct diagnosis *diagnosis)
{
    const struct uncounted *uncounted = &diagnosis->quota->uncounted;
    bool has_failed = diagnosis->outcome == OUTCOME_OUT_OF_MEMORY;
    if (uncounted->was_refused &&
        uncounted->at >= (has_failed ? diagnosis->failure->facts.at : diagnosis->result.since))
        diagnosis->reason = REASON_CANNOT_COUNT;
    else if (!has_failed && !diagnosis->result.since)
        check_lost_records(diagnosis);
    if (diagnosis->reason) {
        diagnosis->outcome = OUTCOME_OUT_OF_MEMORY;
        diagnosis->failure = NULL;
    }
}

const struct process_snapshot *refused_inside(const struct quota_snapshot *quota)
{
    for (const struct gpu_snapshot *gpu = quota->gpus; gpu < quota->gpus + quota->gpu_count; gpu++)
        for (size_t i = 0; i < gpu->process_count; i++)
            if ((gpu->processes[i].flags & (SLOT_REFUSED_INSIDE | SLOT_EXITED_CLEANLY)) ==
                SLOT_REFUSED_INSIDE)
                return &gpu->processes[i];
    return NULL;
}

/* The enclosing quota that was full has its own record of the failure, which lists all of its holders. */
static void find_refusing_quota(struct diagnosis *diagnosis)
{
    const struct ledger_failure *inner = diagnosis->failure;
    for (size_t level = 1; level < diagnosis->ancestors->count; level++) {
        const struct quota_snapshot *outer = &diagnosis->ancestors->items[level];
        for (size_t i = 0; i < outer->failure_count; i++) {
            const struct ledger_failure *failure = &outer->failures[i];
            if (failure->facts.cause == CAUSE_QUOTA_FULL && failure->facts.at <= inner->facts.at &&
                failure->facts.requested == inner->facts.requested &&
                failure->facts.used == inner->facts.used &&
                same_process(&failure->holders[0].process, &inner->holders[0].process)) {
                diagnosis->refusing_quota = outer;
                diagnosis->failure = failure;
                return;
            }
        }
    }
}

static double wanted_fraction(const char *command)
{
    static const char *const flags[] = {"--gpu-memory-utilization", "--gpu_memory_utilization"};
    for (size_t i = 0; i < COUNT_OF(flags); i++) {
        const char *flag = strstr(command, flags[i]);
        if (flag && flag[strlen(flags[i])])
            return strtod(flag + strlen(flags[i]) + 1, NULL);
    }
    return VLLM_FRACTION;
}

/* vLLM checks what is free once its context exists, and stops before it loads anything. The peak is then
 * what it saw in use. */
static void check_fraction(struct diagnosis *diagnosis)
{
    const struct quota_snapshot *quota = diagnosis->quota;
    bool is_vllm = strcasestr(quota->command, "vllm") != NULL, has_ended = true;
    for (const struct gpu_snapshot *gpu = quota->gpus; gpu < quota->gpus + quota->gpu_count; gpu++) {
        uint64_t total = ancestors_limit(diagnosis->ancestors, 0, &gpu->id);
        bool only_started = gpu->peak > 0;
        for (const struct process_snapshot *process = gpu->processes;
             process < gpu->processes + gpu->process_count; process++) {
            bool is_one = process->flags & FRAMEWORK_VLLM || strcasestr(process->command, "vllm");
            is_vllm |= is_one;
            has_ended &= !(is_one && process->alive);
            only_started &= !(process->flags & SLOT_HELD_BULK) || (process->alive && !is_one);
        }
        if (!only_started || total == NO_LIMIT || total == 0)
            continue;
        int hundredths = (int)(saturating_sub(total, gpu->peak) * 100 / total);
        if (diagnosis->free_hundredths < 0 || hundredths < diagnosis->free_hundredths) {
            diagnosis->free_hundredths = hundredths;
            diagnosis->gpu = gpu;
        }
    }
    bool has_failed =
        diagnosis->result.how == RUN_FAILED || (!quota->run_started_at && !quota->active && has_ended);
    if (is_vllm && has_failed && diagnosis->free_hundredths >= 0 &&
        diagnosis->free_hundredths + 0.5 < wanted_fraction(quota->command) * 100) {
        diagnosis->outcome = OUTCOME_OUT_OF_MEMORY;
        diagnosis->reason = REASON_FREE_FRACTION;
    }
}

/* The neighbours are those of the innermost quota of the process that failed, which may lie inside this one.
 */
static void take_details(struct diagnosis *diagnosis)
{
    const struct failure_details *details = diagnosis->details = failure_details(diagnosis->failure);
    for (size_t i = 0; i < details->neighbour_count; i++)
        if (!details->neighbours[i].process.pid ||
            !failure_lists_process(diagnosis->failure, &details->neighbours[i].process))
            diagnosis->neighbours[diagnosis->neighbour_count++] = details->neighbours[i];
}

bool diagnose(struct diagnosis *diagnosis, const struct quota_list *ancestors, struct run_result result)
{
    static const struct failure_details no_details;
    *diagnosis = (struct diagnosis){.ancestors = ancestors,
                                    .quota = ancestors->items,
                                    .refusing_quota = ancestors->items,
                                    .result = result,
                                    .details = &no_details,
                                    .free_hundredths = -1};
    choose_failure(diagnosis);
    check_unrecorded(diagnosis);
    if (!diagnosis->failure) {
        if (!diagnosis->reason && !diagnosis->quota->has_uncounted)
            check_fraction(diagnosis);
        return holders_now(&diagnosis->holders, diagnosis->quota);
    }
    const struct ledger_failure *own = diagnosis->failure;
    take_details(diagnosis);
    if (own->facts.cause == CAUSE_OUTER_QUOTA_FULL)
        find_refusing_quota(diagnosis);
    diagnosis->gpu = snapshot_gpu_numbered(diagnosis->refusing_quota, diagnosis->failure->facts.gpu);
    if (!holders_at_failure(&diagnosis->holders, diagnosis->refusing_quota, diagnosis->failure))
        return false;
    for (struct holder *holder = diagnosis->holders.items;
         holder < diagnosis->holders.items + diagnosis->holders.count; holder++)
        holder->is_outside = own != diagnosis->failure && !failure_lists_process(own, &holder->process.id);
    diagnosis->totals = holders_sum(&diagnosis->holders, diagnosis->gpu);
    if (diagnosis->outcome != OUTCOME_RECOVERED)
        diagnosis->reason = find_reason(diagnosis);
    return true;
}

void diagnosis_free(struct diagnosis *diagnosis)
{
    free(diagnosis->holders.items);
    diagnosis->holders = (struct holders){0};
}

uint64_t excess_on(const struct quota_snapshot *quota, const struct gpu_snapshot *gpu)
{
    uint64_t excess = gpu->overruns ? saturating_sub(gpu->peak, gpu->limit) : 0;
    /* The peak may have been reset since, or the limit raised. */
    for (size_t i = 0; !excess && i < quota->failure_count; i++) {
        const struct failure_facts *facts = &quota->failures[i].facts;
        if (facts->cause == CAUSE_OVERRUN && facts->gpu == (uint32_t)gpu->number)
            excess = saturating_sub(facts->used + facts->requested, facts->limit);
    }
    return excess;
}
