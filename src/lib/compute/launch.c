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
#include "util/clock.h"
#include "util/math.h"

#define BATCH_TIME (2 * MILLISECOND)
#define HOST_GAP (30 * MICROSECOND)  /* after a longer pause, the stream may have run dry */
#define LAUNCH_LAG (8 * MICROSECOND) /* so soon after its work is due to end, a stream still seems busy */
#define HOST_GAP_MAX (500 * MICROSECOND)
#define CHEAP_RUN (200 * MICROSECOND)
#define EXPENSIVE_RUN (3 * MILLISECOND)
#define SAMPLE_PERIOD (100 * MILLISECOND)
#define CALL_TIME_MAX (100 * MICROSECOND) /* in a slower one, the thread may just have been preempted */

enum {
    LAUNCHES_PER_SAMPLE = 128,
    SAMPLES_MAX = 32, /* in a period */
    FALSE_ENDS_FORGIVEN = 2
};

/* A closed batch is asked about by its own end, since a copy may have been queued behind it. */
static bool is_still_busy(const struct stream_state *ss)
{
    int mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    if (cuda()->cuThreadExchangeStreamCaptureMode(&mode) != CUDA_SUCCESS)
        return false;
    CUresult status =
        ss->last_end ? cuda()->cuEventQuery(ss->last_end->handle) : cuda()->cuStreamQuery(ss->stream);
    cuda()->cuThreadExchangeStreamCaptureMode(&mode);
    return status == CUDA_ERROR_NOT_READY;
}

static bool feels_its_share(const struct stream_state *ss)
{
    return ss->last_launch - ss->last_held_back < SECOND;
}

/* Two events are dear beside a short run, so those are left to the samples. So are longer ones while the
 * share is not felt, since a small error then changes nothing, and while the pacing thread has enough to
 * read. */
static bool is_worth_measuring(const struct stream_state *ss, int64_t run_cost)
{
    return run_cost >= EXPENSIVE_RUN || (run_cost >= CHEAP_RUN && feels_its_share(ss) &&
                                         event_timer_can_sample(ss->timer, ss->last_launch));
}

/* A kernel that is thought cheap may have grown, so in each period some launches in a row are measured one by
 * one. They begin at random, or they would always be the first after the program's pause. */
static void plan_samples(struct stream_state *ss, int64_t now)
{
    uint64_t launches = ss->launches - ss->samples.planned_after;
    uint64_t count =
        launches / LAUNCHES_PER_SAMPLE + (uint64_t)(now - ss->samples.planned_at) / SAMPLE_PERIOD;
    ss->samples.first = ss->launches + (launches ? (uint64_t)rand_r(&thread_streams->seed) % launches : 0);
    /* The very first is measured, in case the thread or the stream is there for just that one. */
    ss->samples.count = launches ? min_u64(count, SAMPLES_MAX) : 1;
    ss->samples.planned_after = ss->launches;
    ss->samples.planned_at = now;
}

static bool is_sampled(const struct stream_state *ss)
{
    return ss->launches - ss->samples.first < ss->samples.count;
}

static bool may_have_run_dry(const struct stream_state *ss, int64_t now)
{
    return now - ss->last_launch > HOST_GAP || now > ss->busy_until + LAUNCH_LAG;
}

/* After a long pause, a busy stream proves nothing: another thread may have started it again. */
static bool run_goes_on(const struct stream_state *ss, int64_t now)
{
    if (!ss->batch && !ss->last_end)
        return now - ss->last_launch <= HOST_GAP;
    return !may_have_run_dry(ss, now) || (now - ss->last_launch <= HOST_GAP_MAX && is_still_busy(ss));
}

static void note_pause(struct stream_state *ss, int64_t now)
{
    if (run_goes_on(ss, now)) {
        if (ss->last_end && ss->last_closer->ends_runs > 0)
            ss->last_closer->ends_runs--;
        return;
    }
    if (ss->batch && ss->batch->paid >= CHEAP_RUN)
        ss->batch->launches[ss->batch->count - 1].estimate->ends_runs = FALSE_ENDS_FORGIVEN;
    batch_discard(ss);
    if (!ss->run_length)
        return;
    if (ss->measures_run) /* the ends of other runs go unseen */
        ss->last_run_length = ss->run_length;
    ss->measures_run =
        is_worth_measuring(ss, ss->run_cost + ss->launch.ns) || now < ss->timer->underestimated_until;
    ss->run_length = 0;
    ss->run_cost = 0;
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
static bool ends_batch(const struct stream_state *ss, int64_t cost)
{
    return ss->batch->count + 1 == BATCH_LAUNCHES || ss->batch->paid + cost >= BATCH_TIME ||
           ss->run_length + 1 == ss->last_run_length ||
           (ss->launch.estimate->ends_runs > 0 && ss->batch->paid + cost >= CHEAP_RUN &&
            event_timer_can_sample(ss->timer, ss->last_launch));
}

/* Most launches fall in the middle of a run, where there is nothing to do but count. Such a launch puts no
 * event in the stream, so it need not ask about capture: the batch's last launch does, and then drops the
 * batch. */
static bool just_counts(struct stream_state *ss)
{
    if (ss->launch.estimate->state != ESTIMATE_KNOWN || is_sampled(ss))
        return false;
    if (ss->batch) {
        int64_t now = clock_ns(CLOCK_MONOTONIC);
        if (may_have_run_dry(ss, now) || ends_batch(ss, ss->launch.ns))
            return false;
        ss->last_launch = now;
    } else if (ss->last_end || ss->measures_run || is_worth_measuring(ss, ss->run_cost + ss->launch.ns) ||
               clock_ns(CLOCK_MONOTONIC_COARSE) != ss->last_jiffy) {
        return false;
    } else {
        ss->last_launch += ss->launch.ns; /* the exact clock is dear, and this will do without a batch */
    }
    return tokens_try_spend(ss->timer->tokens, ss->launch.ns);
}

static void begin_batch(struct stream_state *ss)
{
    ss->meets_idle_stream = !ss->last_end && !is_still_busy(ss);
    batch_open(ss);
    ss->last_launch = clock_ns(CLOCK_MONOTONIC);
    if (ss->meets_idle_stream)
        ss->busy_until = ss->last_launch;
}

static bool prepare_launch(struct stream_state *ss, bool is_held)
{
    int64_t now = clock_ns(CLOCK_MONOTONIC);
    ss->last_jiffy = clock_ns(CLOCK_MONOTONIC_COARSE);
    int state = ss->launch.estimate->state;
    if (is_capturing(ss->stream)) {
        batch_discard(ss);
        return false;
    }
    note_pause(ss, now);
    ss->last_launch = now;
    if (state == ESTIMATE_EXEMPT) {
        batch_flush(ss);
        return false;
    }
    ss->is_alone = state != ESTIMATE_KNOWN;
    throttle_launch(ss, is_held);

    if (ss->is_alone && ss->batch)
        batch_close(ss);
    ss->measures_run |= is_worth_measuring(ss, ss->run_cost + ss->launch.ns);
    if (now - ss->samples.planned_at >= SAMPLE_PERIOD)
        plan_samples(ss, now);
    bool is_measured_now = ss->is_alone || is_sampled(ss);
    if (!ss->batch && (ss->measures_run || is_measured_now))
        begin_batch(ss);
    else if (ss->last_end)
        batch_discard(ss);
    /* Settled here, where the stream is known not to be capturing. */
    ss->is_last = ss->batch && (is_measured_now || ends_batch(ss, ss->launch.ns));
    return true;
}

static void estimate_launch(struct stream_state *ss, void *code, uint64_t shape)
{
    struct estimate *cost = estimate_find(&ss->timer->estimates, code, shape);
    ss->code = code;
    ss->is_kernel = shape != 0;
    ss->is_alone = ss->is_last = false;
    ss->launch = (struct launch){cost, cost->ns};
}

/* A stream of the program's own belongs to one context, so the same stream again means the same lane. */
static struct stream_state *latest_stream_state(CUstream stream)
{
    struct stream_state *ss = thread_streams ? thread_streams->latest : NULL;
    return ss && stream_state_matches(ss, is_default(stream) ? context_of(stream) : ss->timer->context,
                                      stream)
               ? ss
               : NULL;
}

struct stream_state *compute_before_launch(void *code, uint64_t shape, CUstream stream)
{
    const struct monitor_ops *monitor = compute_monitor;
    bool is_held = monitor && !monitor->may_launch();
    struct stream_state *ss = latest_stream_state(stream);
    if (ss && !is_held) {
        estimate_launch(ss, code, shape);
        if (just_counts(ss))
            return ss;
    }
    CUcontext context = compute_is_on() ? context_of(stream) : NULL;
    bool was_tried = ss != NULL;
    ss = context ? stream_state_find(context, stream) : NULL;
    if (!ss && (!context || is_capturing(stream) || !(ss = stream_state_add(context, stream))))
        return NULL;
    estimate_launch(ss, code, shape);
    if (!was_tried && !is_held && just_counts(ss))
        return ss;
    return prepare_launch(ss, is_held) ? ss : NULL;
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

static void note_first_launch(struct stream_state *ss)
{
    bool is_free = ss->is_kernel && waits_for_peers(ss->code);
    ss->launch.estimate->state = is_free ? ESTIMATE_EXEMPT : ESTIMATE_PENDING;
    if (is_free)
        batch_discard(ss);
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
static int64_t idle_at_start(const struct stream_state *ss)
{
    int64_t call = clock_ns(CLOCK_MONOTONIC) - ss->last_launch;
    if (ss->launch.estimate->state == ESTIMATE_NEW && call > HOST_GAP)
        return call; /* it has loaded the code */
    if (!ss->meets_idle_stream || !ss->is_kernel || launches_block())
        return 0;
    return min_i64(call, CALL_TIME_MAX);
}

void compute_after_launch(struct stream_state *ss, bool was_queued)
{
    struct tokens *tokens = ss->timer->tokens;
    if (!was_queued) {
        tokens->balance += ss->launch.ns;
        return;
    }
    if (ss->batch && !ss->batch->count)
        ss->batch->idle = idle_at_start(ss);
    if (ss->is_alone && ss->launch.estimate->state == ESTIMATE_NEW)
        note_first_launch(ss);
    ss->launches++;
    ss->run_length++;
    ss->run_cost += ss->launch.ns;
    atomic_store_explicit(&tokens->last_launch, ss->last_launch, memory_order_relaxed);

    struct batch *batch = ss->batch;
    if (!batch)
        return;
    batch->launches[batch->count++] = ss->launch;
    batch->paid += ss->launch.ns;
    ss->busy_until = max_i64(ss->busy_until, ss->last_launch) + ss->launch.ns;
    /* An endless run of tiny kernels is sampled too, as if it began anew. */
    if (batch->count == BATCH_LAUNCHES && !feels_its_share(ss)) {
        ss->measures_run = false;
        ss->run_cost = 0;
    }
    if (ss->is_last)
        batch_close(ss);
}

void compute_before_wait(CUstream stream)
{
    struct stream_state *ss = thread_streams ? stream_state_find(context_of(stream), stream) : NULL;
    if (ss && is_capturing(stream)) {
        batch_discard(ss);
    } else if (ss) {
        note_pause(ss, clock_ns(CLOCK_MONOTONIC));
        batch_flush(ss);
    }
}
