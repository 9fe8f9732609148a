#include "node/history.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "util/clock.h"
#include "util/hash.h"

#define INTERVAL_MIN (90 * MILLISECOND) /* over a shorter time, a rate is mostly noise */

static struct hashtable histories;

struct history *history_get(const char *ledger, const struct gpu_id *gpu, uint64_t process)
{
    uint64_t parts[] = {hash_bytes(ledger, strlen(ledger)), hash_bytes(gpu, offsetof(struct gpu_id, index)),
                        process};
    uint64_t key = hash_bytes(parts, sizeof parts);
    struct history *history = hashtable_find(&histories, key);
    if (!history && (history = calloc(1, sizeof *history))) {
        history->busy_percent = NAN;
        hashtable_insert(&histories, &history->node, key);
    }
    if (history)
        history->was_requested = true;
    return history;
}

void history_add_bytes(struct history *history, uint64_t bytes)
{
    if (!history)
        return;
    memmove(history->bytes + 1, history->bytes, sizeof history->bytes - sizeof bytes);
    history->bytes[0] = bytes;
    history->count += history->count < HISTORY_LENGTH;
}

double history_busy_percent(struct history *history, uint64_t gpu_ns)
{
    if (!history)
        return NAN;
    int64_t now = clock_ns(CLOCK_MONOTONIC), span = now - history->timed_at;
    if (span < INTERVAL_MIN)
        return history->busy_percent;
    bool is_known = history->timed_at && gpu_ns && gpu_ns >= history->gpu_ns;
    double percent = is_known ? 100.0 * (double)(gpu_ns - history->gpu_ns) / (double)span : NAN;
    history->busy_percent = percent > 100 ? 100 : percent;
    history->timed_at = now;
    history->gpu_ns = gpu_ns;
    return history->busy_percent;
}

static void drop_if_unused(void *node, void *context)
{
    (void)context;
    struct history *history = node;
    if (history->was_requested) {
        history->was_requested = false;
        return;
    }
    hashtable_remove(&histories, &history->node);
    free(history);
}

void history_prune(void)
{
    hashtable_visit(&histories, drop_if_unused, NULL);
}
