/* What each kernel is expected to cost, so that a launch can be paid for before it is queued. Measurement
 * corrects the payment afterwards: a poor guess makes the pace uneven, not wrong. Threads share the table
 * without a lock, since a lost update is only such a guess. */
#pragma once
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#include "util/clock.h"

#define ESTIMATE_TOLERANCE (200 * MICROSECOND) /* a smaller error may be a hiccup of the host's */

enum estimate_state {
    ESTIMATE_NEW,
    ESTIMATE_PENDING,
    ESTIMATE_MEASURED_ONCE, /* a first launch also loads the code, so the second is measured alone as well */
    ESTIMATE_KNOWN,
    ESTIMATE_EXEMPT, /* it waits for other GPUs, and is neither paced nor charged */
};

struct estimate {
    _Atomic uint64_t key;
    _Atomic int64_t ns;
    _Atomic int state;
    _Atomic int ends_runs; /* above 0 if the program has paused after it; falls whenever it does not */
};

enum {
    ESTIMATE_BITS = 12,
    ESTIMATE_WAYS = 4
};

struct estimate_table {
    struct estimate entries[(1 << ESTIMATE_BITS) + ESTIMATE_WAYS];
};

/* A kernel that is not in the table takes the place of another. */
struct estimate *estimate_find(struct estimate_table *estimates, const void *code, uint64_t shape);

/* One launch of a measured batch, and what was paid for it. */
struct launch {
    struct estimate *estimate;
    int64_t ns;
};

/* Spreads a batch's time over its kernels. With is_noisy, it follows only slowly. */
void estimates_update(const struct launch *launches, unsigned count, int64_t measured, bool is_noisy);
