/* gpuquota resume: lets a suspended quota wake, and waits until it has. */
#include <signal.h>
#include <stdio.h>

#include "cli/cli.h"
#include "cli/run/waiting.h"
#include "cli/suspend/target.h"
#include "hami/read.h"
#include "util/math.h"

/* Members see a change in an enclosing quota within 0.3 s. */
#define REACTION_TIME SECOND
#define ANSWER_TIME_MAX (30 * SECOND)
#define SETTLE_TIME_MAX (5 * SECOND)

static volatile sig_atomic_t interruption;

static void note_interruption(int number)
{
    interruption = number;
}

/* So that the command leaves the queue and clears its line. */
static void catch_interruptions(void)
{
    static const int signals[] = {SIGINT, SIGTERM, SIGHUP};
    for (size_t i = 0; i < COUNT_OF(signals); i++) {
        struct sigaction inherited;
        if (sigaction(signals[i], NULL, &inherited) == 0 && inherited.sa_handler != SIG_IGN)
            sigaction(signals[i], &(struct sigaction){.sa_handler = note_interruption}, NULL);
    }
}

static bool check_enclosing_quotas(const struct target *target, struct error *error)
{
    char outer[QUOTA_LABEL_MAX];
    return !find_suspended_ancestor(target->ledger.path, outer) ||
           fail(error, "%s stays suspended with the quota %s around it; resume that one", target->label,
                outer);
}

/* Returns whether there are any. */
static bool note_suspended_inner_quotas(const struct target *target)
{
    struct scan scan;
    bool is_found = false;
    scan_quotas(&scan, &ctx->lookup.dirs);
    for (size_t i = 0; i < scan.count; i++) {
        const struct found_quota *quota = scan.quotas[i];
        if (!quota->snapshot.awaits_resume || !quota_is_inside(quota, target->ledger.identity))
            continue;
        log_msg("note: the quota %s inside %s was suspended by itself, and stays so until it is resumed",
                quota->label, target->label);
        is_found = true;
    }
    scan_free(&scan);
    return is_found;
}

enum progress {
    IS_WAKING,
    HAS_WOKEN,
    CANNOT_WAKE
};

struct wake {
    struct target *target;
    struct waiting_line line;
    int64_t started_at, checked_at; /* CLOCK_MONOTONIC */
    uint64_t earlier_wakes, bytes;
};

/* The keeper holds the reservation from here on. */
static enum progress take_reservations_back(struct wake *wake, struct error *error)
{
    struct target *target = wake->target;
    if (!target_open_room(target, error))
        return CANNOT_WAKE;
    if (!swap_room_take(&target->room))
        return IS_WAKING;
    waiting_line_end(&wake->line);
    return reservation_set_pass_to_keeper(&target->reservations, error) ? HAS_WOKEN : CANNOT_WAKE;
}

/* Looks for a reason why nothing has changed for a while. */
static enum progress check_members(struct wake *wake, struct error *error)
{
    const struct target *target = wake->target;
    const struct members *members = &target->members;
    int64_t now = clock_ns(CLOCK_MONOTONIC);
    if (now - max_i64(target->changed_at, wake->checked_at) < REACTION_TIME)
        return IS_WAKING;
    wake->checked_at = now;
    bool is_moving =
        count_members(members, MEMBER_LOCKED, MEMBER_RESTORING) > members->in_state[MEMBER_SUSPENDED];
    if (find_stopped_member(&target->ledger, MEMBER_LOCKED, MEMBER_RESTORING, error)) {
        fail(error, "%s cannot wake yet: %s; it wakes when that is continued", target->label, error->text);
        return CANNOT_WAKE;
    }
    if (is_moving)
        return IS_WAKING;
    waiting_line_end(&wake->line);
    if (!check_enclosing_quotas(target, error))
        return CANNOT_WAKE;
    /* With a short --idle-suspend, a process may be asleep again before the last has woken. */
    if (note_suspended_inner_quotas(target) || desired_state(target->desired) == DESIRED_IDLE ||
        ledger_swaps(&target->ledger, true).count > wake->earlier_wakes) {
        wake->bytes = saturating_sub(wake->bytes, bytes_on_host(members));
        return HAS_WOKEN;
    }
    if (now - target->changed_at < ANSWER_TIME_MAX)
        return IS_WAKING;
    fail(error, "%s cannot wake yet: process %d does not answer, as if it were frozen", target->label,
         members->first[MEMBER_SUSPENDED].pid);
    return CANNOT_WAKE;
}

static enum progress step(struct wake *wake, struct error *error)
{
    struct target *target = wake->target;
    const struct members *members = &target->members;
    if (!target_look(target) || desired_state(target->desired) == DESIRED_SUSPENDED) {
        fail(error, "%s %s before it had woken", target->label,
             desired_state(target->desired) == DESIRED_SUSPENDED ? "was suspended again" : "ended");
        return CANNOT_WAKE;
    }
    wake->bytes = max_u64(wake->bytes, bytes_on_host(members));
    bool is_ours_to_take = !members->count && ledger_has_suspension_flag(&target->ledger, SUSPENSION_GAVE_UP);
    if (is_ours_to_take || members->in_state[MEMBER_WAITING])
        waiting_line_show_wake(&wake->line, target->label, target->ledger.identity,
                               clock_ns(CLOCK_MONOTONIC) - wake->started_at);
    else
        waiting_line_end(&wake->line);
    if (is_ours_to_take)
        return take_reservations_back(wake, error);
    swap_room_leave(&target->room);
    if (!count_members(members, MEMBER_LOCKED, MEMBER_RESTORING))
        return HAS_WOKEN;
    enum progress progress = check_members(wake, error);
    if (progress == IS_WAKING)
        target_wait(target);
    return progress;
}

/* The members give back what they reserved only for the restore. */
static void await_settling(struct target *target)
{
    int64_t deadline = clock_ns(CLOCK_MONOTONIC) + SETTLE_TIME_MAX;
    while (ledger_has_suspension_flag(&target->ledger, SUSPENSION_ENLARGED) && target->members.count &&
           !interruption && clock_ns(CLOCK_MONOTONIC) < deadline && target_look(target))
        sleep_ns(2 * MILLISECOND);
}

static bool resume(struct target *target, struct error *error)
{
    struct wake wake = {.target = target,
                        .started_at = clock_ns(CLOCK_MONOTONIC),
                        .earlier_wakes = ledger_swaps(&target->ledger, true).count,
                        .bytes = bytes_on_host(&target->members)};
    change_desired(&target->ledger, DESIRED_RESUMED);
    enum progress progress = check_enclosing_quotas(target, error) ? IS_WAKING : CANNOT_WAKE;
    while (progress == IS_WAKING && !interruption)
        progress = step(&wake, error);
    waiting_line_end(&wake.line);
    if (progress == IS_WAKING)
        fail(error, "%s %s", target->label,
             target->members.count ? "wakes by itself as soon as there is room"
                                   : "takes its reservation back when it next uses a GPU");
    if (progress != HAS_WOKEN)
        return false;
    double seconds = (double)(clock_ns(CLOCK_MONOTONIC) - wake.started_at) / SECOND;
    await_settling(target);
    if (wake.bytes)
        printf("Resumed %s: %s moved back in %.1f s.\n", target->label, size_text(wake.bytes).text, seconds);
    else
        printf("Resumed %s.\n", target->label);
    fflush(stdout);
    return true;
}

/* One may lie inside another, or have to wait for room, so all are told before any is waited for. */
static void tell_all(const struct quota_list *list)
{
    for (size_t i = list->count; i-- > 0;) {
        struct ledger ledger;
        struct error ignored;
        if (!list->items[i].awaits_resume ||
            !ledger_open(&ledger, locate_ledger(list->items[i].path), NULL, &ignored))
            continue;
        change_desired(&ledger, DESIRED_RESUMED);
        ledger_close(&ledger);
    }
}

static bool resume_if_asleep(struct target *target, const struct quota_snapshot *quota, struct error *error)
{
    if (quota->awaits_resume || quota->is_suspended ||
        has_member_in_state(quota, MEMBER_LOCKED, MEMBER_RESTORING) ||
        desired_state(target->desired) >= DESIRED_IDLE)
        return resume(target, error);
    if (!check_enclosing_quotas(target, error))
        return false;
    log_msg("note: %s is not suspended", target->label);
    return true;
}

static int resume_main(const struct command *command, int argc, char **argv)
{
    static struct target target;
    char **operands = parse_options(command, argc, argv, &target);
    if (!operands || !(operands[0] || ctx->lookup.has_user || usage_error(command, "no name was given")) ||
        !config_is_valid())
        return EXIT_USAGE;
    struct error error;
    struct quota_list list = {0};
    bool is_found = find_targets(operands[0], &list, &error), is_done = is_found;
    if (!is_found)
        log_msg("%s", error.text);
    else if (list.count > 1)
        tell_all(&list);
    catch_interruptions();
    for (size_t i = 0; is_found && i < list.count && !interruption; i++) {
        if (!target_open(&target, &list.items[i], &error) ||
            !resume_if_asleep(&target, &list.items[i], &error)) {
            log_msg("%s", error.text);
            is_done = false;
        }
        target_close(&target);
    }
    quotas_free(&list);
    if (interruption) {
        signal(interruption, SIG_DFL);
        raise(interruption);
    }
    return is_done ? 0 : EXIT_TROUBLE;
}

const struct command resume_command = {
    .name = "resume",
    .summary = "Bring a suspended quota back to its GPUs, as soon as there is room.",
    .operands = OPERANDS_QUOTA,
    .usage = "[NAME]",
    .notes = NAME_NOTE "With --user and no NAME, it resumes all that user's quotas. The command waits until "
                       "the job runs again. If it is interrupted, the job keeps its place in the queue.",
    .groups = {{&lookup_options, 0}},
    .main = resume_main,
};
