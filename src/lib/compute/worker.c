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
static int64_t visit(struct meter *meter, int64_t now)
{
    if (!meter->context || !meter->budget)
        return TICK_IDLE;
    if ((meter->queued_batches || meter->probe_count) &&
        cuda()->cuCtxSetCurrent(meter->context) == CUDA_SUCCESS) {
        meter_collect(meter);
        /* A probe from an idle context would only cost the neighbours a switch. */
        if (meter->running)
            meter_probe(meter, now);
        cuda()->cuCtxSetCurrent(NULL);
    }
    if (!meter->running && now - meter->budget->last_launch > SECOND)
        return TICK_IDLE;
    if (meter->budget->contended_until <= now)
        return TICK_BUSY;
    /* Long kernels put probes off, and then every slice must be caught beginning. */
    return meter->timeline.kernels_are_long ? TICK_EVERY_SLICE : TICK_CONTENDED;
}

static int64_t tick(void)
{
    int64_t now = clock_ns(CLOCK_MONOTONIC), pause = TICK_IDLE;
    for (struct meter *meter = meters(); meter; meter = meter->next) {
        int64_t wanted = TICK_BUSY;
        if (meter_try_claim(meter)) {
            wanted = visit(meter, now);
            meter_unclaim(meter);
        }
        pause = wanted < pause ? wanted : pause;
    }
    budgets_tick(now);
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
    for (struct meter *meter = meters(); meter; meter = meter->next)
        if (meter_try_claim(meter)) {
            if (meter->context && meter->budget)
                meter_collect_here(meter);
            meter_unclaim(meter);
        }
    budgets_tick(clock_ns(CLOCK_MONOTONIC));
}

void ticker_start(void)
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

void ticker_after_fork(void)
{
    has_started = is_ticking = false;
}
