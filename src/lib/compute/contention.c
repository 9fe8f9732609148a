#include "lib/compute/contention.h"

#include "util/clock.h"
#include "util/math.h"

#define PROMPT (70 * MICROSECOND) /* a probe that is stamped sooner found the context on the GPU */
#define DEFAULT_SLICE (2048 * MICROSECOND)
#define SLICE_MARGIN (248 * MICROSECOND) /* the part of a slice that does no useful work, on an H100 */
#define LONG_KERNEL (5400 * MICROSECOND)
#define IDLE_DECAY (500 * MILLISECOND) /* an idle period of this length halves the counts */

enum {
    DRIFT_DIVISOR = 5000,   /* the two clocks drift apart: an H200's by 8 ppm, and we allow for 200 */
    OFFSET_WINDOW = 64,     /* in probes; either clock may be set, so the offset is measured repeatedly */
    PROBE_DECAY = 64,       /* this many new probes halve the counts */
    PROMPT_WHEN_ALONE = 12, /* in a row; beside one busy neighbour, that happens once in 10,000 */
};

static int64_t clock_offset(struct contention *contention, int64_t now, int64_t delay)
{
    int64_t *lowest = contention->lowest_delays, drift = (now - contention->last_probed) / DRIFT_DIVISOR;
    lowest[0] += drift;
    lowest[1] += drift;
    contention->last_probed = now;
    if (contention->probe_count % OFFSET_WINDOW == 0) {
        lowest[1] = contention->probe_count ? lowest[0] : delay;
        lowest[0] = delay;
    }
    lowest[0] = min_i64(lowest[0], delay);
    return min_i64(lowest[0], lowest[1]);
}

static enum presence classify_late_probe(struct contention *contention, int64_t sent, int64_t stamp)
{
    int64_t *starts = contention->slice_starts;
    int64_t latest_before = starts[0] <= sent ? starts[0] : starts[1];
    if (stamp - starts[0] > PROMPT) {
        starts[1] = starts[0];
        starts[0] = stamp;
    }
    int64_t useful = (contention->slice ? contention->slice : DEFAULT_SLICE) - SLICE_MARGIN;
    return latest_before <= sent && sent - latest_before < useful ? PRESENT_IF_KERNEL_IS_LONG : ABSENT;
}

static bool was_present(const struct contention *contention, enum presence presence)
{
    return presence == PRESENT || (presence == PRESENT_IF_KERNEL_IS_LONG && contention->kernels_are_long);
}

bool contention_add_probe(struct contention *contention, int64_t before, int64_t after, int64_t stamp)
{
    int64_t sent = after + clock_offset(contention, before, stamp - before);
    enum presence presence = stamp - sent < PROMPT ? PRESENT : classify_late_probe(contention, sent, stamp);
    unsigned place = contention->probe_count++ % CONTENTION_PROBES;
    contention->prompt_in_a_row = presence == PRESENT ? contention->prompt_in_a_row + 1 : 0;
    contention->probes[place].sent = sent;
    contention->probes[place].presence = presence;
    return was_present(contention, presence);
}

/* A context has a long slice only beside a neighbour, and is then on the GPU most of the time. */
static bool may_be_alone(const struct contention *contention)
{
    return contention->slice <= DEFAULT_SLICE;
}

static void count_probes(struct contention *contention, struct span span)
{
    double seen = 0, present = 0;
    for (uint64_t age = 1; age <= contention->probe_count && age <= CONTENTION_PROBES; age++) {
        unsigned place = (contention->probe_count - age) % CONTENTION_PROBES;
        if (contention->probes[place].sent < span.start)
            break;
        if (contention->probes[place].sent < span.end) {
            seen++;
            present += was_present(contention, contention->probes[place].presence);
        }
    }
    /* A job with a small share sends few probes, so the counts also decay with time. */
    double idle = (double)max_i64(span.start - contention->counted_until, 0);
    double kept = PROBE_DECAY / (PROBE_DECAY + seen) * IDLE_DECAY / (IDLE_DECAY + idle);
    contention->counted_until = max_i64(contention->counted_until, span.end);
    contention->seen = contention->seen * kept + seen;
    contention->present =
        may_be_alone(contention) && contention->prompt_in_a_row >= PROMPT_WHEN_ALONE && seen == present
            ? contention->seen
            : contention->present * kept + present;
}

static void drop_oldest_span(struct contention *contention)
{
    struct span *oldest = contention->spans;
    for (unsigned i = 1; i < contention->span_count; i++)
        if (contention->spans[i].end < oldest->end)
            oldest = &contention->spans[i];
    *oldest = contention->spans[--contention->span_count];
}

int64_t contention_add_span(struct contention *contention, struct span span, unsigned launches)
{
    if (span.end <= span.start)
        return 0;
    int64_t uncovered = span.end - span.start;
    contention->kernels_are_long = uncovered / launches > LONG_KERNEL;
    count_probes(contention, span);

    struct span merged = span;
    for (unsigned i = contention->span_count; i-- > 0;) {
        struct span *known = &contention->spans[i];
        int64_t overlap = min_i64(known->end, span.end) - max_i64(known->start, span.start);
        if (overlap < 0)
            continue;
        uncovered -= overlap;
        merged = (struct span){min_i64(merged.start, known->start), max_i64(merged.end, known->end)};
        *known = contention->spans[--contention->span_count];
    }
    if (contention->span_count == CONTENTION_SPANS)
        drop_oldest_span(contention);
    contention->spans[contention->span_count++] = merged;
    return uncovered;
}

double contention_own_fraction(const struct contention *contention)
{
    /* Adding one prompt probe makes the fraction 1 when there are no probes yet. */
    double fraction = (contention->present + 1) / (contention->seen + 1);
    /* A few probes are late even without a neighbour, and the job must not be undercharged for them. */
    return fraction > 0.9 && may_be_alone(contention) ? 1 : fraction < 0.125 ? 0.125 : fraction;
}
