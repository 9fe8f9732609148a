/* The thread that moves the process towards the desired states of its quotas. No process directs the others,
 * so any of them, and the command, can be killed at any point. */
#include <dlfcn.h>
#include <stdlib.h>
#include <unistd.h>

#include "lib/suspend/private.h"
#include "util/futex.h"

#define CHECK_PERIOD                                                                        \
    (250 * MILLISECOND)   /* of the quotas around the innermost, which signal no futex here \
                           */
#define TELL_AFTER SECOND /* of waiting for room */
#define EXIT_WAIT_MAX (60 * SECOND)

static atomic_bool is_exiting;
static int (*_Atomic python_is_finalizing)(void);
static struct member *_Atomic process_member;
static bool is_forked_from_member;

static const struct ledger_slot *own_slots(const struct member *member)
{
    runtime_lock();
    const struct ledger_slot *slots = process_slots(member->hierarchy);
    runtime_unlock();
    return slots;
}

void member_signal(void)
{
    struct member *member = process_member;
    runtime_lock(); /* for its check for truncation */
    if (member && member == process_member)
        ledger_signal(member->hierarchy->levels);
    runtime_unlock();
}

bool member_is_ending(void)
{
    int (*is_finalizing)(void) = python_is_finalizing;
    return is_exiting || (is_finalizing && is_finalizing());
}

void member_note_work(struct member *member)
{
    member->active_at = clock_ns(CLOCK_MONOTONIC);
    runtime_note_activity();
}

bool member_note_activity(struct member *member)
{
    struct gate_calls calls = gate_calls();
    bool is_active = calls.has_work || calls.work_count != member->work_count;
    member->work_count = calls.work_count;
    if (is_active)
        member_note_work(member);
    return is_active;
}

uint64_t member_room_on(struct member *member, const struct gpu_id *gpu, int level)
{
    struct error ignored;
    const struct reservation *reservation = reserve_join_level(member->hierarchy, 0, gpu, &ignored);
    uint64_t room = reservation ? reservation_card_free(reservation) : 0;
    for (; level < member->hierarchy->depth; level++) {
        int entry = ledger_find_gpu(&member->hierarchy->levels[level], gpu);
        room += entry < 0 ? 0 : ledger_held(&member->hierarchy->levels[level], entry);
    }
    return room;
}

/* ---- The desired states */

static struct suspend_cause find_cause(struct hierarchy *hierarchy, bool is_idle_alone)
{
    struct suspend_cause cause = {.state = is_idle_alone ? DESIRED_IDLE : DESIRED_RUNNING};
    for (struct ledger *ledger = hierarchy->levels; ledger < hierarchy->levels + hierarchy->depth; ledger++) {
        uint32_t desired = ledger_desired(ledger);
        if (desired_state(desired) >= DESIRED_IDLE && desired_state(desired) >= cause.state)
            cause = (struct suspend_cause){desired_state(desired), ledger, desired};
    }
    return cause;
}

bool cause_still_holds(const struct member *member, const struct suspend_cause *cause)
{
    return cause->ledger ? ledger_desired(cause->ledger) == cause->desired : member->is_idle_alone;
}

static void end_idleness(struct member *member)
{
    member->is_idle_alone = false;
    for (int level = 0; level < member->hierarchy->depth; level++) {
        uint32_t desired = ledger_desired(&member->hierarchy->levels[level]);
        if (desired_state(desired) == DESIRED_IDLE)
            ledger_change_desired(&member->hierarchy->levels[level], desired, DESIRED_RUNNING);
    }
}

static void begin_idleness(struct member *member)
{
    uint32_t desired = ledger_desired(member->hierarchy->levels);
    member->is_idle_alone = member->is_alone;
    if (!member->is_alone && desired_state(desired) < DESIRED_IDLE)
        ledger_change_desired(member->hierarchy->levels, desired, DESIRED_IDLE);
}

/* Whether `resume` has been given since the last call. */
static bool was_resumed(struct member *member)
{
    bool is_new = false;
    for (int level = 0; level < member->hierarchy->depth; level++) {
        uint32_t desired = ledger_desired(&member->hierarchy->levels[level]);
        is_new |= desired != member->seen[level] && desired_state(desired) == DESIRED_RESUMED;
        member->seen[level] = desired;
    }
    return is_new;
}

static bool some_level_gave_up(const struct hierarchy *hierarchy)
{
    bool gave_up = false;
    for (int level = 0; level < hierarchy->depth; level++)
        gave_up |= ledger_has_suspension_flag(&hierarchy->levels[level], SUSPENSION_GAVE_UP);
    return gave_up;
}

/* ---- While it runs */

/* libcuda must not shut down in the middle of a swap. */
static void note_exit(void)
{
    is_exiting = true;
    gate_notice_fork();
    for (int64_t end = clock_ns(CLOCK_MONOTONIC) + EXIT_WAIT_MAX;
         gate_state == GATE_CLOSED && clock_ns(CLOCK_MONOTONIC) < end;)
        futex_wait(&gate_state, GATE_CLOSED, SECOND);
}

/* Python frees its tensors before it calls exit. */
static void watch_for_exit(void)
{
    atexit(note_exit); /* anew each time, so that it runs before the handlers that call CUDA */
    if (!python_is_finalizing)
        python_is_finalizing = cuda_dlsym(RTLD_DEFAULT, "Py_IsFinalizing");
    if (!python_is_finalizing) /* before 3.13 */
        python_is_finalizing = cuda_dlsym(RTLD_DEFAULT, "_Py_IsFinalizing");
}

static void refuse(struct member *member, const struct suspend_cause *cause, const struct error *reason)
{
    member->refused_at = clock_ns(CLOCK_MONOTONIC);
    if (!cause_still_holds(member, cause))
        return;
    ledger_note_suspend_refusal(cause->ledger ? cause->ledger : member->hierarchy->levels, cause->desired,
                                reason->text);
    if (cause->state == DESIRED_IDLE)
        WARN_ONCE("this idle job cannot be suspended: %s", reason->text);
    if (cause->ledger)
        ledger_change_desired(cause->ledger, cause->desired, DESIRED_RUNNING);
}

static void suspend(struct member *member, const struct suspend_cause *cause)
{
    struct error reason;
    int64_t idle_time = clock_ns(CLOCK_MONOTONIC) - member->active_at;
    /* Another member has asked, and this one's last call was not in the ledger yet. */
    if (cause->state == DESIRED_IDLE && idle_time < IDLE_NOW &&
        idle_time < hierarchy_idle_suspend(member->hierarchy)) {
        end_idleness(member);
        return;
    }
    watch_for_exit();
    enum swap_result result = swap_out(member, cause, &reason);
    if (result == SWAP_REFUSED)
        refuse(member, cause, &reason);
    if (result != SWAP_DONE && cause->state == DESIRED_IDLE)
        end_idleness(member);
    member->must_settle = result == SWAP_DONE;
    if (member->must_settle)
        swap_room_settle(&member->room); /* before the offer goes, or another job would be suspended too */
    idle_withdraw_offer(member);
}

static void step_running(struct member *member)
{
    member_note_activity(member);
    struct suspend_cause cause = find_cause(member->hierarchy, member->is_idle_alone);
    if (cause.state == DESIRED_RUNNING && some_level_gave_up(member->hierarchy)) {
        gate_set_state(GATE_SUSPENDED); /* it has started just as the others were suspended */
    } else if (cause.state == DESIRED_RUNNING) {
        if (!idle_is_due(member))
            return;
        begin_idleness(member);
        cause = find_cause(member->hierarchy, member->is_idle_alone);
    }
    if (cause.state != DESIRED_RUNNING)
        suspend(member, &cause);
}

/* ---- While it is suspended */

static void tell_once(bool *has_told, const char *what, const char *detail)
{
    if (!*has_told)
        log_msg("%s %s", what, detail);
    *has_told = true;
}

/* Returns whether it has already paused. */
static bool step_suspended(struct member *member, bool is_resumed)
{
    struct suspend_cause cause = find_cause(member->hierarchy, member->is_idle_alone);
    const struct ledger_slot *slots = own_slots(member);
    /* A process without GPU memory has no reason to wake before it is needed. */
    member->is_needed =
        cause.state != DESIRED_SUSPENDED && (member->is_needed || waiting_calls || is_resumed);
    if (member->is_needed) {
        end_idleness(member);
    } else if (cause.state != DESIRED_RUNNING || !slots) {
        member->tell_at = clock_ns(CLOCK_MONOTONIC) + TELL_AFTER;
        if (waiting_calls)
            tell_once(&member->has_told_of_resume, "this job is suspended, and its CUDA calls wait for",
                      "gpuquota resume");
        member->must_settle |= *member->room.waits_for.text;
        swap_room_leave(&member->room);
        runtime_set_member_state(MEMBER_SUSPENDED);
        return false;
    }
    member->room.own_slot = slots;
    member->room.may_overtake = hierarchy_idle_suspend(member->hierarchy);
    bool is_admitted =
        slots && ledger_member_state(member->hierarchy->levels, slots->slot_index) == MEMBER_RESTORING &&
        !some_level_gave_up(member->hierarchy);
    if (!is_admitted)
        runtime_set_member_state(MEMBER_WAITING);
    if (!is_admitted && !swap_room_take(&member->room)) {
        if (*member->room.waits_for.text && clock_ns(CLOCK_MONOTONIC) > member->tell_at)
            tell_once(&member->has_told_of_room, "to wake, this job waits for", member->room.waits_for.text);
        return true;
    }
    swap_room_leave(&member->room);
    swap_in(member);
    member->is_needed = member->has_told_of_room = member->has_told_of_resume = false;
    return true;
}

/* ---- The thread */

static struct reservation *join_level(void *member, int level, const struct gpu_id *gpu, struct error *error)
{
    return reserve_join_level(((struct member *)member)->hierarchy, level, gpu, error);
}

/* A user's quota and the machine's hold processes that have nothing to do with each other. */
static void use_hierarchy(struct member *member, struct hierarchy *hierarchy)
{
    member->hierarchy = hierarchy;
    member->is_alone = !hierarchy->own_depth && hierarchy->hami != hierarchy->levels;
    member->room = (struct swap_room){.hierarchy = hierarchy,
                                      .depth = hierarchy->depth,
                                      .node_dir = runtime_node_dir(),
                                      .is_alone = member->is_alone,
                                      .join = join_level,
                                      .context = member};
    was_resumed(member);
}

static void settle(struct member *member)
{
    bool is_due = gate_state == GATE_SUSPENDED && !some_level_gave_up(member->hierarchy) && !member->is_alone;
    for (int level = 0; level < member->hierarchy->depth; level++)
        is_due |= swap_room_is_unsettled(&member->hierarchy->levels[level]);
    if (is_due || member->must_settle)
        swap_room_settle(&member->room);
    member->must_settle = false;
}

static void *run(void *argument)
{
    struct member *member = argument;
    pthread_setname_np(pthread_self(), "gpuquota-swap");
    gate_exempt_thread();
    for (;;) {
        check_for_truncation();
        struct hierarchy *hierarchy = runtime_hierarchy();
        if (hierarchy && hierarchy != member->hierarchy && gate_state == GATE_OPEN)
            use_hierarchy(member, hierarchy);
        uint32_t signals = ledger_signal_count(member->hierarchy->levels);
        bool is_resumed = was_resumed(member), was_suspended = gate_state == GATE_SUSPENDED;
        if (was_suspended && step_suspended(member, is_resumed))
            continue;
        if (!was_suspended && !member_is_ending())
            step_running(member);
        if (was_suspended != (gate_state == GATE_SUSPENDED))
            continue;
        settle(member);
        bool is_timing = !was_suspended && hierarchy_idle_suspend(member->hierarchy);
        ledger_await_signal(member->hierarchy->levels, signals, is_timing ? IDLE_NOW / 2 : CHECK_PERIOD);
    }
    return NULL;
}

static void start(struct hierarchy *hierarchy)
{
    bool is_suspended =
        find_cause(hierarchy, false).state != DESIRED_RUNNING || some_level_gave_up(hierarchy);
    struct member *member = calloc(1, sizeof *member);
    if (!member || !atomic_compare_exchange_strong(&gate_state, &(uint32_t){GATE_UNATTENDED},
                                                   is_suspended ? GATE_SUSPENDED : GATE_OPEN)) {
        free(member);
        return;
    }
    use_hierarchy(member, hierarchy);
    member->active_at = member->awake_since = clock_ns(CLOCK_MONOTONIC);
    process_member = member;
    runtime_set_member_state(MEMBER_RUNNING);
    atexit(note_exit);
    pthread_t thread;
    int failure = runtime_create_thread(&thread, run, member);
    if (!failure) {
        pthread_detach(thread);
        return;
    }
    runtime_set_member_state(MEMBER_NONE);
    gate_set_state(GATE_OPEN);
    log_msg("warning: cannot start a thread (%s), so this job cannot be suspended", errno_text(failure));
}

void member_start(void)
{
    struct hierarchy *hierarchy = runtime_hierarchy();
    if (!hierarchy || is_exiting || is_forked_from_member)
        return;
    struct caller_state caller = runtime_enter();
    start(hierarchy);
    runtime_leave(caller);
}

/* CUDA does not survive a fork. The files that the child inherits lapse without the parent's heartbeat. */
static void after_fork(void)
{
    struct member *member = process_member;
    if (member) {
        is_forked_from_member = true;
    }
    process_member = NULL;
    waiting_calls = 0;
    memory_swap_phase = SWAP_NONE;
    gate_after_fork();
}

const struct module suspend_module = {.after_fork = after_fork};
