/* This process's spending on one GPU, at every level of its chain of quotas. */
#pragma once
#include "ledger/rate_limit.h"
#include "lib/compute/compute.h"

struct tokens {
    struct tokens *next; /* never freed */
    const struct account *account;
    struct pace paces[LEVELS_MAX];

    _Atomic int64_t balance;     /* booked, and not yet spent on launches */
    _Atomic int64_t unpublished; /* booked, and not yet added to the ledgers' counters */
    _Atomic int64_t last_launch;
    _Atomic int64_t contended_until;
    _Atomic unsigned probes, absences;
    atomic_bool returned_quantum;

    /* The rest is the pacing thread's. */
    int64_t published; /* in all */
    struct {
        int64_t start, own;
        uint64_t all[LEVELS_MAX];
        unsigned ticks;
    } watch;
    int64_t reported_at, published_when_reported;
};

/* NULL, with a warning, if the GPU is not one that the library has seen being opened. */
struct tokens *tokens_for(const uint8_t uuid[16]);

/* Whether a share applies at all, as opposed to GPU time just being measured. */
bool tokens_have_share(const struct tokens *tokens);

/* No locked instruction: one would wait for the last launch's writes to reach the card. Two threads that pass
 * here within nanoseconds pay for one launch between them. */
static inline bool tokens_try_spend(struct tokens *tokens, int64_t cost)
{
    int64_t balance = atomic_load_explicit(&tokens->balance, memory_order_relaxed);
    if (balance >= cost)
        atomic_store_explicit(&tokens->balance, balance - cost, memory_order_relaxed);
    return balance >= cost;
}

struct quantum {
    int64_t start;
    int64_t first, spare; /* GPU time for the launch that it was booked for, and beyond */
};

/* For when the allowance does not cover a launch. Beginning sleeps until the start, unless the
 * share changes. */
struct quantum tokens_book(struct tokens *tokens, int64_t now, int64_t cost);
void tokens_wait(struct tokens *tokens, int64_t now, struct quantum quantum);

/* Measurement has found this much more GPU time than was spent on it, or less. */
void tokens_correct(struct tokens *tokens, int64_t gpu_ns);

void tokens_note_probe(struct tokens *tokens, bool was_present);

/* For the pacing thread. */
void tokens_tick(int64_t now);

void tokens_after_fork(void);
