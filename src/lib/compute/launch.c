/* What every launch goes through, on the program's own thread.
 *
 * A launch is paid for by its expected cost. To learn the truth, runs of launches on a stream are cut into
 * batches with an event at each end. An event goes into a stream only during a call on that stream, since at
 * any other time the stream may be destroyed or capturing. So a batch must be closed before the program stops
 * launching, which is guessed from earlier runs. If the stream runs dry first, what was paid
 * stands. */
#include <stdlib.h>
#include <string.h>

#include "config/env.h"
#include "lib/compute/throttle.h"
#include "lib/compute/worker.h"
#include "util/clock.h"
#include "util/math.h"

#define BATCH_TIME (2 * MILLISECOND)
#define HOST_GAP (30 * MICROSECOND)  /* after a longer pause, the stream may have run dry */
#define LAUNCH_LAG (8 * MICROSECOND) /* so soon after its work is due to end, a stream still seems busy */
#define LONGEST_HOST_GAP (500 * MICROSECOND)
#define CHEAP_RUN (200 * MICROSECOND)
#define DEAR_RUN (3 * MILLISECOND)
#define SAMPLE_PERIOD (100 * MILLISECOND)
#define SLOWEST_CALL (100 * MICROSECOND) /* in a slower one, the thread may just have been preempted */

enum {
    LAUNCHES_PER_SAMPLE = 128,
    MOST_SAMPLES = 32, /* in a period */
    FALSE_ENDS_FORGIVEN = 2
};

/* A closed batch is asked about by its own end, since a copy may have been queued behind it. */
static bool is_still_busy(const struct lane *lane)
{
    int mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    if (cuda()->cuThreadExchangeStreamCaptureMode(&mode) != CUDA_SUCCESS)
        return false;
    CUresult status =
        lane->last_end ? cuda()->cuEventQuery(lane->last_end->event) : cuda()->cuStreamQuery(lane->stream);
    cuda()->cuThreadExchangeStreamCaptureMode(&mode);
    return status == CUDA_ERROR_NOT_READY;
}

static bool feels_its_share(const struct lane *lane)
{
    return lane->last_launch - lane->last_held_back < SECOND;
}

/* Two events are dear beside a short run, so those are left to the samples. So are longer ones while the
 * share is not felt, since a small error then changes nothing, and while the pacing thread has enough to
 * read. */
static bool is_worth_measuring(const struct lane *lane, int64_t run_cost)
{
    return run_cost >= DEAR_RUN || (run_cost >= CHEAP_RUN && feels_its_share(lane) &&
                                    meter_has_marks_to_spare(lane->meter, lane->last_launch));
}

/* A kernel that is thought cheap may have grown, so in each period some launches in a row are measured one by
 * one. They begin at random, or they would always be the first after the program's pause. */
static void plan_samples(struct lane *lane, int64_t now)
{
    uint64_t launches = lane->launches - lane->samples.planned_after;
    uint64_t count =
        launches / LAUNCHES_PER_SAMPLE + (uint64_t)(now - lane->samples.planned_at) / SAMPLE_PERIOD;
    lane->samples.first = lane->launches + (launches ? (uint64_t)rand_r(&lanes->seed) % launches : 0);
    /* The very first is measured, in case the thread or the stream is there for just that one. */
    lane->samples.count = launches ? min_u64(count, MOST_SAMPLES) : 1;
    lane->samples.planned_after = lane->launches;
    lane->samples.planned_at = now;
}

static bool is_sampled(const struct lane *lane)
{
    return lane->launches - lane->samples.first < lane->samples.count;
}

static bool may_have_run_dry(const struct lane *lane, int64_t now)
{
    return now - lane->last_launch > HOST_GAP || now > lane->busy_until + LAUNCH_LAG;
}

/* After a long pause, a busy stream proves nothing: another thread may have started it again. */
static bool run_goes_on(const struct lane *lane, int64_t now)
{
    if (!lane->batch && !lane->last_end)
        return now - lane->last_launch <= HOST_GAP;
    return !may_have_run_dry(lane, now) ||
           (now - lane->last_launch <= LONGEST_HOST_GAP && is_still_busy(lane));
}

static void note_pause(struct lane *lane, int64_t now)
{
    if (run_goes_on(lane, now)) {
        if (lane->last_end && lane->last_closer->ends_runs > 0)
            lane->last_closer->ends_runs--;
        return;
    }
    if (lane->batch && lane->batch->paid >= CHEAP_RUN)
        lane->batch->guesses[lane->batch->count - 1].cost->ends_runs = FALSE_ENDS_FORGIVEN;
    lane_abandon(lane);
    if (!lane->run_length)
        return;
    if (lane->measures_run) /* the ends of other runs go unseen */
        lane->last_run_length = lane->run_length;
    lane->measures_run =
        is_worth_measuring(lane, lane->run_cost + lane->guess.ns) || now < lane->meter->doubted_until;
    lane->run_length = 0;
    lane->run_cost = 0;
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
           (lane->guess.cost->ends_runs > 0 && lane->batch->paid + cost >= CHEAP_RUN &&
            meter_has_marks_to_spare(lane->meter, lane->last_launch));
}

/* Most launches fall in the middle of a run, where there is nothing to do but count. Such a launch puts no
 * event in the stream, so it need not ask about capture: the batch's last launch does, and then drops the
 * batch. */
static bool just_counts(struct lane *lane)
{
    if (lane->guess.cost->state != COST_KNOWN || is_sampled(lane))
        return false;
    if (lane->batch) {
        int64_t now = clock_ns(CLOCK_MONOTONIC);
        if (may_have_run_dry(lane, now) || ends_batch(lane, lane->guess.ns))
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

static void begin_batch(struct lane *lane)
{
    lane->meets_idle_stream = !lane->last_end && !is_still_busy(lane);
    lane_open_batch(lane);
    lane->last_launch = clock_ns(CLOCK_MONOTONIC);
    if (lane->meets_idle_stream)
        lane->busy_until = lane->last_launch;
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
    gate_pass(lane, is_held);

    if (lane->is_alone && lane->batch)
        lane_close_batch(lane);
    lane->measures_run |= is_worth_measuring(lane, lane->run_cost + lane->guess.ns);
    if (now - lane->samples.planned_at >= SAMPLE_PERIOD)
        plan_samples(lane, now);
    bool is_measured_now = lane->is_alone || is_sampled(lane);
    if (!lane->batch && (lane->measures_run || is_measured_now))
        begin_batch(lane);
    else if (lane->last_end)
        lane_abandon(lane);
    /* Settled here, where the stream is known not to be capturing. */
    lane->is_last = lane->batch && (is_measured_now || ends_batch(lane, lane->guess.ns));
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

static void note_first_launch(struct lane *lane)
{
    bool is_free = lane->is_kernel && waits_for_peers(lane->code);
    lane->guess.cost->state = is_free ? COST_FREE : COST_BEING_MEASURED;
    if (is_free)
        lane_abandon(lane);
}

static bool launches_block(void)
{
    static _Atomic int answer; /* 1 for no, 2 for yes */
    if (!answer) {
        const char *text = environment_get("CUDA_LAUNCH_BLOCKING");
        answer = text && *text && strcmp(text, "0") != 0 ? 2 : 1;
    }
    return answer == 2;
}

/* An idle GPU stamps the batch's start at once, and then waits for as long as the first launch call takes. A
 * graph begins before its call returns. */
static int64_t idle_at_start(const struct lane *lane)
{
    int64_t call = clock_ns(CLOCK_MONOTONIC) - lane->last_launch;
    if (lane->guess.cost->state == COST_NEW && call > HOST_GAP)
        return call; /* it has loaded the code */
    if (!lane->meets_idle_stream || !lane->is_kernel || launches_block())
        return 0;
    return min_i64(call, SLOWEST_CALL);
}

void compute_after_launch(struct lane *lane, bool was_queued)
{
    struct budget *budget = lane->meter->budget;
    if (!was_queued) {
        budget->allowance += lane->guess.ns;
        return;
    }
    if (lane->batch && !lane->batch->count)
        lane->batch->idle = idle_at_start(lane);
    if (lane->is_alone && lane->guess.cost->state == COST_NEW)
        note_first_launch(lane);
    lane->launches++;
    lane->run_length++;
    lane->run_cost += lane->guess.ns;
    atomic_store_explicit(&budget->last_launch, lane->last_launch, memory_order_relaxed);

    struct batch *batch = lane->batch;
    if (!batch)
        return;
    batch->guesses[batch->count++] = lane->guess;
    batch->paid += lane->guess.ns;
    lane->busy_until = max_i64(lane->busy_until, lane->last_launch) + lane->guess.ns;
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
