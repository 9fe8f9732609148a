/* The gate that every launch passes, on the program's own thread.
 *
 * A launch is paid for by its expected cost. To learn the truth, runs of launches on a stream are cut into
 * batches with an event at each end. An event goes into a stream only during a call on that stream, since at
 * any other time the stream may be destroyed or capturing. So a batch must be closed before the program stops
 * launching, which is guessed from earlier runs. If the stream runs dry first, what was paid
 * stands. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "compute/lane.h"
#include "compute/ticker.h"

#define BATCH_TIME (2 * MILLISECOND)
#define HOST_GAP (30 * MICROSECOND) /* after a longer pause, the stream may have run dry */
#define LONGEST_HOST_GAP (500 * MICROSECOND)
#define CHEAP_RUN (200 * MICROSECOND)
#define CHEAP_RUN_UNDER_SHARE (3 * MILLISECOND)
#define LONGEST_UNMEASURED (100 * MILLISECOND)
#define LONGEST_QUEUE (20 * MILLISECOND)
#define LONGEST_LOOK (500 * MILLISECOND) /* at the GPU; what we wait for may depend on this very launch */

enum {
    CHEAP_RUNS_PER_SAMPLE = 32,
    MOST_QUEUED_UNKNOWN = 16,
    MOST_QUEUED_LAUNCHES = 4 * BATCH_LAUNCHES
};

static bool is_still_busy(CUstream stream)
{
    int mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    if (cuda()->cuThreadExchangeStreamCaptureMode(&mode) != CUDA_SUCCESS)
        return false;
    CUresult status = cuda()->cuStreamQuery(stream);
    cuda()->cuThreadExchangeStreamCaptureMode(&mode);
    return status == CUDA_ERROR_NOT_READY;
}

static bool feels_its_share(const struct lane *lane)
{
    return lane->last_launch - lane->last_held_back < SECOND;
}

/* Two events are dear beside a short run, so only some of those are measured: fewer still while the share is
 * not felt, since a small error then changes nothing. */
static bool is_worth_measuring(const struct lane *lane, int64_t run_cost)
{
    return run_cost >= (feels_its_share(lane) ? CHEAP_RUN : CHEAP_RUN_UNDER_SHARE);
}

static void note_pause(struct lane *lane, int64_t now)
{
    /* After a long pause, a busy stream proves nothing: another thread may have started it again. */
    int64_t pause = now - lane->last_launch;
    if (pause <= HOST_GAP || (lane->batch && pause <= LONGEST_HOST_GAP && is_still_busy(lane->stream)))
        return;
    if (lane->batch && lane->batch->paid >= CHEAP_RUN)
        lane->batch->guesses[lane->batch->count - 1].cost->ends_runs = true;
    lane_abandon(lane);
    if (!lane->run_length)
        return;
    lane->measures_run = is_worth_measuring(lane, lane->run_cost + lane->guess.ns) ||
                         now - lane->last_measured > LONGEST_UNMEASURED || now < lane->meter->doubted_until ||
                         rand_r(&lanes->seed) % CHEAP_RUNS_PER_SAMPLE == 0;
    lane->last_run_length = lane->run_length;
    lane->run_length = 0;
    lane->run_cost = 0;
}

/* A guess can be far too low, so only so much may be queued on the strength of guesses. */
static bool is_too_far_ahead(const struct lane *lane)
{
    const struct meter *meter = lane->meter;
    return (lane->guess.cost->state == COST_BEING_MEASURED && meter->queued_batches) ||
           (lane->is_alone && meter->queued_batches >= MOST_QUEUED_UNKNOWN) ||
           meter->queued_launches >= MOST_QUEUED_LAUNCHES ||
           (meter->queued_batches >= 2 && meter->queued_ns >= LONGEST_QUEUE);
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
        int64_t pause = (queued < LONGEST_QUEUE ? queued : LONGEST_QUEUE) / 4 + waited / 8 + 20 * MICROSECOND;
        sleep_ns(pause < 10 * MILLISECOND ? pause : 10 * MILLISECOND);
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
    if ((!lane->batch || lane->is_alone) && is_too_far_ahead(lane) && budget_has_share(budget))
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

/* A capture launches nothing, and no event of ours may get into the graph. */
static bool is_capturing(CUstream stream)
{
    int status;
    return cuda()->cuStreamIsCapturing(stream, &status) != CUDA_SUCCESS || status;
}

static bool is_default(CUstream stream)
{
    return stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
}

static CUcontext context_of(CUstream stream)
{
    CUcontext context;
    if (!is_default(stream) && !is_capturing(stream) &&
        cuda()->cuStreamGetCtx(stream, &context) == CUDA_SUCCESS)
        return context;
    return cuda()->cuCtxGetCurrent(&context) == CUDA_SUCCESS ? context : NULL;
}

/* Whether the open batch is complete with one more launch of this cost. */
static bool ends_batch(const struct lane *lane, int64_t cost)
{
    return lane->batch->count + 1 == BATCH_LAUNCHES || lane->batch->paid + cost >= BATCH_TIME ||
           lane->run_length + 1 == lane->last_run_length ||
           (lane->guess.cost->ends_runs && lane->batch->paid + cost >= CHEAP_RUN);
}

/* Most launches fall in the middle of a run, where there is nothing to do but count. Such a launch puts no
 * event in the stream, so it need not ask about capture: the batch's last launch does, and then drops the
 * batch. */
static bool just_counts(struct lane *lane)
{
    if (lane->guess.cost->state != COST_KNOWN)
        return false;
    if (lane->batch) {
        int64_t now = clock_ns(CLOCK_MONOTONIC);
        if (now - lane->last_launch > HOST_GAP || ends_batch(lane, lane->guess.ns))
            return false;
        lane->last_launch = now;
    } else if (lane->last_end || lane->measures_run ||
               is_worth_measuring(lane, lane->run_cost + lane->guess.ns) ||
               clock_ns(CLOCK_MONOTONIC_COARSE) != lane->last_jiffy) {
        return false;
    } else {
        lane->last_launch += lane->guess.ns; /* the exact clock is dear, and this will do without a batch */
    }
    return budget_try_spend(lane->meter->budget, lane->guess.ns);
}

static bool prepare_launch(struct lane *lane, bool is_held)
{
    int64_t now = clock_ns(CLOCK_MONOTONIC);
    lane->last_jiffy = clock_ns(CLOCK_MONOTONIC_COARSE);
    int state = lane->guess.cost->state;
    if (is_capturing(lane->stream)) {
        lane_abandon(lane);
        return false;
    }
    note_pause(lane, now);
    lane->last_launch = now;
    if (state == COST_FREE) {
        lane_break_off(lane);
        return false;
    }
    lane->is_alone = state != COST_KNOWN;
    if (is_held || ((!lane->batch || lane->is_alone) && is_too_far_ahead(lane)) ||
        !budget_try_spend(lane->meter->budget, lane->guess.ns))
        wait_at_the_gate(lane, is_held);

    if (lane->is_alone && lane->batch)
        lane_close_batch(lane);
    lane->measures_run |= is_worth_measuring(lane, lane->run_cost + lane->guess.ns);
    if (!lane->batch && (lane->measures_run || lane->is_alone))
        lane_open_batch(lane);
    else if (lane->last_end)
        lane_abandon(lane);
    /* Settled here, where the stream is known not to be capturing. */
    lane->is_last = lane->batch && (lane->is_alone || ends_batch(lane, lane->guess.ns));
    if (state == COST_NEW)
        lane->last_launch = clock_ns(CLOCK_MONOTONIC);
    return true;
}

static void guess_launch(struct lane *lane, void *code, uint64_t shape)
{
    struct cost *cost = cost_find(&lane->meter->costs, code, shape);
    lane->code = code;
    lane->is_kernel = shape != 0;
    lane->is_alone = lane->is_last = false;
    lane->guess = (struct guess){cost, cost->ns};
}

/* A stream of the program's own belongs to one context, so the same stream again means the same lane. */
static struct lane *latest_lane(CUstream stream)
{
    struct lane *lane = lanes ? lanes->latest : NULL;
    return lane && lane_is(lane, is_default(stream) ? context_of(stream) : lane->meter->context, stream)
               ? lane
               : NULL;
}

struct lane *compute_before_launch(void *code, uint64_t shape, CUstream stream)
{
    const struct overseer *overseer = compute_overseer;
    bool is_held = overseer && !overseer->may_launch();
    struct lane *lane = latest_lane(stream);
    if (lane && !is_held) {
        guess_launch(lane, code, shape);
        if (just_counts(lane))
            return lane;
    }
    CUcontext context = compute_is_on() ? context_of(stream) : NULL;
    bool was_tried = lane != NULL;
    lane = context ? lane_find(context, stream) : NULL;
    if (!lane && (!context || is_capturing(stream) || !(lane = lane_add(context, stream))))
        return NULL;
    guess_launch(lane, code, shape);
    if (!was_tried && !is_held && just_counts(lane))
        return lane;
    return prepare_launch(lane, is_held) ? lane : NULL;
}

/* NCCL's kernels spin until their peers arrive. Charging for that would make paced ranks delay each other
 * ever more. */
static bool waits_for_peers(void *code)
{
    const char *name = NULL;
    return (cuda()->cuFuncGetName(&name, code) == CUDA_SUCCESS ||
            cuda()->cuKernelGetName(&name, code) == CUDA_SUCCESS) &&
           name && strstr(name, "nccl");
}

static void note_first_launch(struct lane *lane, int64_t now)
{
    bool is_free = lane->is_kernel && waits_for_peers(lane->code);
    lane->guess.cost->state = is_free ? COST_FREE : COST_BEING_MEASURED;
    if (is_free)
        lane_abandon(lane);
    else if (lane->batch && now - lane->last_launch > HOST_GAP)
        lane->batch->loading = now - lane->last_launch - HOST_GAP / 2;
}

void compute_after_launch(struct lane *lane, bool was_queued)
{
    struct budget *budget = lane->meter->budget;
    if (!was_queued) {
        budget->allowance += lane->guess.ns;
        return;
    }
    if (lane->is_alone && lane->guess.cost->state == COST_NEW)
        note_first_launch(lane, clock_ns(CLOCK_MONOTONIC));
    lane->run_length++;
    lane->run_cost += lane->guess.ns;
    atomic_store_explicit(&budget->last_launch, lane->last_launch, memory_order_relaxed);

    struct batch *batch = lane->batch;
    if (!batch)
        return;
    batch->guesses[batch->count++] = lane->guess;
    batch->paid += lane->guess.ns;
    /* An endless run of tiny kernels is sampled too, as if it began anew. */
    if (batch->count == BATCH_LAUNCHES && !feels_its_share(lane)) {
        lane->measures_run = false;
        lane->run_cost = 0;
    }
    if (lane->is_last)
        lane_close_batch(lane);
}

void compute_before_wait(CUstream stream)
{
    struct lane *lane = lanes ? lane_find(context_of(stream), stream) : NULL;
    if (lane && is_capturing(stream)) {
        lane_abandon(lane);
    } else if (lane) {
        note_pause(lane, clock_ns(CLOCK_MONOTONIC));
        lane_break_off(lane);
    }
}

void compute_after_fork(void)
{
    lanes_after_fork();
    meters_after_fork();
    budgets_after_fork();
    ticker_after_fork();
}
