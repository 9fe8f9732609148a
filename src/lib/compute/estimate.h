/* What each kernel is expected to cost, so that a launch can be paid for before it is queued. Measurement
 * corrects the payment afterwards: a poor guess makes the pace uneven, not wrong. Threads share the table
 * without a lock, since a lost update is only such a guess. */
#pragma once
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#include "util/clock.h"

#define COST_SURPRISE (200 * MICROSECOND) /* a smaller error may be a hiccup of the host's */

enum cost_state {
    COST_NEW,
    COST_BEING_MEASURED,
    COST_MEASURED_ONCE, /* a first launch also loads the code, so the second is measured alone as well */
    COST_KNOWN,
    COST_FREE, /* it waits for other GPUs, and is neither paced nor charged */
};

struct cost {
    _Atomic uint64_t key;
    _Atomic int64_t ns;
    _Atomic int state;
    _Atomic int ends_runs; /* above 0 if the program has paused after it; falls whenever it does not */
};

enum {
    COST_BITS = 12,
    COST_WAYS = 4
};

struct costs {
    struct cost entries[(1 << COST_BITS) + COST_WAYS];
};

/* A kernel that is not in the table takes the place of another. */
struct cost *cost_find(struct costs *costs, const void *code, uint64_t shape);

/* One launch of a measured batch, and what was paid for it. */
struct guess {
    struct cost *cost;
    int64_t ns;
};

/* Spreads a batch's time over its kernels. With is_noisy, it follows only slowly. */
void costs_learn(const struct guess *guesses, unsigned count, int64_t measured, bool is_noisy);
