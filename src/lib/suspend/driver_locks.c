/* The CUDA runtime and cuBLAS also call functions of libcuda that have no name (cuGetExportTable), and so no
 * stub. While the process is checkpointed, those wait for one of libcuda's locks. Such a wait must wake the
 * process like a call at the gate. */
#include <errno.h>

#include "lib/suspend/private.h"

/* Returns whether it has counted the wait. Inside a stub, only a query can wait for the checkpoint. */
static bool begin_wait(void)
{
    if (gate_thread && gate_thread->depth && gate_state != GATE_SUSPENDED)
        return false;
    waiting_calls++;
    if (gate_state == GATE_SUSPENDED)
        member_signal();
    return true;
}

#define LOCK(try_lock, wait_for_lock, lock) \
    __extension__({                         \
        int result = try_lock(lock);        \
        if (result == EBUSY) {              \
            bool is_counted = begin_wait(); \
            result = wait_for_lock(lock);   \
            waiting_calls -= is_counted;    \
        }                                   \
        result;                             \
    })

int driver_rwlock_rdlock(pthread_rwlock_t *lock)
{
    return LOCK(pthread_rwlock_tryrdlock, pthread_rwlock_rdlock, lock);
}

int driver_rwlock_wrlock(pthread_rwlock_t *lock)
{
    return LOCK(pthread_rwlock_trywrlock, pthread_rwlock_wrlock, lock);
}

/* libcuda's own threads, which have never passed a stub, may wait for a mutex at any time. */
int driver_mutex_lock(pthread_mutex_t *lock)
{
    return gate_thread ? LOCK(pthread_mutex_trylock, pthread_mutex_lock, lock) : pthread_mutex_lock(lock);
}
