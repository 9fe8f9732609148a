/* The gate that every launch passes, on the program's own thread.
 *
 * A launch is paid for by its expected cost. To learn the truth, runs of launches on a stream are cut into
 * batches with an event at each end. An event goes into a stream only during a call on that stream, since at
 * any other time the stream may be destroyed or capturing. So a batch must be closed before the program stops
 * launching, which is guessed from the length of the last run. If the stream runs dry first, what was paid
 * stands. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "compute/meter.h"
#include "compute/ticker.h"

#define BATCH_TIME MILLISECOND
#define HOST_GAP (30 * MICROSECOND) /* after a longer pause, the stream may have run dry */
#define LONGEST_HOST_GAP (500 * MICROSECOND)
#define CHEAP_RUN (200 * MICROSECOND)
#define CHEAP_RUN_UNDER_SHARE (1500 * MICROSECOND)
#define LONGEST_UNMEASURED (100 * MILLISECOND)
#define LONGEST_QUEUE (20 * MILLISECOND)
#define LONGEST_LOOK (500 * MILLISECOND) /* at the GPU; what we wait for may depend on this very launch */

enum {
    LANES = 16,
    CHEAP_RUNS_PER_SAMPLE = 32,
    MOST_QUEUED_LAUNCHES = 4 * BATCH_LAUNCHES
};

/* One thread's launches on one stream. */
struct lane {
    struct meter *meter;
    unsigned life;
    CUstream stream;
    int64_t last_launch, last_measured, last_held_back;

    struct batch *batch;   /* open: it has a start and no end */
    struct mark *last_end; /* of the batch just closed, while the next can start from it */
    unsigned run_length, last_run_length;
    int64_t run_cost;
    bool measures_run;

    /* The launch in progress. */
    void *code;
    bool is_kernel, is_alone;
    struct guess guess;
};

struct lanes {
    struct lane all[LANES];
    struct lane *latest;
    unsigned seed;
};

static _Thread_local struct lanes *lanes __attribute__((tls_model("initial-exec")));
static pthread_key_t lanes_key;

static void abandon(struct lane *lane)
{
    if (lane->batch)
        meter_release_mark(lane->meter, lane->batch->start);
    meter_release_mark(lane->meter, lane->last_end);
    free(lane->batch);
    lane->batch = NULL;
    lane->last_end = NULL;
}

static void free_lanes(void *ended)
{
    for (int i = 0; i < LANES; i++)
        abandon(&((struct lanes *)ended)->all[i]);
    free(ended);
    lanes = NULL;
}

static void make_key(void)
{
    pthread_key_create(&lanes_key, free_lanes);
}

static bool lane_is(const struct lane *lane, CUcontext context, CUstream stream)
{
    return lane->stream == stream && lane->meter && context && lane->meter->context == context &&
           lane->meter->life == lane->life;
}

static struct lane *find_lane(CUcontext context, CUstream stream)
{
    if (lanes && lane_is(lanes->latest, context, stream))
        return lanes->latest;
    for (int i = 0; lanes && i < LANES; i++)
        if (lane_is(&lanes->all[i], context, stream))
            return lanes->latest = &lanes->all[i];
    return NULL;
}

static struct lane *add_lane(CUcontext context, CUstream stream)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    struct meter *meter = meter_for(context);
    if (!meter || !meter->budget)
        return NULL;
    if (!lanes) {
        if (!(lanes = calloc(1, sizeof *lanes)))
            return NULL;
        pthread_once(&once, make_key);
        pthread_setspecific(lanes_key, lanes);
        lanes->seed = (unsigned)clock_ns(CLOCK_MONOTONIC);
    }
    ticker_start();
    struct lane *oldest = lanes->all;
    for (int i = 1; i < LANES; i++)
        if (lanes->all[i].last_launch < oldest->last_launch)
            oldest = &lanes->all[i];
    abandon(oldest);
    /* Its first launch is measured, in case the thread or the stream is there for just that one. */
    *oldest = (struct lane){.meter = meter, .life = meter->life, .stream = stream, .run_length = 1};
    return lanes->latest = oldest;
}

static void close_batch(struct lane *lane)
{
    struct batch *batch = lane->batch;
    if (!batch || !batch->count || !(batch->end = meter_mark(lane->meter, lane->stream))) {
        abandon(lane);
        return;
    }
    batch->end->references++;
    lane->last_end = batch->end;
    lane->batch = NULL;
    if (!lane->is_alone)
        lane->last_measured = lane->last_launch;
    meter_hand_in(lane->meter, batch);
}

static void open_batch(struct lane *lane)
{
    struct mark *start = lane->last_end ? lane->last_end : meter_mark(lane->meter, lane->stream);
    lane->last_end = NULL;
    struct batch *batch = lane->batch = start ? malloc(sizeof *batch) : NULL;
    if (!batch) {
        meter_release_mark(lane->meter, start);
        return;
    }
    batch->stream = lane->stream;
    batch->start = start;
    batch->paid = batch->loading = 0;
    batch->count = 0;
}

/* Closes the batch so that what follows, a sleep or a wait, is in no batch. */
static void break_off(struct lane *lane)
{
    close_batch(lane);
    abandon(lane);
}

static bool is_still_busy(CUstream stream)
{
    int mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    if (cuda()->cuThreadExchangeStreamCaptureMode(&mode) != CUDA_SUCCESS)
        return false;
    CUresult status = cuda()->cuStreamQuery(stream);
    cuda()->cuThreadExchangeStreamCaptureMode(&mode);
    return status == CUDA_ERROR_NOT_READY;
}

/* Two events are dear beside a short run, so only some of those are measured: fewer still while the share is
 * not felt, since a small error then changes nothing. */
static bool is_worth_measuring(const struct lane *lane, int64_t run_cost)
{
    return run_cost >=
           (lane->last_launch - lane->last_held_back < SECOND ? CHEAP_RUN : CHEAP_RUN_UNDER_SHARE);
}

static void note_pause(struct lane *lane, int64_t now)
{
    /* After a long pause, a busy stream proves nothing: another thread may have started it again. */
    int64_t pause = now - lane->last_launch;
    if (pause <= HOST_GAP || (lane->batch && pause <= LONGEST_HOST_GAP && is_still_busy(lane->stream)))
        return;
    abandon(lane);
    if (!lane->run_length)
        return;
    lane->measures_run = is_worth_measuring(lane, lane->run_cost) ||
                         now - lane->last_measured > LONGEST_UNMEASURED ||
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
    break_off(lane);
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
        break_off(lane);
    while (is_held && !compute_overseer->may_launch())
        sleep_ns(10 * MILLISECOND);
    if ((!lane->batch || lane->is_alone) && is_too_far_ahead(lane) && budget_has_share(budget))
        let_the_gpu_catch_up(lane);
    lane->guess.ns = lane->guess.cost->ns;
    if (!budget_try_spend(budget, lane->guess.ns)) {
        int64_t now = clock_ns(CLOCK_MONOTONIC);
        struct turn turn = budget_book(budget, now, lane->guess.ns);
        if (turn.start > now) {
            break_off(lane);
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

static CUcontext current_context(void)
{
    CUcontext context;
    return cuda()->cuCtxGetCurrent(&context) == CUDA_SUCCESS ? context : NULL;
}

/* Whether the open batch is complete with one more launch of this cost. */
static bool ends_batch(const struct lane *lane, int64_t cost)
{
    return lane->batch->count + 1 == BATCH_LAUNCHES || lane->batch->paid + cost >= BATCH_TIME ||
           lane->run_length + 1 == lane->last_run_length;
}

/* Most launches fall in the middle of a run, where there is nothing to do but count. Such a launch puts no
 * event in the stream, so it need not ask about capture: the batch's last launch does, and then drops the
 * batch. */
static bool just_counts(const struct lane *lane, const struct cost *cost, int64_t now)
{
    bool needs_no_event = lane->batch ? !ends_batch(lane, lane->guess.ns)
                                      : !lane->last_end && !lane->measures_run &&
                                            !is_worth_measuring(lane, lane->run_cost + lane->guess.ns);
    return needs_no_event && now - lane->last_launch <= HOST_GAP && cost->state == COST_KNOWN &&
           budget_try_spend(lane->meter->budget, lane->guess.ns);
}

static bool prepare_launch(struct lane *lane, int64_t now, bool is_held)
{
    int state = lane->guess.cost->state;
    if (is_capturing(lane->stream)) {
        abandon(lane);
        return false;
    }
    note_pause(lane, now);
    lane->last_launch = now;
    if (state == COST_FREE) {
        break_off(lane);
        return false;
    }
    lane->is_alone = state != COST_KNOWN;
    if (is_held || ((!lane->batch || lane->is_alone) && is_too_far_ahead(lane)) ||
        !budget_try_spend(lane->meter->budget, lane->guess.ns))
        wait_at_the_gate(lane, is_held);

    if (lane->is_alone && lane->batch)
        close_batch(lane);
    lane->measures_run |= is_worth_measuring(lane, lane->run_cost + lane->guess.ns);
    if (!lane->batch && (lane->measures_run || lane->is_alone))
        open_batch(lane);
    else if (lane->last_end)
        abandon(lane);
    if (state == COST_NEW)
        lane->last_launch = clock_ns(CLOCK_MONOTONIC);
    return true;
}

struct lane *compute_before_launch(void *code, uint64_t shape, CUstream stream)
{
    CUcontext context = compute_is_on() ? current_context() : NULL;
    struct lane *lane = context ? find_lane(context, stream) : NULL;
    if (!lane && (!context || is_capturing(stream) || !(lane = add_lane(context, stream))))
        return NULL;
    int64_t now = clock_ns(CLOCK_MONOTONIC);
    struct cost *cost = cost_find(&lane->meter->costs, code, shape);
    lane->code = code;
    lane->is_kernel = shape != 0;
    lane->guess = (struct guess){cost, cost->ns};
    const struct overseer *overseer = compute_overseer;
    bool is_held = overseer && !overseer->may_launch();
    if (is_held || !just_counts(lane, cost, now))
        return prepare_launch(lane, now, is_held) ? lane : NULL;
    lane->is_alone = false;
    lane->last_launch = now;
    return lane;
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
        abandon(lane);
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
    bool is_last = lane->batch && (lane->is_alone || ends_batch(lane, lane->guess.ns));
    lane->run_length++;
    lane->run_cost += lane->guess.ns;
    atomic_store_explicit(&budget->last_launch, lane->last_launch, memory_order_relaxed);

    struct batch *batch = lane->batch;
    if (!batch)
        return;
    batch->guesses[batch->count++] = lane->guess;
    batch->paid += lane->guess.ns;
    if (is_last)
        close_batch(lane);
}

void compute_before_wait(CUstream stream)
{
    struct lane *lane = lanes ? find_lane(current_context(), stream) : NULL;
    if (lane && is_capturing(stream)) {
        abandon(lane);
    } else if (lane) {
        note_pause(lane, clock_ns(CLOCK_MONOTONIC));
        break_off(lane);
    }
}

void compute_after_fork(void)
{
    if (lanes)
        pthread_setspecific(lanes_key, NULL);
    lanes = NULL;
    meters_after_fork();
    budgets_after_fork();
    ticker_after_fork();
}
