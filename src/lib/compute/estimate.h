/* The expected duration of each kernel, so that a launch can be paid for before it is queued. Timing corrects
 * the payment afterwards, so a poor estimate makes pacing uneven but does not change the share. Threads use
 * the table without a lock, because a lost update only makes an estimate poorer. */
#pragma once
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#include "util/clock.h"

#define ESTIMATE_TOLERANCE (200 * MICROSECOND) /* a smaller error may be a delay on the host */

enum estimate_state {
    ESTIMATE_NEW,
    ESTIMATE_PENDING,       /* its first launch has not been timed yet */
    ESTIMATE_MEASURED_ONCE, /* a first launch also loads the code, so the second is timed alone too */
    ESTIMATE_KNOWN,
    ESTIMATE_COLLECTIVE, /* NCCL's: it waits for other ranks, so it can be charged only afterwards */
};

struct estimate {
    _Atomic uint64_t key;
    _Atomic int64_t ns;
    _Atomic int state;
    _Atomic int ends_runs; /* set when a run ends after this kernel, and decremented when one does not */
};

enum {
    ESTIMATE_BITS = 12,
    ESTIMATE_WAYS = 4
};

struct estimate_table {
    struct estimate entries[(1 << ESTIMATE_BITS) + ESTIMATE_WAYS];
};

/* A kernel that is not in the table evicts the cheapest in its set. */
struct estimate *estimate_find(struct estimate_table *estimates, const void *code, uint64_t shape);

/* One launch of a timed batch, and what was paid for it. */
struct launch {
    struct estimate *estimate;
    int64_t ns;
};

/* Divides a batch's time among its kernels. A noisy measurement moves the estimates more slowly. */
void estimates_update(const struct launch *launches, unsigned count, int64_t measured, bool is_noisy);
