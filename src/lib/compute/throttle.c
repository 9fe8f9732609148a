#include "lib/compute/throttle.h"

#include <errno.h>

#include "util/clock.h"
#include "util/math.h"

#define QUEUED_TIME_MAX (20 * MILLISECOND)
#define DRAIN_WAIT_MAX (500 * MILLISECOND) /* at the GPU; what we wait for may depend on this very launch */

enum {
    QUEUED_UNKNOWN_MAX = 16,
    QUEUED_LAUNCHES_MAX = 4 * BATCH_LAUNCHES
};

/* A guess can be far too low, so only so much may be queued on the strength of guesses. */
static bool is_too_far_ahead(const struct stream_state *ss)
{
    const struct event_timer *timer = ss->timer;
    return (ss->launch.estimate->state == ESTIMATE_PENDING && timer->queued_batches) ||
           (ss->is_alone && timer->queued_batches >= QUEUED_UNKNOWN_MAX) ||
           timer->queued_launches >= QUEUED_LAUNCHES_MAX ||
           (timer->queued_batches >= 2 && timer->queued_ns >= QUEUED_TIME_MAX);
}

/* Only where a batch begins, so that none is cut short for it. */
static bool must_catch_up(const struct stream_state *ss)
{
    return (!ss->batch || ss->is_alone) && is_too_far_ahead(ss);
}

static bool is_still_too_far_ahead(const struct stream_state *ss)
{
    if (event_timer_trylock(ss->timer)) {
        event_timer_poll_inline(ss->timer);
        event_timer_unlock(ss->timer);
    }
    return is_too_far_ahead(ss);
}

static void let_the_gpu_catch_up(struct stream_state *ss)
{
    struct estimate *cost = ss->launch.estimate;
    int64_t start = clock_ns(CLOCK_MONOTONIC), waited = 0;
    if (!is_still_too_far_ahead(ss))
        return;
    batch_flush(ss);
    do {
        int64_t queued = cost->state == ESTIMATE_PENDING ? 0 : ss->timer->queued_ns;
        int64_t pause = min_i64(queued, QUEUED_TIME_MAX) / 4 + waited / 8 + 20 * MICROSECOND;
        sleep_ns(min_i64(pause, 10 * MILLISECOND));
        waited = clock_ns(CLOCK_MONOTONIC) - start;
    } while (is_still_too_far_ahead(ss) && waited < DRAIN_WAIT_MAX);
    /* It has taken at least this long, and is not waited for again. */
    if (cost->state == ESTIMATE_PENDING) {
        cost->ns = waited;
        cost->state = ESTIMATE_MEASURED_ONCE;
    }
}

static void throttle_wait(struct stream_state *ss, bool is_held)
{
    struct tokens *tokens = ss->timer->tokens;
    int saved_errno = errno, cancel_state;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    if (is_held)
        batch_flush(ss);
    while (is_held && !compute_monitor->may_launch())
        sleep_ns(10 * MILLISECOND);
    if (must_catch_up(ss) && tokens_have_share(tokens))
        let_the_gpu_catch_up(ss);
    ss->launch.ns = ss->launch.estimate->ns;
    if (!tokens_try_spend(tokens, ss->launch.ns)) {
        int64_t now = clock_ns(CLOCK_MONOTONIC);
        struct quantum quantum = tokens_book(tokens, now, ss->launch.ns);
        if (quantum.start > now) {
            batch_flush(ss);
            ss->last_held_back = quantum.start;
        }
        tokens_wait(tokens, now, quantum);
    }
    ss->last_launch = clock_ns(CLOCK_MONOTONIC);
    pthread_setcancelstate(cancel_state, NULL);
    errno = saved_errno;
}

void throttle_launch(struct stream_state *ss, bool is_held)
{
    if (is_held || must_catch_up(ss) || !tokens_try_spend(ss->timer->tokens, ss->launch.ns))
        throttle_wait(ss, is_held);
}
