/* The library's one thread. */
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "lib/runtime/private.h"
#include "util/clock.h"
#include "util/math.h"

static atomic_bool is_exiting, is_ticking;

/* 1 + the fork_count of the process in which the thread runs. */
static unsigned started_in;

static int64_t tick(void)
{
    int64_t pause = SECOND;
    check_for_truncation();
    FOR_EACH_MODULE (module)
        if ((*module)->tick)
            pause = min_i64(pause, (*module)->tick(clock_ns(CLOCK_MONOTONIC)));
    return pause;
}

static void *run(void *unused)
{
    pthread_setname_np(pthread_self(), "gpuquota");
    for (unsigned seed = 1;;) {
        is_ticking = true;
        int64_t pause = is_exiting ? 0 : tick();
        is_ticking = false;
        if (!pause)
            return unused;
        /* With jitter, so that the ticks do not fall in step with the driver's time slices. */
        sleep_ns(pause / 2 + rand_r(&seed) % pause);
    }
}

/* Registered after CUDA has started, so it runs before CUDA shuts down. */
static void stop(void)
{
    if (atomic_exchange(&is_exiting, true) || started_in != fork_count + 1)
        return;
    for (int waits = 0; is_ticking && waits < 1000; waits++)
        sleep_ns(100 * MICROSECOND);
    FOR_EACH_MODULE (module)
        if ((*module)->last_tick && !is_ticking)
            (*module)->last_tick(clock_ns(CLOCK_MONOTONIC));
}

void worker_start(void)
{
    runtime_lock();
    bool is_running = started_in == fork_count + 1;
    started_in = fork_count + 1;
    runtime_unlock();
    if (is_running)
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
