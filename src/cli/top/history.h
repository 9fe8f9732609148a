/* What a card, quota or process looked like in earlier readings. */
#pragma once
#include "util/gpu_id.h"
#include "util/hashtable.h"

enum {
    TREND_LENGTH = 64
};

struct trend {
    struct hashtable_node node;
    bool is_wanted;
    int64_t timed_at;
    uint64_t gpu_ns;
    double busy_percent;
    size_t count;
    uint64_t bytes[TREND_LENGTH]; /* the newest first */
};

/* The three together name it. NULL without memory, which the functions below accept. */
struct trend *trend_of(const char *ledger, const struct gpu_id *gpu, uint64_t process);

void trend_add_bytes(struct trend *trend, uint64_t bytes);

/* GPU time since the last call, as a percentage of the time passed. NaN at first, or if none is measured. */
double trend_busy_percent(struct trend *trend, uint64_t gpu_ns);

/* Forgets those that were not asked for since the last call. */
void trends_end_round(void);
