#include "lib/compute/worker.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "lib/compute/event_timer.h"
#include "util/clock.h"

/* Each tick costs some 50 µs of a core, so ticks are only as frequent as they need to be. */
#define TICK_EVERY_SLICE (3 * MILLISECOND)
#define TICK_CONTENDED (6 * MILLISECOND)
#define TICK_BUSY (14 * MILLISECOND)
#define TICK_IDLE (25 * MILLISECOND)

static atomic_bool has_started, is_exiting, is_ticking;

/* Returns how soon the meter wants the next visit. */
static int64_t visit(struct event_timer *timer, int64_t now)
{
    if (!timer->context || !timer->tokens)
        return TICK_IDLE;
    if ((timer->queued_batches || timer->probe_count) &&
        cuda()->cuCtxSetCurrent(timer->context) == CUDA_SUCCESS) {
        event_timer_poll(timer);
        /* A probe from an idle context would only cost the neighbours a switch. */
        if (timer->running)
            event_timer_probe(timer, now);
        cuda()->cuCtxSetCurrent(NULL);
    }
    if (!timer->running && now - timer->tokens->last_launch > SECOND)
        return TICK_IDLE;
    if (timer->tokens->contended_until <= now)
        return TICK_BUSY;
    /* Long kernels put probes off, and then every slice must be caught beginning. */
    return timer->contention.kernels_are_long ? TICK_EVERY_SLICE : TICK_CONTENDED;
}

static int64_t tick(void)
{
    int64_t now = clock_ns(CLOCK_MONOTONIC), pause = TICK_IDLE;
    for (struct event_timer *timer = event_timer_list(); timer; timer = timer->next) {
        int64_t wanted = TICK_BUSY;
        if (event_timer_trylock(timer)) {
            wanted = visit(timer, now);
            event_timer_unlock(timer);
        }
        pause = wanted < pause ? wanted : pause;
    }
    tokens_tick(now);
    return pause;
}

static void *run(void *unused)
{
    int mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    pthread_setname_np(pthread_self(), "gpuquota");
    cuda()->cuThreadExchangeStreamCaptureMode(&mode);
    for (unsigned seed = 1;;) {
        is_ticking = true;
        int64_t pause = is_exiting ? 0 : tick();
        is_ticking = false;
        if (!pause)
            return unused;
        /* At random, or the probes could fall in step with the driver's slices. */
        sleep_ns(pause / 2 + rand_r(&seed) % pause);
    }
}

/* Registered after CUDA has started, so it runs before CUDA shuts down. */
static void stop(void)
{
    if (atomic_exchange(&is_exiting, true))
        return;
    for (int waits = 0; is_ticking && waits < 1000; waits++)
        sleep_ns(100 * MICROSECOND);
    if (is_ticking)
        return;
    for (struct event_timer *timer = event_timer_list(); timer; timer = timer->next)
        if (event_timer_trylock(timer)) {
            if (timer->context && timer->tokens)
                event_timer_poll_inline(timer);
            event_timer_unlock(timer);
        }
    tokens_tick(clock_ns(CLOCK_MONOTONIC));
}

void worker_start(void)
{
    if (has_started || atomic_exchange(&has_started, true))
        return;
    sigset_t all, before;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before); /* the thread must take none of the program's signals */
    int failure = pthread_create(&thread, NULL, run, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (failure) {
        log_msg("warning: cannot start the pacing thread (%s); neighbours' time counts as this job's",
                strerror(failure));
        return;
    }
    pthread_detach(thread);
    atexit(stop);
}

void worker_after_fork(void)
{
    has_started = is_ticking = false;
}
