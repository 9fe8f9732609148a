#include "cli/suspend/target.h"

#include <stdlib.h>
#include <unistd.h>

#include "cli/cli.h"
#include "hami/read.h"
#include "node/proc.h"
#include "util/file.h"

#define LOOK_INTERVAL (50 * MILLISECOND)

/* A quota is newer than those around it, except for the user's own, whose ledger may have been replaced. */
static int compare_inner_first(const void *left, const void *right)
{
    const struct quota_snapshot *one = left, *other = right;
    if (is_users_quota(one) != is_users_quota(other))
        return is_users_quota(one) - is_users_quota(other);
    return quota_sorts_before(other, one) - quota_sorts_before(one, other);
}

static bool find_users_targets(struct quota_list *list, struct error *error)
{
    struct short_text user = user_text(ctx->lookup.user);
    if (geteuid() != 0 && geteuid() != ctx->lookup.user)
        return fail(error, "only %s and root can suspend or resume %s's jobs", user.text, user.text);
    quotas_add_all(list, SNAPSHOT_NO_PIDS);
    for (size_t i = list->count; i-- > 0;) {
        struct quota_snapshot *quota = &list->items[i];
        if (quota->active && !quota->is_waiting && !is_machine_quota(quota))
            continue;
        snapshot_free(quota);
        memmove(quota, &list->items[--list->count], sizeof *quota);
    }
    if (!list->count)
        return fail(error, "%s has no quota that has started and not ended", user.text);
    qsort(list->items, list->count, sizeof *list->items, compare_inner_first);
    return true;
}

bool find_targets(const char *name, struct quota_list *list, struct error *error)
{
    char path[LEDGER_PATH];
    if (!name)
        return find_users_targets(list, error);
    if (!find_quota(name, path, error) || !quotas_add(list, path, SNAPSHOT_NO_PIDS, error))
        return false;
    return geteuid() == 0 || !is_machine_quota(list->items) || str_ends_with(path, "/" CDI_LEDGER) ||
           fail(error, "the quota %s has every user's jobs in it; only root may suspend or resume it",
                quota_label(path).text);
}

bool target_open(struct target *target, const struct quota_snapshot *quota, struct error *error)
{
    memset(target, 0, sizeof *target);
    label_of_quota(quota->path, target->label);
    if (quota->is_waiting)
        return fail(error, "the quota %s has not started; it is still waiting in the queue", target->label);
    if (quota->active && (!ledger_open(&target->ledger, locate_ledger(quota->path), NULL, error) ||
                          !ledger_drop_presence(&target->ledger, error)))
        return false;
    target->changed_at = clock_ns(CLOCK_MONOTONIC);
    return (quota->active && target_look(target)) ||
           fail(error, "the quota %s has ended%s", target->label, other_users_hint());
}

bool target_open_room(struct target *target, struct error *error)
{
    struct reservation_set *set = &target->reservations;
    if (target->room.hierarchy)
        return true;
    set->path = target->ledger.path;
    if (!reservation_set_open(set, error) || !ledger_drop_presence(set->hierarchy.levels, error))
        return false;
    target->room = reservation_set_swap_room(set);
    return true;
}

void target_close(struct target *target)
{
    swap_room_leave(&target->room);
    reservation_set_close(&target->reservations);
    ledger_close(&target->ledger);
}

bool target_look(struct target *target)
{
    const struct ledger *ledger = &target->ledger;
    uint32_t signals = ledger_signal_count(ledger);
    if (signals != target->signals)
        target->changed_at = clock_ns(CLOCK_MONOTONIC);
    target->signals = signals;
    /* The members come first, so that a state which a change has led to is never seen without that change. */
    ledger_members(ledger, &target->members);
    target->desired = ledger_desired(ledger);
    return path_identity(ledger->path) == ledger->identity && ledger_is_in_use(ledger->path);
}

void target_wait(const struct target *target)
{
    ledger_await_signal(&target->ledger, target->signals, LOOK_INTERVAL);
}

uint32_t change_desired(struct ledger *ledger, enum desired_state state)
{
    for (;;) {
        uint32_t seen = ledger_desired(ledger);
        if (state == DESIRED_SUSPENDED && desired_state(seen) == state)
            return seen;
        if (ledger_change_desired(ledger, seen, state))
            return desired_after(seen, state);
    }
}

bool find_stopped_member(const struct ledger *ledger, enum member_state first, enum member_state last,
                         struct error *reason)
{
    for (uint32_t index = 0; index < ledger_slot_count(ledger); index++) {
        enum member_state state = ledger_member_state(ledger, index);
        if (state < first || state > last)
            continue;
        struct slot_info slot;
        struct task_state task;
        int32_t pid;
        ledger_slot_info(ledger, index, &slot);
        process_translate(&(const struct process_id *){&slot.process}, &pid, 1);
        if (!pid || !read_task(pid, &task) || (task.state != 'T' && task.state != 't'))
            continue;
        str_sanitize(slot.command);
        fail(reason, "process %d (%.60s) is stopped%s", pid, slot.command,
             task.state == 't' ? " by a debugger" : "");
        return true;
    }
    return false;
}

uint64_t bytes_on_host(const struct members *members)
{
    uint64_t bytes = 0;
    for (int gpu = 0; gpu < LEDGER_GPUS; gpu++)
        bytes += members->suspended[gpu] + members->restoring[gpu];
    return bytes;
}

unsigned count_members(const struct members *members, enum member_state first, enum member_state last)
{
    unsigned count = 0;
    for (unsigned state = first; state <= last; state++)
        count += members->in_state[state];
    return count;
}
