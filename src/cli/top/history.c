#include "cli/top/history.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "util/clock.h"

#define SHORTEST_SPAN (90 * MILLISECOND) /* over less, the figure is mostly noise */

static struct hashtable trends;

struct trend *trend_of(const char *ledger, const struct gpu_id *gpu, uint64_t process)
{
    uint64_t parts[] = {hash_bytes(ledger, strlen(ledger)), hash_bytes(gpu, offsetof(struct gpu_id, index)),
                        process};
    uint64_t key = hash_bytes(parts, sizeof parts);
    struct trend *trend = hashtable_find(&trends, key);
    if (!trend && (trend = calloc(1, sizeof *trend))) {
        trend->busy_percent = NAN;
        hashtable_insert(&trends, &trend->node, key);
    }
    if (trend)
        trend->is_wanted = true;
    return trend;
}

void trend_add_bytes(struct trend *trend, uint64_t bytes)
{
    if (!trend)
        return;
    memmove(trend->bytes + 1, trend->bytes, sizeof trend->bytes - sizeof bytes);
    trend->bytes[0] = bytes;
    trend->count += trend->count < TREND_LENGTH;
}

double trend_busy_percent(struct trend *trend, uint64_t gpu_ns)
{
    if (!trend)
        return NAN;
    int64_t now = clock_ns(CLOCK_MONOTONIC), span = now - trend->timed_at;
    if (span < SHORTEST_SPAN)
        return trend->busy_percent;
    bool is_known = trend->timed_at && gpu_ns && gpu_ns >= trend->gpu_ns;
    double percent = is_known ? 100.0 * (double)(gpu_ns - trend->gpu_ns) / (double)span : NAN;
    trend->busy_percent = percent > 100 ? 100 : percent;
    trend->timed_at = now;
    trend->gpu_ns = gpu_ns;
    return trend->busy_percent;
}

static void forget_if_unwanted(void *node, void *context)
{
    (void)context;
    struct trend *trend = node;
    if (trend->is_wanted) {
        trend->is_wanted = false;
        return;
    }
    hashtable_remove(&trends, &trend->node);
    free(trend);
}

void trends_end_round(void)
{
    hashtable_visit(&trends, forget_if_unwanted, NULL);
}
