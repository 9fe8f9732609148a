#include "lib/runtime/gate.h"

#include <stdlib.h>

#include "util/futex.h"

#if !defined(SYS_membarrier) && defined(__x86_64__) /* missing from glibc 2.17 */
#define SYS_membarrier 324
#elif !defined(SYS_membarrier)
#define SYS_membarrier 283
#endif

enum {
    MEMBARRIER_CMD_PRIVATE_EXPEDITED = 8,
    MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED = 16,
};

_Atomic uint32_t gate_state;
THREAD_LOCAL struct gate_thread *gate_thread;

static struct gate_thread *_Atomic threads;
static pthread_key_t thread_key;
static bool has_key;

/* A thread may be cancelled, or call pthread_exit, inside libcuda. */
static void release_entry(struct gate_thread *thread)
{
    thread->depth = 0;
    thread->work_count += thread->work_count % 2;
    thread->is_taken = false;
}

static void remove_thread(void *argument)
{
    gate_thread = NULL;
    release_entry(argument);
}

static void create_key(void)
{
    has_key = pthread_key_create(&thread_key, remove_thread) == 0;
}

static struct gate_thread *take_entry(void)
{
    for (struct gate_thread *thread = threads; thread; thread = thread->next)
        if (!thread->is_taken && !atomic_exchange(&thread->is_taken, true))
            return thread;
    struct gate_thread *thread;
    while (!(thread = aligned_alloc(_Alignof(struct gate_thread), sizeof *thread)))
        sleep_ns(MILLISECOND); /* an uncounted call could crash the process later */
    *thread = (struct gate_thread){.is_taken = true, .next = threads};
    while (!atomic_compare_exchange_weak(&threads, &thread->next, thread)) {
    }
    return thread;
}

struct gate_thread *gate_add_thread(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, create_key);
    gate_thread = take_entry();
    if (has_key)
        pthread_setspecific(thread_key, gate_thread);
    return gate_thread;
}

bool gate_try_enter(void)
{
    struct gate_thread *thread = gate_thread ? gate_thread : gate_add_thread();
    if (gate_set_depth(thread, thread->depth + 1) <= GATE_OPEN)
        return true;
    gate_leave();
    return false;
}

void gate_leave(void)
{
    gate_set_depth(gate_thread, gate_thread->depth - 1);
}

void gate_set_state(enum gate_state state)
{
    gate_state = state;
    futex_wake_all(&gate_state);
    /* Without that call, a pause does the same: no store stays in a core's buffer for anything like so long.
     */
    if (state == GATE_CLOSED &&
        (syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0, 0) != 0 ||
         syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0, 0) != 0))
        sleep_ns(MILLISECOND);
}

void gate_exempt_thread(void)
{
    static struct gate_thread unlisted = {.depth = 1};
    gate_thread = &unlisted;
}

struct gate_calls gate_calls(void)
{
    struct gate_calls calls = {0};
    for (const struct gate_thread *thread = threads; thread; thread = thread->next) {
        calls.has_any |= thread->depth > 0;
        calls.has_work |= thread->work_count % 2;
        calls.work_count += thread->work_count;
    }
    return calls;
}

void gate_after_fork(void)
{
    gate_state = GATE_UNATTENDED;
    for (struct gate_thread *thread = threads; thread; thread = thread->next)
        if (thread != gate_thread)
            release_entry(thread);
}
