/* The library's locks, and what a call meets while the process is locked or checkpointed. */
#include "memory.h"

#include <pthread.h>
#include <stdatomic.h>
#include <time.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
/* Every call that waits holds this for reading, and the checkpoint thread holds it for writing. */
#ifdef PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP
static pthread_rwlock_t gate = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
#else
static pthread_rwlock_t gate = PTHREAD_RWLOCK_INITIALIZER;
#endif
static _Atomic enum process_state phase;
static uint64_t checkpoints_begun;

static void crash(void)
{
    *(volatile char *)to_pointer(reserve_addresses(GRANULE, GRANULE, false)) = 0;
}

static bool is_gate_closed(void)
{
    return phase == PROCESS_LOCKED || phase == PROCESS_CHECKPOINTED;
}

enum manner enter_call(enum manner manner)
{
    if (manner == WAITS_AS_WRITER && is_gate_closed()) {
        pthread_rwlock_wrlock(&gate);
        pthread_rwlock_unlock(&gate);
    }
    if (manner <= WAITS_AS_WRITER)
        pthread_rwlock_rdlock(&gate);
    pthread_mutex_lock(&lock);
    if (manner == CRASHES && phase == PROCESS_CHECKPOINTED)
        crash();
    return manner;
}

void leave_call(const enum manner *manner)
{
    pthread_mutex_unlock(&lock);
    if (*manner <= WAITS_AS_WRITER)
        pthread_rwlock_unlock(&gate);
}

result check_usable(enum manner manner)
{
    bool fails = phase == PROCESS_FAILED || (manner == FAILS && phase == PROCESS_CHECKPOINTED);
    return fails ? ERROR_OPERATING_SYSTEM : SUCCESS;
}

result wait_for_gate(void)
{
    while (is_gate_closed()) {
        pthread_mutex_unlock(&lock);
        pthread_rwlock_rdlock(&gate);
        pthread_rwlock_unlock(&gate);
        pthread_mutex_lock(&lock);
    }
    return check_usable(WAITS);
}

struct timespec as_timespec(uint64_t nanoseconds)
{
    return (struct timespec){(time_t)(nanoseconds / 1000000000), (long)(nanoseconds % 1000000000)};
}

void sleep_unlocked(uint64_t nanoseconds)
{
    uint64_t before = checkpoints_begun;
    struct timespec time = as_timespec(nanoseconds);
    pthread_mutex_unlock(&lock);
    nanosleep(&time, NULL);
    pthread_mutex_lock(&lock);
    if (checkpoints_begun != before)
        crash();
}

bool close_gate(uint64_t timeout_ns)
{
    if (!timeout_ns)
        return pthread_rwlock_wrlock(&gate) == 0;
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    time = as_timespec((uint64_t)time.tv_sec * 1000000000 + time.tv_nsec + timeout_ns);
    return pthread_rwlock_timedwrlock(&gate, &time) == 0;
}

void open_gate(void)
{
    pthread_rwlock_unlock(&gate);
}

void set_phase(enum process_state next)
{
    pthread_mutex_lock(&lock);
    checkpoints_begun += next == PROCESS_CHECKPOINTED;
    phase = next;
    pthread_mutex_unlock(&lock);
}
