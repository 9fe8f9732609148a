/* The gate that every call to libcuda passes. It knows which threads are inside libcuda, and keeps them out
 * while the process is being swapped or is suspended. lib/suspend has the stubs that use it.
 *
 * A thread raises its depth and then reads the state. The thread that closes the gate does the reverse, and
 * pays for the barrier of both, so that a call needs no locked instruction. */
#pragma once
#include "lib/runtime/runtime.h"

enum gate_state {
    GATE_UNATTENDED, /* open, and the process has no thread yet that could close it */
    GATE_OPEN,
    GATE_CLOSED,    /* the process is being swapped */
    GATE_SUSPENDED, /* only queries pass */
};

/* Only its thread writes the counts. It is reused when that has ended. */
struct gate_thread {
    _Alignas(64) _Atomic uint32_t depth;
    _Atomic uint32_t work_count; /* rises before and after each call that is not a query */
    atomic_bool is_taken;
    struct gate_thread *next;
};

extern _Atomic uint32_t gate_state; /* a futex */
extern THREAD_LOCAL struct gate_thread *gate_thread;

/* Sets gate_thread, and returns it. */
struct gate_thread *gate_add_thread(void);

/* Returns the state, as it is once the new depth counts. */
static inline enum gate_state gate_set_depth(struct gate_thread *thread, uint32_t depth)
{
    atomic_store_explicit(&thread->depth, depth, memory_order_release);
    atomic_signal_fence(memory_order_seq_cst);
    return atomic_load_explicit(&gate_state, memory_order_acquire);
}

static inline void gate_count_work(struct gate_thread *thread, bool is_work)
{
    uint32_t count = atomic_load_explicit(&thread->work_count, memory_order_relaxed);
    atomic_store_explicit(&thread->work_count, count + is_work, memory_order_relaxed);
}

/* For the library's own threads. The calls between these two neither wait nor count as work. */
bool gate_try_enter(void);
void gate_leave(void);

/* Call it before waiting at the gate. In the child of a fork that has run no handlers, it opens the gate. */
static inline void gate_notice_fork(void)
{
    if (runtime_trylock())
        runtime_unlock();
}

/* ---- For the thread that attends the gate */

void gate_set_state(enum gate_state state);

/* Makes the caller's own calls pass in every state, uncounted. */
void gate_exempt_thread(void);

/* Over all other threads. */
struct gate_calls {
    bool has_any, has_work; /* in progress */
    uint32_t work_count;
};

struct gate_calls gate_calls(void);

/* Locked. */
void gate_after_fork(void);
