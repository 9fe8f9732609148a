#include "lib/compute/contention.h"

#include "util/clock.h"
#include "util/math.h"

#define PROMPT (70 * MICROSECOND)
#define DRIVER_SLICE (1800 * MICROSECOND) /* of useful work, on an H100 with the driver's default */

#define MEMORY (500 * MILLISECOND) /* of a neighbour that may have left */

enum {
    DRIFT_DIVISOR = 5000, /* the two clocks drift apart: an H200's by 8 ppm, and we allow for 200 */
    PROBES_PER_RUN = 64,  /* either may also be set, so their distance is found afresh */
    PROBES_REMEMBERED = 64,
    PROMPT_WHEN_ALONE = 12, /* in a row; beside one busy neighbour, that happens once in 10,000 */
};

static int64_t clock_distance(struct timeline *timeline, int64_t now, int64_t delay)
{
    int64_t *lowest = timeline->lowest_delays, drift = (now - timeline->last_probed) / DRIFT_DIVISOR;
    lowest[0] += drift;
    lowest[1] += drift;
    timeline->last_probed = now;
    if (timeline->probe_count % PROBES_PER_RUN == 0) {
        lowest[1] = timeline->probe_count ? lowest[0] : delay;
        lowest[0] = delay;
    }
    lowest[0] = min_i64(lowest[0], delay);
    return min_i64(lowest[0], lowest[1]);
}

static enum presence judge_late_probe(struct timeline *timeline, int64_t sent, int64_t stamp)
{
    int64_t *starts = timeline->slice_starts;
    int64_t latest_before = starts[0] <= sent ? starts[0] : starts[1];
    if (stamp - starts[0] > PROMPT) {
        starts[1] = starts[0];
        starts[0] = stamp;
    }
    return latest_before <= sent && sent - latest_before < DRIVER_SLICE ? PRESENT_IF_KERNEL_IS_LONG : ABSENT;
}

static bool was_present(const struct timeline *timeline, enum presence presence)
{
    return presence == PRESENT || (presence == PRESENT_IF_KERNEL_IS_LONG && timeline->kernels_are_long);
}

bool timeline_add_probe(struct timeline *timeline, int64_t before, int64_t after, int64_t stamp)
{
    int64_t sent = after + clock_distance(timeline, before, stamp - before);
    enum presence presence = stamp - sent < PROMPT ? PRESENT : judge_late_probe(timeline, sent, stamp);
    unsigned place = timeline->probe_count++ % TIMELINE_PROBES;
    timeline->prompt_in_a_row = presence == PRESENT ? timeline->prompt_in_a_row + 1 : 0;
    timeline->probes[place].sent = sent;
    timeline->probes[place].presence = presence;
    return was_present(timeline, presence);
}

static void count_probes(struct timeline *timeline, struct span span)
{
    double seen = 0, present = 0;
    for (uint64_t age = 1; age <= timeline->probe_count && age <= TIMELINE_PROBES; age++) {
        unsigned place = (timeline->probe_count - age) % TIMELINE_PROBES;
        if (timeline->probes[place].sent < span.start)
            break;
        if (timeline->probes[place].sent < span.end) {
            seen++;
            present += was_present(timeline, timeline->probes[place].presence);
        }
    }
    /* A job with a small share sends few probes, so what it has seen also fades with time. */
    double idle = (double)max_i64(span.start - timeline->counted_until, 0);
    double kept = PROBES_REMEMBERED / (PROBES_REMEMBERED + seen) * MEMORY / (MEMORY + idle);
    timeline->counted_until = max_i64(timeline->counted_until, span.end);
    timeline->seen = timeline->seen * kept + seen;
    timeline->present = timeline->prompt_in_a_row >= PROMPT_WHEN_ALONE && seen == present
                            ? timeline->seen
                            : timeline->present * kept + present;
}

static void forget_oldest(struct timeline *timeline)
{
    struct span *oldest = timeline->spans;
    for (unsigned i = 1; i < timeline->span_count; i++)
        if (timeline->spans[i].end < oldest->end)
            oldest = &timeline->spans[i];
    *oldest = timeline->spans[--timeline->span_count];
}

int64_t timeline_add_span(struct timeline *timeline, struct span span, unsigned launches)
{
    if (span.end <= span.start)
        return 0;
    int64_t fresh = span.end - span.start;
    timeline->kernels_are_long = fresh / launches > 3 * DRIVER_SLICE;
    count_probes(timeline, span);

    struct span merged = span;
    for (unsigned i = timeline->span_count; i-- > 0;) {
        struct span *known = &timeline->spans[i];
        int64_t overlap = min_i64(known->end, span.end) - max_i64(known->start, span.start);
        if (overlap < 0)
            continue;
        fresh -= overlap;
        merged = (struct span){min_i64(merged.start, known->start), max_i64(merged.end, known->end)};
        *known = timeline->spans[--timeline->span_count];
    }
    if (timeline->span_count == TIMELINE_SPANS)
        forget_oldest(timeline);
    timeline->spans[timeline->span_count++] = merged;
    return fresh;
}

double timeline_own_fraction(const struct timeline *timeline)
{
    /* One imagined prompt probe makes it 1 before anything is known. */
    double fraction = (timeline->present + 1) / (timeline->seen + 1);
    /* A few late probes need no neighbour, and doubt must not favour the job. */
    return fraction > 0.9 ? 1 : fraction < 0.125 ? 0.125 : fraction;
}
