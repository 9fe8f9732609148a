#include "lib/compute/throttle.h"

#include <errno.h>

#include "util/clock.h"
#include "util/math.h"

#define LONGEST_QUEUE (20 * MILLISECOND)
#define LONGEST_LOOK (500 * MILLISECOND) /* at the GPU; what we wait for may depend on this very launch */

enum {
    MOST_QUEUED_UNKNOWN = 16,
    MOST_QUEUED_LAUNCHES = 4 * BATCH_LAUNCHES
};

/* A guess can be far too low, so only so much may be queued on the strength of guesses. */
static bool is_too_far_ahead(const struct lane *lane)
{
    const struct meter *meter = lane->meter;
    return (lane->guess.cost->state == COST_BEING_MEASURED && meter->queued_batches) ||
           (lane->is_alone && meter->queued_batches >= MOST_QUEUED_UNKNOWN) ||
           meter->queued_launches >= MOST_QUEUED_LAUNCHES ||
           (meter->queued_batches >= 2 && meter->queued_ns >= LONGEST_QUEUE);
}

/* Only where a batch begins, so that none is cut short for it. */
static bool must_catch_up(const struct lane *lane)
{
    return (!lane->batch || lane->is_alone) && is_too_far_ahead(lane);
}

static bool is_still_too_far_ahead(const struct lane *lane)
{
    if (meter_try_claim(lane->meter)) {
        meter_collect_here(lane->meter);
        meter_unclaim(lane->meter);
    }
    return is_too_far_ahead(lane);
}

static void let_the_gpu_catch_up(struct lane *lane)
{
    struct cost *cost = lane->guess.cost;
    int64_t start = clock_ns(CLOCK_MONOTONIC), waited = 0;
    if (!is_still_too_far_ahead(lane))
        return;
    lane_break_off(lane);
    do {
        int64_t queued = cost->state == COST_BEING_MEASURED ? 0 : lane->meter->queued_ns;
        int64_t pause = min_i64(queued, LONGEST_QUEUE) / 4 + waited / 8 + 20 * MICROSECOND;
        sleep_ns(min_i64(pause, 10 * MILLISECOND));
        waited = clock_ns(CLOCK_MONOTONIC) - start;
    } while (is_still_too_far_ahead(lane) && waited < LONGEST_LOOK);
    /* It has taken at least this long, and is not waited for again. */
    if (cost->state == COST_BEING_MEASURED) {
        cost->ns = waited;
        cost->state = COST_MEASURED_ONCE;
    }
}

static void wait_at_the_gate(struct lane *lane, bool is_held)
{
    struct budget *budget = lane->meter->budget;
    int saved_errno = errno, cancel_state;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    if (is_held)
        lane_break_off(lane);
    while (is_held && !compute_overseer->may_launch())
        sleep_ns(10 * MILLISECOND);
    if (must_catch_up(lane) && budget_has_share(budget))
        let_the_gpu_catch_up(lane);
    lane->guess.ns = lane->guess.cost->ns;
    if (!budget_try_spend(budget, lane->guess.ns)) {
        int64_t now = clock_ns(CLOCK_MONOTONIC);
        struct turn turn = budget_book(budget, now, lane->guess.ns);
        if (turn.start > now) {
            lane_break_off(lane);
            lane->last_held_back = turn.start;
        }
        budget_begin_turn(budget, now, turn);
    }
    lane->last_launch = clock_ns(CLOCK_MONOTONIC);
    pthread_setcancelstate(cancel_state, NULL);
    errno = saved_errno;
}

void gate_pass(struct lane *lane, bool is_held)
{
    if (is_held || must_catch_up(lane) || !budget_try_spend(lane->meter->budget, lane->guess.ns))
        wait_at_the_gate(lane, is_held);
}
