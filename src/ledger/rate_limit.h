/* The rate limiter for GPU time, a token bucket in its virtual-time form (GCRA). It reads no clock and never
 * sleeps.
 *
 * A quota has one timestamp for each GPU, paid_until. Booking GPU time t advances it by t / share. Work may
 * start at its previous value, so a long kernel runs first and is paid for afterwards. Each booking is one
 * compare-and-swap, so no process can block another.
 *
 * Callers give and get times on their own CLOCK_MONOTONIC. The ledger holds them on the host's, so that
 * processes in different time namespaces agree. */
#pragma once
#include "ledger/ledger.h"
#include "util/clock.h"

/* How far paid_until may lag the clock, as credit for idle time, and the longest wait. */
#define RATE_CREDIT_MAX (100 * MILLISECOND)
#define RATE_WAIT_MAX (30 * SECOND)

/* A quantum is the share of this period, which is short enough for a model's output to be evenly spaced. */
#define RATE_PERIOD (4 * MILLISECOND)
#define QUANTUM_MIN MILLISECOND             /* each starts on an idle GPU, which costs tens of µs */
#define QUANTUM_CONTENDED (6 * MILLISECOND) /* beside a neighbour, to fill the driver's time slices */

#define CONTENTION_TIMEOUT (800 * MILLISECOND) /* a neighbour not seen for this long has left */

struct rate_limit {
    struct ledger_gpu *gpu;
    uint32_t share;
    uint32_t slot_index;
    struct ledger_row *row;
    int64_t clock_offset;
    bool is_multi_user;
};

/* The caller fills in the share. */
struct rate_limit rate_limit_of(const struct ledger *ledger, int gpu, uint32_t slot_index);

void rate_limit_add_wait(struct rate_limit limit, int64_t wait_ns);
void rate_limit_add_gpu_time(struct rate_limit limit, int64_t gpu_ns);
uint64_t rate_limit_gpu_time(struct rate_limit limit); /* of the whole quota */

/* A quota that may burst is held to its share while any of its processes sees a neighbour. */
void rate_limit_note_neighbour(struct rate_limit limit, int64_t now);
bool rate_limit_has_neighbour(struct rate_limit limit, int64_t now);

/* How much GPU time to book at once, for a launch of this cost. */
int64_t rate_limit_quantum(struct rate_limit limit, int64_t now, int64_t cost, bool is_contended);

/* Books GPU time. Returns the instant from which it may be used. */
int64_t rate_limit_book(struct rate_limit limit, int64_t now, int64_t gpu_ns);

/* Charges GPU time that was used beyond the booking, or refunds it if negative. */
void rate_limit_correct(struct rate_limit limit, int64_t now, int64_t gpu_ns);
