#include "lib/memory/growth.h"

#include "util/clock.h"
#include "util/math.h"

/* Loading a model and a first forward pass also grow steadily. But their steps differ in size, the first
 * launches few kernels, and the second is short. */
#define EQUAL_STEPS_DURATION SECOND
#define WORKING_DURATION (20 * SECOND)

enum {
    SAMPLES_MIN = 8,
    PARTS = 4
};

static void thin_out(struct growth *growth)
{
    size_t kept = 1;
    growth->interval = max_i64(2 * growth->interval, 10 * MILLISECOND);
    for (size_t i = 1; i < growth->count; i++)
        if (growth->samples[i].at - growth->samples[kept - 1].at >= growth->interval)
            growth->samples[kept++] = growth->samples[i];
    growth->count = kept;
}

bool growth_add(struct growth *growth, struct growth_sample now)
{
    if (now.bytes <= growth->high)
        return false;
    uint64_t step = now.bytes - growth->high;
    growth->equal_steps = step == growth->last_steps[1] ? growth->equal_steps + 1 : 0;
    growth->last_steps[1] = growth->last_steps[0];
    growth->last_steps[0] = step;
    growth->high = now.bytes;
    while (growth->count == GROWTH_SAMPLES)
        thin_out(growth);
    if (growth->count && now.at - growth->samples[growth->count - 1].at < growth->interval)
        return false;
    growth->samples[growth->count++] = now;
    return true;
}

/* Each quarter of the time must have about a quarter of the growth. */
static bool is_steady_from(const struct growth *growth, size_t first, int64_t now)
{
    const struct growth_sample *start = &growth->samples[first], *last = &growth->samples[growth->count - 1];
    const struct growth_sample *from = start, *to = start;
    int64_t duration = now - start->at;
    uint64_t total = last->bytes - start->bytes;
    bool has_worked = true;
    for (int part = 1; part <= PARTS; part++, from = to) {
        while (to < last && to[1].at <= start->at + duration * part / PARTS)
            to++;
        if (to->bytes - from->bytes < total / 10 || to->bytes - from->bytes > total * 2 / 5)
            return false;
        has_worked &= to->launches != from->launches;
    }
    bool has_equal_steps = growth->equal_steps + 3 >= growth->count - first;
    return (has_equal_steps && duration >= EQUAL_STEPS_DURATION) ||
           (has_worked && duration >= WORKING_DURATION);
}

uint64_t growth_if_steady(const struct growth *growth, struct growth_sample now, int64_t *duration)
{
    for (size_t first = 0; first + SAMPLES_MIN <= growth->count; first++) {
        uint64_t bytes = growth->high - growth->samples[first].bytes;
        if (bytes < growth->high / 20 || now.bytes < bytes / 2) /* too little, or it has been freed */
            break;
        if (is_steady_from(growth, first, now.at)) {
            *duration = now.at - growth->samples[first].at;
            return min_u64(bytes, now.bytes);
        }
    }
    return 0;
}
