/* Reads a meter's finished events, and sends the probes that tell our time slices from a neighbour's. */
#include <stdlib.h>
#include <string.h>

#include "config/env.h"
#include "lib/compute/event_timer.h"
#include "util/clock.h"
#include "util/math.h"

#define SHORTEST_UNSPLIT (20 * MILLISECOND) /* a longer batch holds enough slices to be believed alone */
#define OVERLAP_MEMORY (100 * MILLISECOND)
#define MARK_TIME (2 * MICROSECOND) /* on the GPU; it is ours, and not the program's */

enum {
    DEFAULT_CONNECTIONS = 8,
    HIGHEST_PRIORITY = -100, /* CUDA clamps it */
    STALLED_MOST = 16,
};

/* CUDA_ERROR_NOT_READY until the GPU has reached the mark. */
static CUresult find_time(struct meter *meter, struct mark *mark)
{
    float milliseconds = 0;
    if (mark->has_time)
        return CUDA_SUCCESS;
    CUresult status = meter->origin
                          ? cuda()->cuEventElapsedTime(&milliseconds, meter->origin->event, mark->event)
                          : cuda()->cuEventQuery(mark->event);
    if (status != CUDA_SUCCESS)
        return status;
    mark->time = (meter->origin ? meter->origin->time : 0) + (int64_t)((double)milliseconds * MILLISECOND);
    mark->has_time = true;
    if (!meter->origin || milliseconds > 1000) {
        meter_release_mark(meter, meter->origin);
        mark->references++;
        meter->origin = mark;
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
static bool probes_have_a_queue(const struct meter *meter)
{
    return __builtin_popcountll(meter->recent_streams | meter->earlier_streams) < connections();
}

static void collect_probes(struct meter *meter)
{
    unsigned done = 0;
    for (; done < meter->probe_count; done++) {
        const struct probe *probe = &meter->probes[done];
        CUresult status = find_time(meter, probe->mark);
        if (status == CUDA_ERROR_NOT_READY)
            break;
        if (status == CUDA_SUCCESS)
            budget_note_probe(meter->budget, timeline_add_probe(&meter->timeline, probe->before, probe->after,
                                                                probe->mark->time));
        meter_release_mark(meter, probe->mark);
    }
    meter->probe_count -= done;
    memmove(meter->probes, meter->probes + done, meter->probe_count * sizeof meter->probes[0]);
}

/* Returns by how much the batch was underpaid. */
static int64_t measure(struct meter *meter, const struct batch *batch)
{
    struct span span = {batch->start->time + batch->idle, batch->end->time};
    double fresh = (double)timeline_add_span(&meter->timeline, span, batch->count);
    double fraction = probes_have_a_queue(meter) ? timeline_own_fraction(&meter->timeline) : 1;
    int64_t own = fresh > MARK_TIME ? (int64_t)((fresh - MARK_TIME) * fraction) : 0;
    if (own > 2 * batch->paid + COST_SURPRISE && batch->guesses[0].cost->state == COST_KNOWN)
        meter->doubted_until = clock_ns(CLOCK_MONOTONIC) + SECOND;
    if (2 * fresh + MARK_TIME < (double)(span.end - span.start))
        meter->overlaps_until = clock_ns(CLOCK_MONOTONIC) + OVERLAP_MEMORY;
    /* Beside another stream, the kernels took anything from the fresh part to the whole span. */
    int64_t whole = (int64_t)((double)(span.end - span.start - MARK_TIME) * fraction);
    int64_t taken = min_i64(batch->paid, whole);
    costs_learn(batch->guesses, batch->count, max_i64(taken, own),
                fraction < 0.95 && fresh < SHORTEST_UNSPLIT);
    return own - batch->paid;
}

static bool is_among(CUstream stream, const CUstream *streams, unsigned count)
{
    while (count > 0 && streams[count - 1] != stream)
        count--;
    return count > 0;
}

void meter_collect(struct meter *meter)
{
    CUstream stalled[STALLED_MOST]; /* a stream finishes its batches in order */
    unsigned stalled_count = 0;
    int64_t underpaid = 0;
    meter_take_in(meter);
    collect_probes(meter);
    for (struct batch **link = &meter->running, *batch; (batch = *link) && stalled_count < STALLED_MOST;) {
        bool is_behind = is_among(batch->stream, stalled, stalled_count);
        CUresult status = is_behind ? CUDA_ERROR_NOT_READY : find_time(meter, batch->start);
        if (status == CUDA_SUCCESS)
            status = find_time(meter, batch->end);
        if (status == CUDA_ERROR_NOT_READY) {
            if (!is_behind)
                stalled[stalled_count++] = batch->stream;
            link = &batch->next;
            continue;
        }
        if (status == CUDA_SUCCESS)
            underpaid += measure(meter, batch);
        *link = batch->next;
        meter_retire(meter, batch);
    }
    if (underpaid)
        budget_correct(meter->budget, underpaid);
}

void meter_collect_here(struct meter *meter)
{
    /* While any thread captures a graph, a query in another mode would ruin the capture. */
    int mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    if (cuda()->cuThreadExchangeStreamCaptureMode(&mode) != CUDA_SUCCESS)
        return;
    meter_collect(meter);
    cuda()->cuThreadExchangeStreamCaptureMode(&mode);
}

void meter_probe(struct meter *meter, int64_t now)
{
    if (now - meter->streams_since > SECOND) {
        meter->earlier_streams = atomic_exchange(&meter->recent_streams, 0);
        meter->streams_since = now;
    }
    if (!probes_have_a_queue(meter)) {
        budget_note_probe(meter->budget, false); /* a neighbour cannot be ruled out */
        return;
    }
    if (meter->probe_count == METER_PROBES ||
        (!meter->probe_stream &&
         cuda()->cuStreamCreateWithPriority(&meter->probe_stream, CU_STREAM_NON_BLOCKING, HIGHEST_PRIORITY) !=
             CUDA_SUCCESS))
        return;
    struct probe probe = {.before = clock_ns(CLOCK_MONOTONIC_RAW)}; /* which no time service slews */
    probe.mark = meter_mark(meter, meter->probe_stream);
    probe.after = clock_ns(CLOCK_MONOTONIC_RAW);
    if (probe.mark)
        meter->probes[meter->probe_count++] = probe;
}
