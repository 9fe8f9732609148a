#include "lib/compute/event_timer.h"

#include <stdlib.h>
#include <string.h>

#include "config/env.h"
#include "util/clock.h"
#include "util/math.h"

/* Reading an event takes about 4 µs of CPU time, and a batch has up to two, so batches are rate-limited. The
 * limit applies to groups of batches, or it could skip the same part of the program's loop every time. */
#define SAMPLE_LIMIT_PERIOD (32 * MILLISECOND)

#define NOISY_BATCH_MAX (20 * MILLISECOND) /* a longer batch spans enough time slices to average them out */
#define OVERLAP_TIMEOUT (100 * MILLISECOND)
#define BUSY_AFTER_LAUNCH (10 * MILLISECOND) /* cheap launches are in no batch */
#define COLLECTIVE_ALLOWANCE_MAX SECOND
#define EVENT_GPU_TIME (2 * MICROSECOND) /* our own overhead, which is not charged */

enum {
    SAMPLE_LIMIT_BATCHES = 32,
    DEFAULT_CONNECTIONS = 8,
    HIGHEST_PRIORITY = -100, /* CUDA clamps it */
    STALLED_MAX = 16,
};

_Atomic unsigned context_waits;
static struct event_timer *_Atomic all_timers;

struct event_timer *event_timer_list(void)
{
    return all_timers;
}

static struct event_timer *find(CUcontext context)
{
    struct event_timer *timer = all_timers;
    while (timer && timer->context != context)
        timer = timer->next;
    return timer;
}

bool compute_is_busy(const struct gpu *gpu)
{
    int64_t now = clock_ns(CLOCK_MONOTONIC);
    for (const struct event_timer *timer = all_timers; timer; timer = timer->next) {
        const struct tokens *tokens = timer->context ? timer->tokens : NULL;
        if (tokens && tokens->account->gpu == gpu &&
            (timer->queued_batches || now - tokens->last_launch < BUSY_AFTER_LAUNCH))
            return true;
    }
    return false;
}

/* A launch may go to a stream of a context that is not current. Returns whether the context was pushed. */
static bool push_context(CUcontext context)
{
    CUcontext current;
    return cuda()->cuCtxGetCurrent(&current) == CUDA_SUCCESS && current != context &&
           cuda()->cuCtxPushCurrent_v2(context) == CUDA_SUCCESS;
}

static void pop_context(bool was_pushed)
{
    CUcontext popped;
    if (was_pushed)
        cuda()->cuCtxPopCurrent_v2(&popped);
}

/* Called on the program's thread: on the worker thread, getenv would race with the program's setenv. */
static void read_cuda_variables(struct event_timer *timer)
{
    const char *text = environment_get("CUDA_DEVICE_MAX_CONNECTIONS");
    long connections = text ? strtol(text, NULL, 10) : 0;
    timer->hardware_queues = connections >= 1 && connections <= 32 ? (int)connections : DEFAULT_CONNECTIONS;
    text = environment_get("CUDA_LAUNCH_BLOCKING");
    timer->launches_block = text && *text && strcmp(text, "0") != 0;
}

struct event_timer *event_timer_for(CUcontext context)
{
    struct event_timer *timer = find(context);
    if (timer)
        return timer;
    uint8_t uuid[16];
    CUcontext current;
    bool was_pushed = push_context(context), is_known = cuda_current_gpu(&current, uuid);
    pop_context(was_pushed);
    if (!is_known)
        return NULL;
    struct tokens *tokens = tokens_for(uuid);
    runtime_lock();
    if (!(timer = find(context)) && !(timer = find(NULL)) && (timer = calloc(1, sizeof *timer))) {
        pthread_mutex_init(&timer->list_lock, NULL);
        timer->next = all_timers;
        all_timers = timer;
    }
    if (timer && !timer->context) {
        read_cuda_variables(timer);
        timer->tokens = tokens;
        timer->context = context;
    }
    runtime_unlock();
    return timer;
}

/* The event pool */

static struct event *event_take(struct event_timer *timer)
{
    pthread_mutex_lock(&timer->list_lock);
    struct event *event = timer->free_events;
    if (event)
        timer->free_events = event->next;
    pthread_mutex_unlock(&timer->list_lock);
    if (event || !(event = calloc(1, sizeof *event)))
        return event;
    event->generation = timer->generation;
    bool was_pushed = push_context(timer->context);
    CUresult status = cuda()->cuEventCreate(&event->handle, 0);
    pop_context(was_pushed);
    if (status == CUDA_SUCCESS)
        return event;
    free(event);
    return NULL;
}

struct event *event_record(struct event_timer *timer, CUstream stream)
{
    struct event *event = event_take(timer);
    if (!event)
        return NULL;
    event->references = 1;
    event->context_waits = context_waits;
    event->has_time = false;
    if (cuda()->cuEventRecord(event->handle, stream) == CUDA_SUCCESS)
        return event;
    event_release(timer, event);
    return NULL;
}

void event_release(struct event_timer *timer, struct event *event)
{
    if (!event || --event->references > 0)
        return;
    pthread_mutex_lock(&timer->list_lock);
    if (event->generation == timer->generation) {
        event->next = timer->free_events;
        timer->free_events = event;
    } else {
        free(event);
    }
    pthread_mutex_unlock(&timer->list_lock);
}

/* The queue of batches */

static void count_toward_sample_limit(struct event_timer *timer, int64_t now)
{
    int64_t began = timer->sample_limit_until;
    if (began <= now && ++timer->batch_count % SAMPLE_LIMIT_BATCHES == 0)
        timer->sample_limit_until = max_i64(began + SAMPLE_LIMIT_PERIOD, now);
}

void event_timer_submit(struct event_timer *timer, struct batch *batch, int64_t now)
{
    count_toward_sample_limit(timer, now);
    timer->queued_ns += batch->paid;
    timer->queued_launches += (int)batch->count;
    timer->queued_batches++;
    timer->recent_streams |= UINT64_C(1) << ((uintptr_t)batch->stream * UINT64_C(0x9E3779B97F4A7C15) >> 58);
    pthread_mutex_lock(&timer->list_lock);
    batch->next = timer->submitted;
    timer->submitted = batch;
    pthread_mutex_unlock(&timer->list_lock);
}

static void take_submitted(struct event_timer *timer)
{
    pthread_mutex_lock(&timer->list_lock);
    struct batch *newest = timer->submitted;
    timer->submitted = NULL;
    pthread_mutex_unlock(&timer->list_lock);
    struct batch **end = &timer->running;
    while (newest && *end)
        end = &(*end)->next;
    while (newest) {
        struct batch *batch = newest;
        newest = batch->next;
        batch->next = *end;
        *end = batch;
    }
}

static void batch_retire(struct event_timer *timer, struct batch *batch)
{
    timer->queued_ns -= batch->paid;
    timer->queued_launches -= (int)batch->count;
    timer->queued_batches--;
    event_release(timer, batch->start);
    event_release(timer, batch->end);
    free(batch);
}

bool event_timer_trylock(struct event_timer *timer)
{
    return !atomic_exchange(&timer->is_locked, true);
}

void event_timer_unlock(struct event_timer *timer)
{
    timer->is_locked = false;
}

/* Polling */

/* Returns CUDA_ERROR_NOT_READY until the GPU has reached the event. */
static CUresult read_timestamp(struct event_timer *timer, struct event *event)
{
    float milliseconds = 0;
    if (event->has_time)
        return CUDA_SUCCESS;
    CUresult status = timer->origin
                          ? cuda()->cuEventElapsedTime(&milliseconds, timer->origin->handle, event->handle)
                          : cuda()->cuEventQuery(event->handle);
    if (status != CUDA_SUCCESS)
        return status;
    event->time = (timer->origin ? timer->origin->time : 0) + (int64_t)((double)milliseconds * MILLISECOND);
    event->has_time = true;
    if (!timer->origin || milliseconds > 1000) {
        event->references++;
        event_release(timer, timer->origin);
        timer->origin = event;
    }
    return CUDA_SUCCESS;
}

/* Streams share a few hardware queues. A probe that queues behind our own work would look like
 * a neighbour. */
static bool probes_have_a_queue(const struct event_timer *timer)
{
    return __builtin_popcountll(timer->recent_streams | timer->earlier_streams) < timer->hardware_queues;
}

static void poll_probes(struct event_timer *timer)
{
    unsigned done = 0;
    timer->contention.slice = timer->tokens->slice;
    for (; done < timer->probe_count; done++) {
        const struct probe *probe = &timer->probes[done];
        CUresult status = read_timestamp(timer, probe->event);
        if (status == CUDA_ERROR_NOT_READY)
            break;
        if (status == CUDA_SUCCESS)
            tokens_note_probe(timer->tokens, contention_add_probe(&timer->contention, probe->before,
                                                                  probe->after, probe->event->time));
        event_release(timer, probe->event);
    }
    timer->probe_count -= done;
    memmove(timer->probes, timer->probes + done, timer->probe_count * sizeof timer->probes[0]);
}

static double own_fraction(const struct event_timer *timer)
{
    return probes_have_a_queue(timer) ? contention_own_fraction(&timer->contention) : 1;
}

/* NCCL's kernels spin until their peers arrive, and a peer that has been charged arrives later. So that ranks
 * cannot delay each other more at every step, the charge is limited by that for the other work. */
static int64_t measure_collective(struct event_timer *timer, const struct batch *batch)
{
    int64_t longest = (int64_t)((double)timer->collective_allowance / own_fraction(timer));
    // NOLINTNEXTLINE(clang-analyzer-unix.Malloc): the batch holds a reference to each event
    struct span span = {max_i64(batch->start->time + batch->idle, batch->end->time - longest),
                        batch->end->time};
    int64_t uncovered = contention_add_span(&timer->contention, span, 1);
    int64_t own = min_i64((int64_t)((double)uncovered * own_fraction(timer)), timer->collective_allowance);
    timer->collective_allowance -= own;
    return own;
}

/* Returns by how much the batch was underpaid. */
static int64_t measure(struct event_timer *timer, const struct batch *batch)
{
    // NOLINTNEXTLINE(clang-analyzer-unix.Malloc): the batch holds a reference to each event
    struct span span = {batch->start->time + batch->idle, batch->end->time};
    double uncovered = (double)contention_add_span(&timer->contention, span, batch->count);
    double fraction = own_fraction(timer);
    int64_t own = uncovered > EVENT_GPU_TIME ? (int64_t)((uncovered - EVENT_GPU_TIME) * fraction) : 0;
    if (own > 2 * batch->paid + ESTIMATE_TOLERANCE && batch->launches[0].estimate->state == ESTIMATE_KNOWN)
        timer->underestimated_until = clock_ns(CLOCK_MONOTONIC) + SECOND;
    if (2 * uncovered + EVENT_GPU_TIME < (double)(span.end - span.start))
        timer->overlaps_until = clock_ns(CLOCK_MONOTONIC) + OVERLAP_TIMEOUT;
    /* If another stream overlapped, the kernels took anything from the uncovered part to the whole span. */
    int64_t whole = (int64_t)((double)(span.end - span.start - EVENT_GPU_TIME) * fraction);
    int64_t taken = min_i64(batch->paid, whole);
    estimates_update(batch->launches, batch->count, max_i64(taken, own),
                     fraction < 0.95 && uncovered < NOISY_BATCH_MAX);
    timer->collective_allowance = min_i64(timer->collective_allowance + own, COLLECTIVE_ALLOWANCE_MAX);
    return own - batch->paid;
}

static bool is_among(CUstream stream, const CUstream *streams, unsigned count)
{
    while (count > 0 && streams[count - 1] != stream)
        count--;
    return count > 0;
}

void event_timer_poll(struct event_timer *timer)
{
    CUstream stalled[STALLED_MAX]; /* a stream finishes its batches in order */
    unsigned stalled_count = 0;
    int64_t underpaid = 0;
    take_submitted(timer);
    poll_probes(timer);
    for (struct batch **link = &timer->running, *batch; (batch = *link) && stalled_count < STALLED_MAX;) {
        bool is_behind = is_among(batch->stream, stalled, stalled_count);
        CUresult status = is_behind ? CUDA_ERROR_NOT_READY : read_timestamp(timer, batch->start);
        if (status == CUDA_SUCCESS)
            status = read_timestamp(timer, batch->end);
        if (status == CUDA_ERROR_NOT_READY) {
            if (!is_behind)
                stalled[stalled_count++] = batch->stream;
            link = &batch->next;
            continue;
        }
        if (status == CUDA_SUCCESS)
            underpaid += batch->is_collective ? measure_collective(timer, batch) : measure(timer, batch);
        *link = batch->next;
        batch_retire(timer, batch);
    }
    if (underpaid)
        tokens_correct(timer->tokens, underpaid);
}

void event_timer_poll_inline(struct event_timer *timer)
{
    /* While any thread captures a graph, a query in another mode would invalidate the capture. */
    int mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    if (cuda()->cuThreadExchangeStreamCaptureMode(&mode) != CUDA_SUCCESS)
        return;
    event_timer_poll(timer);
    cuda()->cuThreadExchangeStreamCaptureMode(&mode);
}

void event_timer_probe(struct event_timer *timer, int64_t now)
{
    if (now - timer->streams_since > SECOND) {
        timer->earlier_streams = atomic_exchange(&timer->recent_streams, 0);
        timer->streams_since = now;
    }
    if (!probes_have_a_queue(timer)) {
        tokens_note_probe(timer->tokens, false); /* a neighbour cannot be ruled out */
        return;
    }
    if (timer->probe_count == PENDING_PROBES_MAX ||
        (!timer->probe_stream &&
         cuda()->cuStreamCreateWithPriority(&timer->probe_stream, CU_STREAM_NON_BLOCKING, HIGHEST_PRIORITY) !=
             CUDA_SUCCESS))
        return;
    struct probe probe = {.before = clock_ns(CLOCK_MONOTONIC_RAW)}; /* which NTP does not slew */
    probe.event = event_record(timer, timer->probe_stream);
    probe.after = clock_ns(CLOCK_MONOTONIC_RAW);
    if (probe.event)
        timer->probes[timer->probe_count++] = probe;
}

/* The end of a context */

/* CUDA has destroyed the events and the probe stream. Unfinished work stays charged by its estimate. */
static void reset_timer(struct event_timer *timer)
{
    pthread_mutex_lock(&timer->list_lock);
    timer->generation++;
    for (struct event *event; (event = timer->free_events); free(event))
        timer->free_events = event->next;
    pthread_mutex_unlock(&timer->list_lock);
    take_submitted(timer);
    for (struct batch *batch; (batch = timer->running); batch_retire(timer, batch))
        timer->running = batch->next;
    while (timer->probe_count > 0)
        event_release(timer, timer->probes[--timer->probe_count].event);
    event_release(timer, timer->origin);
    timer->origin = NULL;
    timer->probe_stream = NULL;
    timer->contention = (struct contention){0};
    memset(&timer->estimates, 0, sizeof timer->estimates);
    timer->context = NULL;
}

static THREAD_LOCAL struct event_timer *locked_for_destroy;

void compute_before_destroy(CUcontext context)
{
    struct event_timer *timer = locked_for_destroy = find(context);
    if (!timer)
        return;
    int cancel_state;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    while (!event_timer_trylock(timer))
        sleep_ns(50 * MICROSECOND);
    if (timer->context == context)
        event_timer_poll_inline(timer);
    pthread_setcancelstate(cancel_state, NULL);
}

void compute_after_destroy(CUcontext context, bool is_gone)
{
    if (!locked_for_destroy)
        return;
    if (is_gone && locked_for_destroy->context == context)
        reset_timer(locked_for_destroy);
    event_timer_unlock(locked_for_destroy);
}

void event_timers_after_fork(void)
{
    all_timers = NULL; /* CUDA does not survive a fork */
}
