/* The path of every launch, on the program's own thread. Start reading at compute_before_launch. All the
 * sleeping is in throttle.c.
 *
 * A launch is paid for in advance by its estimate, and timing its batch corrects the payment. An event can be
 * recorded only during the program's own call on that stream, because at any other time the stream may be
 * destroyed or capturing. So a batch must be closed before its run ends, and that end is predicted from
 * earlier runs. If the stream goes idle first, the batch is discarded and the estimates stand. */
#include <stdlib.h>
#include <string.h>

#include "lib/compute/stream_state.h"
#include "util/clock.h"
#include "util/math.h"

#define HOST_GAP (30 * MICROSECOND) /* after a longer gap between launches, the stream may be idle */
#define HOST_GAP_MAX (500 * MICROSECOND)
#define LAUNCH_LAG (8 * MICROSECOND) /* a stream still appears busy for this long after its work */
#define CHEAP_RUN (200 * MICROSECOND)
#define EXPENSIVE_RUN (3 * MILLISECOND)
#define SAMPLE_PERIOD (100 * MILLISECOND)
#define BATCH_TIME (2 * MILLISECOND)
#define CALL_TIME_MAX (100 * MICROSECOND) /* a slower launch call may just have been preempted */

enum {
    LAUNCHES_PER_SAMPLE = 128,
    SAMPLES_MAX = 32,          /* in a period */
    MISPREDICTED_ENDS_MAX = 2, /* after this many, a kernel is no longer expected to end a run */
};

/* Streams */

/* A captured launch runs nothing, and our events must not get into the graph. */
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

/* The state of the thread's previous launch, if that was on the same stream. Only a default stream can belong
 * to another context by now. */
static struct stream_state *latest_stream_state(CUstream stream)
{
    struct stream_state *ss = thread_streams ? thread_streams->latest : NULL;
    if (!ss)
        return NULL;
    return stream_state_matches(ss, is_default(stream) ? context_of(stream) : ss->timer->context, stream)
               ? ss
               : NULL;
}

/* After a closed batch this queries its end event, because a copy may have been queued behind that. */
static bool stream_is_busy(const struct stream_state *ss)
{
    int mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    if (cuda()->cuThreadExchangeStreamCaptureMode(&mode) != CUDA_SUCCESS)
        return false;
    CUresult status = batch_state(ss) == BATCH_CLOSED ? cuda()->cuEventQuery(ss->batch.last_end->handle)
                                                      : cuda()->cuStreamQuery(ss->stream);
    cuda()->cuThreadExchangeStreamCaptureMode(&mode);
    return status == CUDA_ERROR_NOT_READY;
}

/* Cost estimation */

static void estimate_launch(struct stream_state *ss, void *code, uint64_t shape)
{
    struct estimate *estimate = estimate_find(&ss->timer->estimates, code, shape);
    ss->launch.code = code;
    ss->launch.is_kernel = shape != 0;
    ss->launch.is_timed_alone = ss->launch.closes_batch = false;
    ss->launch.estimate = estimate;
    ss->launch.cost = estimate->ns;
}

static bool is_nccl_kernel(void *code)
{
    const char *name = NULL;
    return (cuda()->cuFuncGetName(&name, code) == CUDA_SUCCESS ||
            cuda()->cuKernelGetName(&name, code) == CUDA_SUCCESS) &&
           name && strstr(name, "nccl");
}

static void note_collective(struct stream_state *ss)
{
    struct tokens *tokens = ss->timer->tokens;
    rank_note_collective(&tokens->rank, tokens->account->levels[0].ledger);
}

static void classify_new_kernel(struct stream_state *ss)
{
    bool is_collective = ss->launch.is_kernel && is_nccl_kernel(ss->launch.code);
    ss->launch.estimate->state = is_collective ? ESTIMATE_COLLECTIVE : ESTIMATE_PENDING;
    if (is_collective) {
        batch_discard(ss);
        note_collective(ss);
    }
}

/* Run detection */

static bool was_throttled_recently(const struct stream_state *ss)
{
    return ss->last_launch - ss->last_throttled < SECOND;
}

/* Events cost too much for a cheap run, so it is only sampled. A run of medium cost is timed only while the
 * job is at its share, when a small error matters, and while the worker thread can keep up. */
static bool run_is_worth_timing(const struct stream_state *ss)
{
    int64_t cost = ss->run.cost + ss->launch.cost;
    return cost >= EXPENSIVE_RUN || (cost >= CHEAP_RUN && was_throttled_recently(ss) &&
                                     event_timer_can_sample(ss->timer, ss->last_launch));
}

static bool stream_may_be_idle(const struct stream_state *ss, int64_t now)
{
    return now - ss->last_launch > HOST_GAP || now > ss->batch.busy_until + LAUNCH_LAG;
}

/* After a long gap a busy stream proves nothing, because another thread may have launched on it. */
static bool run_continues(const struct stream_state *ss, int64_t now)
{
    if (batch_state(ss) == BATCH_NONE)
        return now - ss->last_launch <= HOST_GAP;
    return !stream_may_be_idle(ss, now) || (now - ss->last_launch <= HOST_GAP_MAX && stream_is_busy(ss));
}

/* Remembers the run's length and last kernel, to predict the end of the next. */
static void end_run(struct stream_state *ss, int64_t now)
{
    const struct batch *batch = ss->batch.open;
    if (batch && batch->paid >= CHEAP_RUN)
        batch->launches[batch->count - 1].estimate->ends_runs = MISPREDICTED_ENDS_MAX;
    batch_discard(ss);
    if (!ss->run.length)
        return;
    if (ss->run.is_timed) /* the fast path does not see where an untimed run ends */
        ss->run.previous_length = ss->run.length;
    ss->run.is_timed = run_is_worth_timing(ss) || now < ss->timer->underestimated_until;
    ss->run.length = 0;
    ss->run.cost = 0;
}

static void detect_end_of_run(struct stream_state *ss, int64_t now)
{
    if (!run_continues(ss, now))
        end_run(ss, now);
    else if (batch_state(ss) == BATCH_CLOSED && ss->batch.last_kernel->ends_runs > 0)
        ss->batch.last_kernel->ends_runs--;
}

/* Sampling */

/* A kernel with a low estimate may have become slower, so in each period a few consecutive launches are timed
 * singly. They begin at a random place, or they would always be the first of a run. */
static void plan_samples(struct stream_state *ss, int64_t now)
{
    uint64_t launches = ss->launch_count - ss->samples.planned_after;
    uint64_t count =
        launches / LAUNCHES_PER_SAMPLE + (uint64_t)(now - ss->samples.planned_at) / SAMPLE_PERIOD;
    ss->samples.first =
        ss->launch_count + (launches ? (uint64_t)rand_r(&thread_streams->seed) % launches : 0);
    /* The very first launch is timed, in case it is the only one of this thread or stream. */
    ss->samples.count = launches ? min_u64(count, SAMPLES_MAX) : 1;
    ss->samples.planned_after = ss->launch_count;
    ss->samples.planned_at = now;
}

static bool is_sampled(const struct stream_state *ss)
{
    return ss->launch_count - ss->samples.first < ss->samples.count;
}

/* Batching */

/* Whether this launch fills the open batch, or is predicted to end the run. */
static bool completes_batch(const struct stream_state *ss)
{
    int64_t cost = ss->batch.open->paid + ss->launch.cost;
    return ss->batch.open->count + 1 == BATCH_LAUNCHES || cost >= BATCH_TIME ||
           ss->run.length + 1 == ss->run.previous_length ||
           (ss->launch.estimate->ends_runs > 0 && cost >= CHEAP_RUN &&
            event_timer_can_sample(ss->timer, ss->last_launch));
}

static void begin_batch(struct stream_state *ss)
{
    ss->launch.found_stream_idle = batch_state(ss) == BATCH_NONE && !stream_is_busy(ss);
    batch_open(ss);
    ss->last_launch = clock_ns(CLOCK_MONOTONIC);
    if (ss->launch.found_stream_idle)
        ss->batch.busy_until = ss->last_launch;
}

/* Decides which batch the launch joins, if any, and whether it is the last in it. */
static void choose_batch(struct stream_state *ss, int64_t now)
{
    if (ss->launch.is_timed_alone && batch_state(ss) == BATCH_OPEN)
        batch_close(ss);
    ss->run.is_timed |= run_is_worth_timing(ss);
    if (now - ss->samples.planned_at >= SAMPLE_PERIOD)
        plan_samples(ss, now);
    bool must_be_timed = ss->launch.is_timed_alone || is_sampled(ss);
    if (batch_state(ss) != BATCH_OPEN && (ss->run.is_timed || must_be_timed))
        begin_batch(ss);
    else if (batch_state(ss) == BATCH_CLOSED)
        batch_discard(ss);
    ss->launch.closes_batch = batch_state(ss) == BATCH_OPEN && (must_be_timed || completes_batch(ss));
}

/* An idle GPU stamps the start event at once, and then waits for as long as the first launch call takes. A
 * graph starts before its call returns. */
static int64_t idle_time_at_start(const struct stream_state *ss)
{
    int64_t call = clock_ns(CLOCK_MONOTONIC) - ss->last_launch;
    if (ss->launch.estimate->state == ESTIMATE_NEW && call > HOST_GAP)
        return call; /* the call loaded the kernel's code */
    if (!ss->launch.found_stream_idle || !ss->launch.is_kernel || ss->timer->launches_block)
        return 0;
    return min_i64(call, CALL_TIME_MAX);
}

static void add_to_batch(struct stream_state *ss)
{
    struct batch *batch = ss->batch.open;
    batch->launches[batch->count++] = (struct launch){ss->launch.estimate, ss->launch.cost};
    batch->paid += ss->launch.cost;
    ss->batch.busy_until = max_i64(ss->batch.busy_until, ss->last_launch) + ss->launch.cost;
    /* An endless run of tiny kernels goes back to being sampled, as if it were a new run. */
    if (batch->count == BATCH_LAUNCHES && !was_throttled_recently(ss)) {
        ss->run.is_timed = false;
        ss->run.cost = 0;
    }
    if (ss->launch.closes_batch)
        batch_close(ss);
}

/* A collective is a batch of its own. Returns false if it is not timed. With no peer in the quota it is not
 * charged: that would free no GPU time, since the peers would spin while this rank sleeps. */
static bool begin_collective(struct stream_state *ss, int64_t now)
{
    batch_flush(ss);
    throttle_collective(ss);
    note_collective(ss);
    if (ss->timer->tokens->rank.has_peers && event_timer_can_sample(ss->timer, now))
        begin_batch(ss);
    if (batch_state(ss) != BATCH_OPEN)
        return false;
    ss->batch.open->is_collective = ss->launch.closes_batch = true;
    ss->launch.cost = 0;
    return true;
}

/* The launch path */

/* Most launches are in the middle of a run, and only spend tokens. They record no event, so they need not
 * check for capture: the batch's last launch does, and then discards the batch. */
static bool try_fast_path(struct stream_state *ss)
{
    if (ss->launch.estimate->state != ESTIMATE_KNOWN || is_sampled(ss))
        return false;
    if (batch_state(ss) == BATCH_OPEN) {
        int64_t now = clock_ns(CLOCK_MONOTONIC);
        if (stream_may_be_idle(ss, now) || completes_batch(ss))
            return false;
        ss->last_launch = now;
    } else if (batch_state(ss) == BATCH_CLOSED || ss->run.is_timed || run_is_worth_timing(ss) ||
               clock_ns(CLOCK_MONOTONIC_COARSE) != ss->last_coarse_time) {
        return false;
    } else {
        ss->last_launch +=
            ss->launch.cost; /* close enough outside a batch, and cheaper than the exact clock */
    }
    return tokens_try_spend(ss->timer->tokens, ss->launch.cost);
}

/* Returns false if the launch is not charged. */
static bool slow_path(struct stream_state *ss, bool is_held_by_monitor)
{
    int64_t now = clock_ns(CLOCK_MONOTONIC);
    ss->last_coarse_time = clock_ns(CLOCK_MONOTONIC_COARSE);
    int state = ss->launch.estimate->state;
    if (is_capturing(ss->stream)) {
        batch_discard(ss);
        return false;
    }
    detect_end_of_run(ss, now);
    ss->last_launch = now;
    if (state == ESTIMATE_COLLECTIVE)
        return begin_collective(ss, now);
    ss->launch.is_timed_alone = state != ESTIMATE_KNOWN;
    throttle_launch(ss, is_held_by_monitor);
    choose_batch(ss, now);
    return true;
}

struct stream_state *compute_before_launch(void *code, uint64_t shape, CUstream stream)
{
    const struct monitor_ops *monitor = compute_monitor;
    bool is_held = monitor && !monitor->may_launch();
    struct stream_state *ss = latest_stream_state(stream);
    if (ss && !is_held) {
        estimate_launch(ss, code, shape);
        if (try_fast_path(ss))
            return ss;
    }
    CUcontext context = compute_is_on() ? context_of(stream) : NULL;
    bool has_tried_fast_path = ss != NULL;
    ss = context ? stream_state_find(context, stream) : NULL;
    if (!ss && (!context || is_capturing(stream) || !(ss = stream_state_add(context, stream))))
        return NULL;
    estimate_launch(ss, code, shape);
    if (!has_tried_fast_path && !is_held && try_fast_path(ss))
        return ss;
    return slow_path(ss, is_held) ? ss : NULL;
}

void compute_after_launch(struct stream_state *ss, bool was_queued)
{
    struct tokens *tokens = ss->timer->tokens;
    if (!was_queued) {
        if (ss->launch.estimate->state == ESTIMATE_COLLECTIVE)
            batch_discard(ss);
        tokens_add(tokens, ss->launch.cost);
        return;
    }
    if (batch_state(ss) == BATCH_OPEN && !ss->batch.open->count)
        ss->batch.open->idle = idle_time_at_start(ss);
    if (ss->launch.is_timed_alone && ss->launch.estimate->state == ESTIMATE_NEW)
        classify_new_kernel(ss);
    ss->launch_count++;
    ss->run.length++;
    ss->run.cost += ss->launch.cost;
    atomic_store_explicit(&tokens->last_launch, ss->last_launch, memory_order_relaxed);
    if (batch_state(ss) == BATCH_OPEN)
        add_to_batch(ss);
}

void compute_before_wait(CUstream stream)
{
    if (stream == EVERY_STREAM) {
        context_waits++;
        return;
    }
    struct stream_state *ss = thread_streams ? stream_state_find(context_of(stream), stream) : NULL;
    if (ss && is_capturing(stream)) {
        batch_discard(ss);
    } else if (ss) {
        detect_end_of_run(ss, clock_ns(CLOCK_MONOTONIC));
        batch_flush(ss);
    }
}
