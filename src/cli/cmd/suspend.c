/* gpuquota suspend: asks a quota's processes to move to host memory, and waits until they have. */
#include <stdio.h>

#include "cli/cli.h"
#include "cli/suspend/target.h"

/* A process that is starting holds memory before it is a member, and one under strace stops all the time. */
#define OBSTACLE_TIME SECOND

/* Members give up by themselves after a minute, unless they are frozen or stopped where we cannot see it. */
#define ANSWER_TIME_MAX (120 * SECOND)
#define COPY_TIME_MAX (900 * SECOND)
#define GIVE_UP_TIME_MAX (10 * SECOND)

static bool find_obstacle(const struct target *target, struct error *reason)
{
    return find_non_member(&target->ledger, reason) ||
           find_stopped_member(&target->ledger, MEMBER_RUNNING, MEMBER_SUSPENDING, reason) ||
           find_stopped_member(&target->ledger, MEMBER_WAITING, MEMBER_RESTORING, reason);
}

static bool refuse(const struct target *target, const char *reason, struct error *error)
{
    return fail(error, "cannot suspend %s: %s; it runs on", target->label, reason);
}

static bool check_beforehand(const struct target *target, struct error *error)
{
    for (int64_t deadline = clock_ns(CLOCK_MONOTONIC) + OBSTACLE_TIME; find_obstacle(target, error);
         sleep_ns(OBSTACLE_TIME / 20))
        if (clock_ns(CLOCK_MONOTONIC) > deadline)
            return refuse(target, error->text, error);
    return true;
}

static bool has_no_answer(const struct target *target, struct error *reason)
{
    const struct members *members = &target->members;
    bool is_copying = members->in_state[MEMBER_SUSPENDING] || members->in_state[MEMBER_RESTORING];
    if (clock_ns(CLOCK_MONOTONIC) - target->changed_at < (is_copying ? COPY_TIME_MAX : ANSWER_TIME_MAX))
        return false;
    int state = MEMBER_RUNNING;
    while (state < MEMBER_RESTORING && (!members->in_state[state] || state == MEMBER_SUSPENDED))
        state++;
    fail(reason, "process %d does not answer, as if it were frozen", members->first[state].pid);
    return true;
}

/* Whoever gives the reservations up holds the lease until the memory is free. */
static bool has_given_up(struct target *target)
{
    struct ledger *ledger = &target->ledger;
    int64_t lease = 0;
    if (!ledger_has_suspension_flag(ledger, SUSPENSION_GAVE_UP) || !ledger_take_lease(ledger, &lease))
        return false;
    uint64_t reserved = 0;
    for (int gpu = 0; gpu < ledger_gpu_count(ledger); gpu++)
        reserved += ledger_reserved(ledger, gpu);
    ledger_drop_lease(ledger, &lease);
    return !reserved;
}

/* The members do this themselves, but there may be none. */
static bool give_up_reservations(struct target *target)
{
    struct error error = {"it is out of reach from here"};
    if (has_given_up(target))
        return true;
    if (target_open_room(target, &error))
        swap_room_settle(&target->room);
    if (has_given_up(target))
        return true;
    bool is_late = clock_ns(CLOCK_MONOTONIC) - target->changed_at > GIVE_UP_TIME_MAX;
    if (is_late)
        log_msg("warning: %s still has its reservation: %s", target->label, error.text);
    return is_late;
}

static bool explain_change(const struct target *target, uint32_t asked, struct error *error)
{
    struct suspend_refusal refusal;
    ledger_suspend_refusal(&target->ledger, &refusal);
    if (refusal.at && refusal.desired == asked)
        return refuse(target, refusal.reason, error);
    return fail(error, "%s was %s before it had been suspended", target->label,
                desired_state(target->desired) == DESIRED_IDLE ? "told to end" : "resumed");
}

static bool await_suspension(struct target *target, uint32_t asked, struct error *error)
{
    for (int64_t clear_at = clock_ns(CLOCK_MONOTONIC); target_look(target); target_wait(target)) {
        if (desired_state(target->desired) != DESIRED_SUSPENDED)
            return explain_change(target, asked, error);
        asked = target->desired;
        struct error reason;
        int64_t now = clock_ns(CLOCK_MONOTONIC);
        bool has_obstacle = find_obstacle(target, &reason);
        clear_at = has_obstacle ? clear_at : now;
        if (!has_obstacle && target->members.in_state[MEMBER_SUSPENDED] == target->members.count) {
            if (give_up_reservations(target))
                return true;
        } else if (now - clear_at > OBSTACLE_TIME || has_no_answer(target, &reason)) {
            ledger_note_suspend_refusal(&target->ledger, asked, reason.text);
            ledger_change_desired(&target->ledger, asked, DESIRED_RUNNING);
        }
    }
    return fail(error, "%s ended before it had been suspended", target->label);
}

static bool suspend(struct target *target, struct error *error)
{
    int64_t started_at = clock_ns(CLOCK_MONOTONIC);
    const struct members *members = &target->members;
    bool was_asked = desired_state(target->desired) == DESIRED_SUSPENDED;
    bool was_suspended = members->in_state[MEMBER_SUSPENDED] == members->count &&
                         (members->count || ledger_has_suspension_flag(&target->ledger, SUSPENSION_GAVE_UP));
    if ((!was_asked && !check_beforehand(target, error)) ||
        !await_suspension(target, change_desired(&target->ledger, DESIRED_SUSPENDED), error))
        return false;
    struct short_text bytes = size_text(bytes_on_host(members));
    if (was_suspended)
        printf("%s was already suspended, with %s on the host; it stays so until it is resumed.\n",
               target->label, bytes.text);
    else if (!members->count)
        printf("Suspended %s, which had nothing on a GPU to move.\n", target->label);
    else
        printf("Suspended %s: %s moved to the host in %.1f s.\n", target->label, bytes.text,
               (double)(clock_ns(CLOCK_MONOTONIC) - started_at) / SECOND);
    fflush(stdout);
    return true;
}

static int suspend_main(const struct command *command, int argc, char **argv)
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
    for (size_t i = 0; is_found && i < list.count; i++) {
        if (!target_open(&target, &list.items[i], &error) || !suspend(&target, &error)) {
            log_msg("%s", error.text);
            is_done = false;
        }
        target_close(&target);
    }
    quotas_free(&list);
    return is_done ? 0 : EXIT_TROUBLE;
}

const struct command suspend_command = {
    .name = "suspend",
    .summary = "Move a quota's GPU state to host memory, and hold it until resume.",
    .operands = OPERANDS_QUOTA,
    .usage = "[NAME]",
    .notes = NAME_NOTE "With --user and no NAME, it suspends all that user's quotas. The command waits until "
                       "the GPUs are free. If a quota cannot be suspended, it says why and exits with 1, and "
                       "the job runs on.",
    .groups = {{&lookup_options, 0}},
    .main = suspend_main,
};
