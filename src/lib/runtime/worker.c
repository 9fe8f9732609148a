/* The thread that calls the modules' ticks. */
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

/* Locked to write. A bit for each module, by its place in the list. */
static _Atomic unsigned ticking_modules;

enum {
    MODULES_MAX = 8
};

static bool is_ticked(const struct module *const *module)
{
    return ticking_modules >> (module - modules) & 1;
}

/* `pauses` has the time until each module's next tick. Returns the shortest. */
static int64_t tick(int64_t pauses[MODULES_MAX], int64_t slept, unsigned *seed)
{
    int64_t shortest = SECOND;
    check_for_truncation();
    FOR_EACH_MODULE (module) {
        int64_t *pause = &pauses[module - modules];
        if (!is_ticked(module))
            continue;
        if ((*pause -= slept) <= 0) {
            int64_t wanted = max_i64((*module)->tick(clock_ns(CLOCK_MONOTONIC)), 2);
            /* With jitter, so that the ticks do not fall in step with the driver's time slices. */
            *pause = wanted / 2 + rand_r(seed) % wanted;
        }
        shortest = min_i64(shortest, *pause);
    }
    return shortest;
}

static void *run(void *unused)
{
    pthread_setname_np(pthread_self(), "gpuquota");
    int64_t pauses[MODULES_MAX] = {0}, pause = 0;
    for (unsigned seed = 1;;) {
        is_ticking = true;
        pause = is_exiting ? 0 : tick(pauses, pause, &seed);
        is_ticking = false;
        if (!pause)
            return unused;
        sleep_ns(pause);
    }
}

/* Registered anew for each module, so that it runs before whatever that module found started shuts down. */
static void stop(void)
{
    if (atomic_exchange(&is_exiting, true) || started_in != fork_count + 1)
        return;
    for (int waits = 0; is_ticking && waits < 1000; waits++)
        sleep_ns(100 * MICROSECOND);
    FOR_EACH_MODULE (module)
        if (is_ticked(module) && (*module)->last_tick && !is_ticking)
            (*module)->last_tick(clock_ns(CLOCK_MONOTONIC));
}

int runtime_create_thread(pthread_t *thread, void *(*function)(void *), void *argument)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int failure = pthread_create(thread, NULL, function, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return failure;
}

void worker_start(const struct module *module)
{
    unsigned bit = 1;
    for (const struct module *const *listed = modules; *listed != module; listed++)
        bit <<= 1;
    runtime_lock();
    bool is_running = started_in == fork_count + 1, is_new = !is_running || !(ticking_modules & bit);
    ticking_modules = is_running ? ticking_modules | bit : bit;
    started_in = fork_count + 1;
    runtime_unlock();
    if (is_new)
        atexit(stop);
    if (is_running)
        return;
    pthread_t thread;
    int failure = runtime_create_thread(&thread, run, NULL);
    if (failure) {
        log_msg("warning: cannot start the pacing thread (%s); neighbours' time counts as this job's",
                strerror(failure));
        return;
    }
    pthread_detach(thread);
}
