/* One suspend, and one wake. All members of a quota finish their GPU work before any is checkpointed, since
 * one's work may depend on another's. */
#include <dlfcn.h>
#include <stdlib.h>
#include <unistd.h>

#include "lib/suspend/private.h"
#include "util/hash.h"
#include "util/math.h"
#include "util/patch.h"

/* The work in progress may wait for a call that the gate holds, here or in another process. So the gate is
 * opened again after this long, and then closed for twice as long. */
#define FIRST_ATTEMPT_TIME SECOND
#define LAST_ATTEMPT_TIME (32 * SECOND)
#define LOCK_TIME_MAX (100 * MILLISECOND) /* of one call */

#define WAKE_MARGIN (32 * MIB)   /* the driver takes about 10 MiB that it counts for no process */
#define SWAP_HEADROOM (64 * MIB) /* over what the quota held, for the driver's own buffers */

enum lock_result {
    LOCK_DONE,
    LOCK_NOT_WANTED,
    LOCK_TIMED_OUT,
    LOCK_FAILED,
};

static void *replacement_for(const struct import *import, void *unused)
{
    (void)unused;
    static const struct {
        const char *name;
        void *function;
    } replacements[] = {{"mmap", host_copy_mmap},
                        {"mmap64", host_copy_mmap},
                        {"memcpy", host_copy_memcpy},
                        {"pthread_mutex_lock", driver_mutex_lock},
                        {"pthread_rwlock_rdlock", driver_rwlock_rdlock},
                        {"pthread_rwlock_wrlock", driver_rwlock_wrlock}};
    for (size_t i = 0; import->can_go_by_name && i < COUNT_OF(replacements); i++)
        if (strcmp(import->name, replacements[i].name) == 0)
            return replacements[i].function;
    return NULL;
}

/* All that enters the dynamic loader is done before the gate closes: a call that waits there may come from a
 * library's constructor, and hold the loader's lock. */
static void prepare(void)
{
    static bool is_prepared;
    struct link_map *map;
    if (!is_prepared && cuda() && dlinfo(cuda_library(), RTLD_DI_LINKMAP, &map) == 0)
        patch_imports(map, replacement_for, NULL);
    is_prepared = true;
}

static bool is_wanted(struct member *member, const struct suspend_cause *cause)
{
    return cause_still_holds(member, cause) && !member_is_ending() &&
           (cause->state != DESIRED_IDLE || (!waiting_calls && !member_note_activity(member)));
}

static enum lock_result lock_process(struct member *member, const struct suspend_cause *cause,
                                     int64_t deadline, struct error *reason)
{
    for (bool has_answers = false; is_wanted(member, cause); sleep_ns(MILLISECOND / 4)) {
        CUresult result = CUDA_ERROR_NOT_READY;
        if (!gate_calls().has_any) {
            if (!has_answers) {
                member->gpu_count = memory_list_use(member->gpus);
                answers_collect(member);
                has_answers = true;
            }
            result = cuda()->cuCheckpointProcessLock(
                getpid(), &(CUcheckpointArgs){.timeout_ms = LOCK_TIME_MAX / MILLISECOND});
            if (result == CUDA_ERROR_NOT_READY && cause->state == DESIRED_IDLE) {
                member_note_work(member);
                break;
            }
        }
        if (result == CUDA_SUCCESS)
            return LOCK_DONE;
        if (result == CUDA_ERROR_NOT_SUPPORTED) {
            blame_process(reason, "uses something that the driver cannot checkpoint, such as a profiler");
            return LOCK_FAILED;
        }
        if (result != CUDA_ERROR_NOT_READY) {
            blame_process(reason, "cannot be locked by the driver (CUDA error %d)", result);
            return LOCK_FAILED;
        }
        if (clock_ns(CLOCK_MONOTONIC) > deadline) {
            blame_process(reason, "did not finish its GPU work in time");
            return LOCK_TIMED_OUT;
        }
    }
    return LOCK_NOT_WANTED;
}

static enum lock_result await_other_members(struct member *member, const struct suspend_cause *cause,
                                            int64_t deadline, struct error *reason)
{
    while (is_wanted(member, cause)) {
        if (!cause->ledger)
            return LOCK_DONE;
        struct members members;
        uint32_t signals = ledger_signal_count(cause->ledger);
        ledger_members(cause->ledger, &members);
        enum member_state late = members.in_state[MEMBER_RUNNING] ? MEMBER_RUNNING : MEMBER_RESTORING;
        if (!members.in_state[late])
            return LOCK_DONE;
        if (clock_ns(CLOCK_MONOTONIC) > deadline) {
            fail(reason, "process %d did not finish its GPU work in time, or is stopped",
                 members.first[late].pid);
            return LOCK_TIMED_OUT;
        }
        ledger_await_signal(cause->ledger, signals, 20 * MILLISECOND);
    }
    return LOCK_NOT_WANTED;
}

static void unlock_and_open(bool is_locked)
{
    if (is_locked)
        cuda()->cuCheckpointProcessUnlock(getpid(), &(CUcheckpointArgs){0});
    answers_forget();
    runtime_set_member_state(MEMBER_RUNNING);
    gate_set_state(GATE_OPEN);
}

/* Unless it is done, the gate is open again. */
static enum lock_result try_to_lock_all(struct member *member, const struct suspend_cause *cause,
                                        int64_t time, struct error *reason)
{
    int64_t deadline = clock_ns(CLOCK_MONOTONIC) + time;
    gate_set_state(GATE_CLOSED);
    enum lock_result result = lock_process(member, cause, deadline, reason);
    bool is_locked = result == LOCK_DONE;
    /* Until the gate closed, the program could still make an obstacle. */
    const char *obstacle = is_locked ? memory_swap_obstacle() : NULL;
    if (obstacle && blame_process(reason, "%s", obstacle))
        result = LOCK_FAILED;
    if (result == LOCK_DONE) {
        runtime_set_member_state(MEMBER_LOCKED);
        result = await_other_members(member, cause, deadline, reason);
    }
    if (result != LOCK_DONE)
        unlock_and_open(is_locked);
    return result;
}

static enum lock_result lock_all(struct member *member, const struct suspend_cause *cause,
                                 struct error *reason)
{
    int64_t last = cause->state == DESIRED_IDLE ? FIRST_ATTEMPT_TIME : LAST_ATTEMPT_TIME;
    for (int64_t time = FIRST_ATTEMPT_TIME;; time *= 2) {
        enum lock_result result = try_to_lock_all(member, cause, time, reason);
        if (result != LOCK_TIMED_OUT || time >= last)
            return result;
        sleep_ns(MILLISECOND + (int64_t)(random_u64() % (20 * MILLISECOND)));
    }
}

/* ---- What the ledgers hold of it */

static void drop_host_copies(struct member *member)
{
    runtime_lock();
    const struct ledger_slot *slots = process_slots(member->hierarchy);
    for (int level = 0; slots && level < member->hierarchy->depth; level++)
        ledger_drop_host_copies(&member->hierarchy->levels[level], &slots[level]);
    runtime_unlock();
    memset(member->room.own_bytes, 0, sizeof member->room.own_bytes);
}

static bool add_host_copies(struct member *member)
{
    runtime_lock();
    const struct ledger_slot *slots = process_slots(member->hierarchy);
    runtime_unlock();
    bool are_added = slots;
    member->room.margin = WAKE_MARGIN;
    for (const struct gpu_use *use = member->gpus; use < member->gpus + member->gpu_count; use++) {
        for (int level = 0; are_added && level < member->hierarchy->depth; level++) {
            struct ledger *ledger = &member->hierarchy->levels[level];
            int entry = ledger_find_gpu(ledger, &use->gpu->id);
            are_added = entry >= 0 && ledger_add_host_copy(ledger, &slots[level], entry, use->bytes);
            if (are_added && level == 0)
                member->room.own_bytes[entry] = use->bytes;
        }
        /* A job that has filled the card must be able to wake on it. */
        member->room.margin = min_u64(member->room.margin, member_room_on(member, &use->gpu->id, 0));
    }
    return are_added;
}

static void set_phase(struct member *member, enum swap_phase phase)
{
    const struct ledger *ledger = member->hierarchy->levels;
    struct members members = {0};
    if (phase && !member->is_alone)
        ledger_direct_members(ledger, &members);
    for (const struct gpu_use *use = member->gpus; use < member->gpus + member->gpu_count; use++) {
        struct totals totals = {0};
        int entry = ledger_find_gpu(ledger, &use->gpu->id);
        if (entry >= 0 && !member->is_alone)
            ledger_totals(ledger, entry, &totals);
        uint64_t together = entry < 0 ? 0 : totals.used + members.restoring[entry];
        use->gpu->swap_allowance = phase ? max_u64(use->bytes, together) + SWAP_HEADROOM : 0;
    }
    memory_swap_phase = phase;
}

/* A job's swap is counted once, by the process that finishes last. `unfinished` is 1 until this process has
 * stored its new state. */
static void count_swap(struct member *member, bool is_wake, int64_t duration, unsigned unfinished)
{
    struct ledger *ledger = member->hierarchy->levels;
    struct members members = {0};
    if (!member->is_alone)
        ledger_direct_members(ledger, &members);
    unsigned left = is_wake ? members.in_state[MEMBER_RESTORING] + members.in_state[MEMBER_WAITING]
                            : members.count - members.in_state[MEMBER_SUSPENDED];
    bool is_last = member->is_alone ? unfinished
                                    : left <= unfinished &&
                                          ledger_set_suspension_flag(ledger, SUSPENSION_COUNTED, !is_wake);
    for (int level = 0; is_last && level < member->hierarchy->depth; level++)
        ledger_note_swap(&member->hierarchy->levels[level], is_wake, duration);
}

/* Whoever sees the new state also sees the count, unless two processes finish in the same instant. */
static void finish_swap(struct member *member, bool is_wake, int64_t start)
{
    int64_t duration = clock_ns(CLOCK_MONOTONIC) - start;
    member->swap_time = is_wake ? max_i64(member->swap_time, duration) : duration;
    count_swap(member, is_wake, duration, 1);
    runtime_set_member_state(is_wake ? MEMBER_RUNNING : MEMBER_SUSPENDED);
    count_swap(member, is_wake, duration, 0);
}

/* ---- The swaps */

static CUresult call_driver(struct member *member, enum swap_phase phase)
{
    set_phase(member, phase);
    host_copy_begin(phase == SWAP_RESTORE);
    descriptors_release();
    CUresult result = phase == SWAP_RESTORE
                          ? cuda()->cuCheckpointProcessRestore(getpid(), &(CUcheckpointArgs){0})
                          : cuda()->cuCheckpointProcessCheckpoint(getpid(), &(CUcheckpointArgs){0});
    host_copy_end();
    set_phase(member, SWAP_NONE);
    return result;
}

static bool checkpoint(struct member *member, struct error *reason)
{
    if (!add_host_copies(member))
        return fail(reason, "a quota can have %d suspended processes, counted once for each GPU",
                    LEDGER_HOST_COPIES);
    runtime_set_member_state(MEMBER_SUSPENDING);
    for (const struct module *const *module = modules; *module; module++)
        if ((*module)->before_checkpoint)
            (*module)->before_checkpoint();
    unsigned descriptors = descriptors_count();
    CUresult result = call_driver(member, SWAP_CHECKPOINT);
    if (result == CUDA_SUCCESS)
        descriptors_keep(saturating_sub(descriptors, descriptors_count()));
    if (result == CUDA_ERROR_NOT_SUPPORTED)
        blame_process(reason,
                      "uses something that the driver cannot checkpoint, such as managed memory or MPS");
    else if (result != CUDA_SUCCESS)
        blame_process(reason, "could not be checkpointed by the driver (CUDA error %d)", result);
    return result == CUDA_SUCCESS;
}

enum swap_result swap_out(struct member *member, const struct suspend_cause *cause, struct error *reason)
{
    prepare();
    if (find_obstacle(member, cause, reason))
        return SWAP_REFUSED;
    enum lock_result result = lock_all(member, cause, reason);
    if (result != LOCK_DONE)
        return result == LOCK_NOT_WANTED ? SWAP_NOT_WANTED : SWAP_REFUSED;
    int64_t start = clock_ns(CLOCK_MONOTONIC);
    if (!checkpoint(member, reason)) {
        drop_host_copies(member);
        unlock_and_open(true);
        return SWAP_REFUSED;
    }
    member->is_checkpointed = true;
    gate_set_state(GATE_SUSPENDED);
    finish_swap(member, false, start);
    return SWAP_DONE;
}

void swap_in(struct member *member)
{
    int64_t start = clock_ns(CLOCK_MONOTONIC);
    bool was_checkpointed = member->is_checkpointed;
    runtime_set_member_state(MEMBER_RESTORING);
    gate_set_state(GATE_CLOSED);
    /* A query may be waiting for libcuda's lock, and then would never return. */
    while (was_checkpointed && gate_calls().has_any && clock_ns(CLOCK_MONOTONIC) < start + SECOND)
        sleep_ns(MILLISECOND / 10);
    CUresult result = was_checkpointed ? call_driver(member, SWAP_RESTORE) : CUDA_SUCCESS;
    if (result != CUDA_SUCCESS)
        log_msg("the driver could not restore this process (CUDA error %d), so its GPU state is lost",
                result);
    member->is_checkpointed = false;
    drop_host_copies(member);
    member_note_work(member);
    member->awake_since = clock_ns(CLOCK_MONOTONIC);
    if (was_checkpointed)
        finish_swap(member, true, start);
    unlock_and_open(was_checkpointed);
}
