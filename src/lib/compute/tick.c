/* The compute module's work on the worker thread: polling events and sending probes. */
#include "lib/compute/stream_state.h"
#include "lib/runtime/gate.h"
#include "util/clock.h"

/* A tick costs about 50 µs of CPU time, so ticks are only as frequent as they need to be. */
#define TICK_EVERY_SLICE (3 * MILLISECOND)
#define TICK_CONTENDED (6 * MILLISECOND)
#define TICK_BUSY (14 * MILLISECOND)
#define TICK_IDLE (25 * MILLISECOND)

/* Returns the time until the timer should be polled again. */
static int64_t tick_timer(struct event_timer *timer, int64_t now)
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
    /* Long kernels defer probes, and then the start of every time slice must be observed. */
    return timer->contention.kernels_are_long ? TICK_EVERY_SLICE : TICK_CONTENDED;
}

static int64_t tick(int64_t now)
{
    static THREAD_LOCAL bool is_relaxed;
    if (!gate_try_enter()) {
        tokens_tick(now);
        return TICK_IDLE;
    }
    if (!is_relaxed)
        cuda()->cuThreadExchangeStreamCaptureMode(&(int){CU_STREAM_CAPTURE_MODE_RELAXED});
    is_relaxed = true;
    int64_t pause = TICK_IDLE;
    for (struct event_timer *timer = event_timer_list(); timer; timer = timer->next) {
        int64_t wanted = TICK_BUSY;
        if (event_timer_trylock(timer)) {
            wanted = tick_timer(timer, now);
            event_timer_unlock(timer);
        }
        pause = wanted < pause ? wanted : pause;
    }
    gate_leave();
    tokens_tick(now);
    return pause;
}

static void last_tick(int64_t now)
{
    if (!gate_try_enter())
        return;
    for (struct event_timer *timer = event_timer_list(); timer; timer = timer->next)
        if (event_timer_trylock(timer)) {
            if (timer->context && timer->tokens)
                event_timer_poll_inline(timer);
            event_timer_unlock(timer);
        }
    gate_leave();
    tokens_tick(now);
}

/* Whether launches are timed depends on the quotas, which may be others now. */
static void start(int fd)
{
    (void)fd;
    compute_set_monitor(compute_monitor);
}

/* Events go on counting time while the process is suspended. */
static void before_checkpoint(void)
{
    compute_before_wait(EVERY_STREAM);
}

static void after_fork(void)
{
    stream_states_after_fork();
    event_timers_after_fork();
    tokens_after_fork();
}

const struct module compute_module = {.start = start,
                                      .before_checkpoint = before_checkpoint,
                                      .after_fork = after_fork,
                                      .tick = tick,
                                      .last_tick = last_tick};
