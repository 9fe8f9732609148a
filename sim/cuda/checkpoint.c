/* The checkpoint calls, for the calling process only. From Lock to Unlock a thread of the library's own keeps
 * the gate closed and does their work. It moves memory without the library's lock, so that the calls that
 * work meanwhile are not delayed; those touch nothing that it changes. */
#include "../kernel/kernel.h"
#include "memory.h"

#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#define MILLISECOND UINT64_C(1000000)
enum {
    DRAIN_POLL_NS = 200000
};

typedef result task(void);

/* Unlike the gate's phase, this changes only when a call has finished. */
static _Atomic enum process_state state;
static pthread_mutex_t one_caller = PTHREAD_MUTEX_INITIALIZER;
static struct {
    pthread_t thread;
    sem_t asked, answered;
    task *task;
    uint64_t timeout_ns;
    result outcome;
} helper;

static uint64_t test_control(const char *name)
{
    const char *text = getenv(name);
    return text ? strtoull(text, NULL, 10) : 0;
}

static void take_time(const char *control)
{
    struct timespec left = as_timespec(test_control(control) * MILLISECOND);
    while (nanosleep(&left, &left) != 0 && errno == EINTR)
        continue;
}

static void settle(enum process_state next)
{
    set_phase(next);
    state = next;
}

static result drain(uint64_t deadline)
{
    ENTER_AS(WORKS);
    while (visit_objects(TYPE_CONTEXT, check_context_idle) != SUCCESS ||
           visit_objects(TYPE_EVENT, check_event_complete) != SUCCESS) {
        REQUIRE(gpusim_now() < deadline, ERROR_NOT_READY);
        sleep_unlocked(DRAIN_POLL_NS);
    }
    return SUCCESS;
}

static result lock_process(void)
{
    REQUIRE(!test_control("GPUSIM_PROFILER"), ERROR_NOT_SUPPORTED);
    uint64_t deadline = helper.timeout_ns ? gpusim_now() + helper.timeout_ns : UINT64_MAX;
    REQUIRE(close_gate(helper.timeout_ns), ERROR_NOT_READY);
    result outcome = drain(deadline);
    if (outcome == SUCCESS)
        settle(PROCESS_LOCKED);
    else
        open_gate();
    return outcome;
}

static result check_private(void *block)
{
    return ((struct block *)block)->is_shared ? ERROR_NOT_SUPPORTED : SUCCESS;
}

static result check_supported(void)
{
    ENTER_AS(WORKS);
    for (int ordinal = 0; device_at(ordinal); ordinal++)
        REQUIRE(!device_at(ordinal)->rm.swizz_id, ERROR_NOT_SUPPORTED);
    REQUIRE(!has_managed_memory(), ERROR_NOT_SUPPORTED);
    return visit_objects(TYPE_BLOCK, check_private);
}

static result checkpoint_process(void)
{
    static uint64_t failures;
    TRY(check_supported());
    set_phase(PROCESS_CHECKPOINTED);
    take_time("GPUSIM_CHECKPOINT_MS");
    bool must_fail = failures < test_control("GPUSIM_FAIL_CHECKPOINTS");
    failures += must_fail;
    if (must_fail || save_contents() != SUCCESS) {
        set_phase(PROCESS_LOCKED);
        return ERROR_OUT_OF_MEMORY;
    }
    /* A forked child may keep the UVM file open, and with it whatever is mapped there. */
    visit_objects(TYPE_BLOCK, block_suspend);
    close_driver();
    state = PROCESS_CHECKPOINTED;
    return SUCCESS;
}

static result rebuild(void)
{
    TRY(reopen_driver());
    if (test_control("GPUSIM_RESTORE_REFUSALS"))
        gpusim_fail_next((uint32_t)test_control("GPUSIM_RESTORE_REFUSALS"));
    TRY(visit_objects(TYPE_CONTEXT, context_resume));
    TRY(visit_objects(TYPE_BLOCK, block_resume));
    take_time("GPUSIM_RESTORE_MS");
    return load_contents();
}

static result restore_process(void)
{
    result outcome = rebuild();
    drop_saved_contents();
    if (outcome == SUCCESS) {
        settle(PROCESS_LOCKED);
        return SUCCESS;
    }
    close_driver();
    settle(PROCESS_FAILED);
    open_gate();
    return outcome;
}

static result unlock_process(void)
{
    settle(PROCESS_RUNNING);
    open_gate();
    return SUCCESS;
}

static void await(sem_t *semaphore)
{
    while (sem_wait(semaphore) != 0)
        continue;
}

static bool needs_helper(void)
{
    return state == PROCESS_LOCKED || state == PROCESS_CHECKPOINTED;
}

static void *serve(void *unused)
{
    for (bool stays = true; stays;) {
        await(&helper.asked);
        helper.outcome = helper.task();
        stays = needs_helper();
        sem_post(&helper.answered);
    }
    return unused;
}

static result start_helper(void)
{
    sem_init(&helper.asked, 0, 0);
    sem_init(&helper.answered, 0, 0);
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&helper.thread, NULL, serve, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return error ? ERROR_OPERATING_SYSTEM : SUCCESS;
}

static result delegate(enum process_state from, task *work, uint64_t timeout_ns)
{
    REQUIRE(state != PROCESS_FAILED, ERROR_OPERATING_SYSTEM);
    REQUIRE(state == from, ERROR_ILLEGAL_STATE);
    if (!needs_helper())
        TRY(start_helper());
    helper.task = work;
    helper.timeout_ns = timeout_ns;
    sem_post(&helper.asked);
    await(&helper.answered);
    if (!needs_helper())
        pthread_join(helper.thread, NULL);
    return helper.outcome;
}

static result check_caller(int pid)
{
    REQUIRE(!gpusim_hardware() || gpusim_hardware()->version >= SERIES(570), ERROR_NOT_SUPPORTED);
    REQUIRE(is_initialised(), ERROR_NOT_INITIALIZED);
    return pid == getpid() ? SUCCESS : ERROR_INVALID_VALUE;
}

static result request(int pid, enum process_state from, task *work, uint64_t timeout_ns)
{
    TRY(check_caller(pid));
    pthread_mutex_lock(&one_caller);
    result outcome = delegate(from, work, timeout_ns);
    pthread_mutex_unlock(&one_caller);
    return outcome;
}
/* The arguments are 64 bytes, all reserved but for Lock's first four. */
VARIANT(cuCheckpointProcessLock, (int pid, const unsigned *timeout_ms),
        request(pid, PROCESS_RUNNING, lock_process, timeout_ms ? timeout_ms[0] * MILLISECOND : 0))
VARIANT(cuCheckpointProcessCheckpoint, (int pid, const void *arguments),
        ((void)arguments, request(pid, PROCESS_LOCKED, checkpoint_process, 0)))
VARIANT(cuCheckpointProcessRestore, (int pid, const void *arguments),
        ((void)arguments, request(pid, PROCESS_CHECKPOINTED, restore_process, 0)))
VARIANT(cuCheckpointProcessUnlock, (int pid, const void *arguments),
        ((void)arguments, request(pid, PROCESS_LOCKED, unlock_process, 0)))

API(cuCheckpointProcessGetState, int pid, int *answer)
{
    TRY(check_caller(pid));
    REQUIRE(answer, ERROR_INVALID_VALUE);
    *answer = (int)state;
    return SUCCESS;
}
