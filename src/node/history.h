/* Earlier readings of a GPU, a quota or a process, for top's graphs and for rates. */
#pragma once
#include "util/gpu_id.h"
#include "util/hashtable.h"

enum {
    HISTORY_LENGTH = 64
};

struct history {
    struct hashtable_node node;
    bool was_requested;
    int64_t timed_at;
    uint64_t gpu_ns;
    double busy_percent;
    size_t count;
    uint64_t bytes[HISTORY_LENGTH]; /* the newest first */
};

/* Finds or creates the history with this key. NULL if memory runs out, which the functions below accept. */
struct history *history_get(const char *ledger, const struct gpu_id *gpu, uint64_t process);

void history_add_bytes(struct history *history, uint64_t bytes);

/* GPU time since the last call, as a percentage of the time passed. NaN at first, or if none is measured. */
double history_busy_percent(struct history *history, uint64_t gpu_ns);

/* Frees the histories that history_get has not returned since the last call. */
void history_prune(void);
