/* Reads a meter's finished events, and sends the probes that tell our time slices from a neighbour's. */
#include <stdlib.h>
#include <string.h>

#include "config/env.h"
#include "lib/compute/event_timer.h"
#include "util/clock.h"
#include "util/math.h"

#define SHORTEST_UNSPLIT (20 * MILLISECOND) /* a longer batch holds enough slices to be believed alone */
#define OVERLAP_MEMORY (100 * MILLISECOND)
#define EVENT_GPU_TIME (2 * MICROSECOND) /* on the GPU; it is ours, and not the program's */

enum {
    DEFAULT_CONNECTIONS = 8,
    HIGHEST_PRIORITY = -100, /* CUDA clamps it */
    STALLED_MAX = 16,
};

/* CUDA_ERROR_NOT_READY until the GPU has reached the mark. */
static CUresult find_time(struct event_timer *timer, struct event *event)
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
        event_release(timer, timer->origin);
        event->references++;
        timer->origin = event;
    }
    return CUDA_SUCCESS;
}

static int connections(void)
{
    static _Atomic int count;
    if (!count) {
        const char *text = environment_get("CUDA_DEVICE_MAX_CONNECTIONS");
        long given = text ? strtol(text, NULL, 10) : 0;
        count = given >= 1 && given <= 32 ? (int)given : DEFAULT_CONNECTIONS;
    }
    return count;
}

/* Streams share a few hardware queues. A probe that queues behind our own work would look like
 * a neighbour. */
static bool probes_have_a_queue(const struct event_timer *timer)
{
    return __builtin_popcountll(timer->recent_streams | timer->earlier_streams) < connections();
}

static void poll_probes(struct event_timer *timer)
{
    unsigned done = 0;
    for (; done < timer->probe_count; done++) {
        const struct probe *probe = &timer->probes[done];
        CUresult status = find_time(timer, probe->event);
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

/* Returns by how much the batch was underpaid. */
static int64_t measure(struct event_timer *timer, const struct batch *batch)
{
    struct span span = {batch->start->time + batch->idle, batch->end->time};
    double fresh = (double)contention_add_span(&timer->contention, span, batch->count);
    double fraction = probes_have_a_queue(timer) ? contention_own_fraction(&timer->contention) : 1;
    int64_t own = fresh > EVENT_GPU_TIME ? (int64_t)((fresh - EVENT_GPU_TIME) * fraction) : 0;
    if (own > 2 * batch->paid + ESTIMATE_TOLERANCE && batch->launches[0].estimate->state == ESTIMATE_KNOWN)
        timer->underestimated_until = clock_ns(CLOCK_MONOTONIC) + SECOND;
    if (2 * fresh + EVENT_GPU_TIME < (double)(span.end - span.start))
        timer->overlaps_until = clock_ns(CLOCK_MONOTONIC) + OVERLAP_MEMORY;
    /* Beside another stream, the kernels took anything from the fresh part to the whole span. */
    int64_t whole = (int64_t)((double)(span.end - span.start - EVENT_GPU_TIME) * fraction);
    int64_t taken = min_i64(batch->paid, whole);
    estimates_update(batch->launches, batch->count, max_i64(taken, own),
                     fraction < 0.95 && fresh < SHORTEST_UNSPLIT);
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
        CUresult status = is_behind ? CUDA_ERROR_NOT_READY : find_time(timer, batch->start);
        if (status == CUDA_SUCCESS)
            status = find_time(timer, batch->end);
        if (status == CUDA_ERROR_NOT_READY) {
            if (!is_behind)
                stalled[stalled_count++] = batch->stream;
            link = &batch->next;
            continue;
        }
        if (status == CUDA_SUCCESS)
            underpaid += measure(timer, batch);
        *link = batch->next;
        batch_retire(timer, batch);
    }
    if (underpaid)
        tokens_correct(timer->tokens, underpaid);
}

void event_timer_poll_inline(struct event_timer *timer)
{
    /* While any thread captures a graph, a query in another mode would ruin the capture. */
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
    struct probe probe = {.before = clock_ns(CLOCK_MONOTONIC_RAW)}; /* which no time service slews */
    probe.event = event_record(timer, timer->probe_stream);
    probe.after = clock_ns(CLOCK_MONOTONIC_RAW);
    if (probe.event)
        timer->probes[timer->probe_count++] = probe;
}
