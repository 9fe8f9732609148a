/* A process's cache of GPU time on one GPU. It books a quantum from the rate limiter of each enclosing quota,
 * and launches then spend that without touching the ledgers. */
#pragma once
#include "ledger/rate_limit.h"
#include "lib/compute/compute.h"
#include "lib/compute/ranks.h"

struct tokens {
    struct tokens *next; /* never freed */
    const struct account *account;
    struct rate_limit limits[LEVELS_MAX];

    /* The balance is GPU time that is booked and not yet spent. It is top - bottom: launches lower the top
     * and a refund raises the bottom, so a launch that races with a refund cannot undo it. */
    _Atomic int64_t top, bottom;
    _Atomic int64_t unpublished; /* booked, and not yet added to the ledgers' counters */
    _Atomic int64_t last_launch;
    _Atomic int64_t quantum_start; /* of the last booking; ahead of the clock after catching up with a peer */
    struct rank rank;
    _Atomic int64_t contended_until;
    _Atomic unsigned probes, absences;
    _Atomic uint32_t ceiling; /* see compute_set_ceiling */
    _Atomic int64_t slice, wanted_slice;
    atomic_bool may_have_ceiling;
    atomic_bool was_refunded;

    /* Only the worker thread uses the rest. */
    int64_t published; /* the total so far */
    struct {
        int64_t start, own;
        uint64_t all[LEVELS_MAX];
        unsigned ticks;
    } watch;
    int64_t reported_at, published_when_reported;
    uint64_t all_when_reported[LEVELS_MAX];
    unsigned other_workers[LEVELS_MAX]; /* how many more processes as busy as this one each quota has */
};

/* Returns NULL, with a warning, if the library did not see the GPU being opened. */
struct tokens *tokens_for(const uint8_t uuid[16]);

/* False if GPU time is only measured. */
bool tokens_have_share(const struct tokens *tokens);

/* This uses no locked instruction, which would wait for the previous launch's writes to reach the GPU. Two
 * threads that race here may pay for only one launch. */
static inline bool tokens_try_spend(struct tokens *tokens, int64_t cost)
{
    int64_t top = atomic_load_explicit(&tokens->top, memory_order_relaxed) - cost;
    bool is_covered = top >= atomic_load_explicit(&tokens->bottom, memory_order_relaxed);
    if (is_covered)
        atomic_store_explicit(&tokens->top, top, memory_order_relaxed);
    return is_covered;
}

static inline void tokens_add(struct tokens *tokens, int64_t gpu_ns)
{
    tokens->top += gpu_ns;
}

/* Empties the balance and returns it. It is negative if a launch raced with the previous call. */
static inline int64_t tokens_take_all(struct tokens *tokens)
{
    int64_t top = tokens->top;
    return top - atomic_exchange(&tokens->bottom, top);
}

struct quantum {
    int64_t start;
    int64_t first, spare; /* GPU time for the launch that it was booked for, and beyond */
};

/* For a launch that the balance does not cover. The caller sleeps until the start, and then begins the
 * quantum. */
struct quantum tokens_book(struct tokens *tokens, int64_t now, int64_t cost);
void tokens_begin_quantum(struct tokens *tokens, struct quantum quantum, int64_t now);
void tokens_note_wait(struct tokens *tokens, int64_t waited);

/* A value that changes whenever a share is set or lifted at some level. 0 if none is in force. */
uint64_t tokens_shares_in_force(const struct tokens *tokens, int64_t now);

/* Charges GPU time that the estimates missed, or refunds it if negative. */
void tokens_correct(struct tokens *tokens, int64_t gpu_ns);

void tokens_note_probe(struct tokens *tokens, bool was_present);

/* Called on the worker thread. */
void tokens_tick(int64_t now);

void tokens_after_fork(void);
