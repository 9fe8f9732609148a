/* Where a launch sleeps: for HAMi's monitor, for the GPU's queue to drain, and for its share. The open batch
 * is flushed before each sleep, so that the sleep is not timed as GPU work. */
#include <errno.h>

#include "lib/compute/stream_state.h"
#include "util/clock.h"
#include "util/math.h"

#define QUEUED_TIME_MAX (20 * MILLISECOND)
#define DRAIN_WAIT_MAX (500 * MILLISECOND) /* the queued work may itself be waiting for this launch */
#define SHARE_CHECK_PERIOD (200 * MILLISECOND)
#define PEER_CHECK_PERIOD (250 * MICROSECOND)
#define CATCH_UP_MAX SECOND /* how early a rank may use its bookings while another waits for it */

enum {
    QUEUED_UNKNOWN_MAX = 16,
    QUEUED_LAUNCHES_MAX = 4 * BATCH_LAUNCHES
};

static void wait_for_monitor(struct stream_state *ss)
{
    batch_flush(ss);
    while (!compute_monitor->may_launch())
        sleep_ns(10 * MILLISECOND);
}

/* An estimate can be far too low, so the work that is queued and not yet timed is limited. */
static bool queue_is_full(const struct stream_state *ss)
{
    const struct event_timer *timer = ss->timer;
    return (ss->launch.estimate->state == ESTIMATE_PENDING && timer->queued_batches) ||
           (ss->launch.is_timed_alone && timer->queued_batches >= QUEUED_UNKNOWN_MAX) ||
           timer->queued_launches >= QUEUED_LAUNCHES_MAX ||
           (timer->queued_batches >= 2 && timer->queued_ns >= QUEUED_TIME_MAX);
}

/* The queue is checked only between batches, so that none is cut short. */
static bool must_drain_queue(const struct stream_state *ss)
{
    return (batch_state(ss) != BATCH_OPEN || ss->launch.is_timed_alone) && queue_is_full(ss);
}

static bool queue_is_full_after_poll(const struct stream_state *ss)
{
    if (event_timer_trylock(ss->timer)) {
        event_timer_poll_inline(ss->timer);
        event_timer_unlock(ss->timer);
    }
    return queue_is_full(ss);
}

static void wait_for_queue(struct stream_state *ss)
{
    struct estimate *estimate = ss->launch.estimate;
    int64_t start = clock_ns(CLOCK_MONOTONIC), waited = 0;
    if (!queue_is_full_after_poll(ss))
        return;
    batch_flush(ss);
    do {
        int64_t queued = estimate->state == ESTIMATE_PENDING ? 0 : ss->timer->queued_ns;
        int64_t pause = min_i64(queued, QUEUED_TIME_MAX) / 4 + waited / 8 + 20 * MICROSECOND;
        sleep_ns(min_i64(pause, 10 * MILLISECOND));
        waited = clock_ns(CLOCK_MONOTONIC) - start;
    } while (queue_is_full_after_poll(ss) && waited < DRAIN_WAIT_MAX);
    /* The kernel's first launch is still running. It takes at least this long, and is not awaited again. */
    if (estimate->state == ESTIMATE_PENDING) {
        estimate->ns = waited;
        estimate->state = ESTIMATE_MEASURED_ONCE;
    }
}

/* Sleeps until booked time starts, a share changes, or another rank waits for this one. Returns the time. */
static int64_t sleep_until(struct stream_state *ss, int64_t start, int64_t now)
{
    struct tokens *tokens = ss->timer->tokens;
    const struct ledger *quota = tokens->account->levels[0].ledger;
    int64_t since = now, period = tokens->rank.has_peers ? PEER_CHECK_PERIOD : SHARE_CHECK_PERIOD;
    if (start > now)
        ss->last_throttled = start;
    uint64_t shares = tokens_shares_in_force(tokens, now);
    while (now < start - (rank_is_awaited(&tokens->rank, quota) ? CATCH_UP_MAX : 0) && shares &&
           tokens_shares_in_force(tokens, now) == shares) {
        batch_flush(ss);
        sleep_ns(min_i64(start - now, period));
        now = clock_ns(CLOCK_MONOTONIC);
    }
    tokens_note_wait(tokens, now - since);
    return now;
}

static void wait_for_share(struct stream_state *ss)
{
    struct tokens *tokens = ss->timer->tokens;
    int64_t now = clock_ns(CLOCK_MONOTONIC);
    struct quantum quantum = tokens_book(tokens, now, ss->launch.cost);
    tokens_begin_quantum(tokens, quantum, sleep_until(ss, quantum.start, now));
}

/* A rank that has used a booking early, to catch up, must not get ahead with it. The others would then do the
 * same, and none would sleep. */
void throttle_collective(struct stream_state *ss)
{
    const struct tokens *tokens = ss->timer->tokens;
    if (!tokens->rank.has_peers || tokens->quantum_start <= ss->last_launch)
        return;
    int saved_errno = errno, cancel_state;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    ss->last_launch = sleep_until(ss, tokens->quantum_start, ss->last_launch);
    pthread_setcancelstate(cancel_state, NULL);
    errno = saved_errno;
}

void throttle_launch(struct stream_state *ss, bool is_held_by_monitor)
{
    struct tokens *tokens = ss->timer->tokens;
    if (!is_held_by_monitor && !must_drain_queue(ss) && tokens_try_spend(tokens, ss->launch.cost))
        return;
    int saved_errno = errno, cancel_state;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    if (is_held_by_monitor)
        wait_for_monitor(ss);
    if (must_drain_queue(ss) && tokens_have_share(tokens))
        wait_for_queue(ss);
    ss->launch.cost = ss->launch.estimate->ns; /* it may have been measured meanwhile */
    if (!tokens_try_spend(tokens, ss->launch.cost))
        wait_for_share(ss);
    ss->last_launch = clock_ns(CLOCK_MONOTONIC);
    pthread_setcancelstate(cancel_state, NULL);
    errno = saved_errno;
}
