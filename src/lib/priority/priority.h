/* Priority: sets the time slices of this process's contexts, and makes low ones take turns. This is the
 * module's only public header, and docs/design.md explains the method.
 *
 *   policy.c    what each GPU's contexts should do, and the thread that takes turns
 *   channels.c  the process's channel groups, and the driver's controls on them
 *   turn.c      the queue for turns
 *   notices.c   how processes tell each other of turns and of high jobs */
#pragma once
#include "lib/runtime/runtime.h"
#include "util/clock.h"

extern _Atomic int64_t priority_check_due; /* on the coarse clock */

void priority_check(void);

/* A job of normal priority has no thread, so it is at its launches that it looks for a high job. */
static inline void priority_before_launch(void)
{
    if (clock_ns(CLOCK_MONOTONIC_COARSE) >= atomic_load_explicit(&priority_check_due, memory_order_relaxed))
        priority_check();
}

extern const struct module priority_module;
