/* This process's spending on one GPU, at every level of its chain of quotas. */
#pragma once
#include "lib/compute/compute.h"

struct budget {
    struct budget *next; /* never freed */
    struct gpu_id id;
    struct ledger_gpu *gpus[LEVELS_MAX];
    struct ledger_row *rows[LEVELS_MAX];
    uint32_t slots[LEVELS_MAX];

    _Atomic int64_t allowance;   /* booked, and not yet spent on launches */
    _Atomic int64_t unpublished; /* booked, and not yet added to the ledgers' counters */
    _Atomic int64_t last_launch;
    _Atomic int64_t contended_until;
    _Atomic unsigned probes, absences;
    atomic_bool handed_turn_back;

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
struct budget *budget_for(const uint8_t uuid[16]);

/* Whether a share applies at all, as opposed to GPU time just being measured. */
bool budget_has_share(const struct budget *budget);

/* No locked instruction: one would wait for the last launch's writes to reach the card. Two threads that pass
 * here within nanoseconds pay for one launch between them. */
static inline bool budget_try_spend(struct budget *budget, int64_t cost)
{
    int64_t allowance = atomic_load_explicit(&budget->allowance, memory_order_relaxed);
    if (allowance >= cost)
        atomic_store_explicit(&budget->allowance, allowance - cost, memory_order_relaxed);
    return allowance >= cost;
}

struct turn {
    int64_t start;
    int64_t first, spare; /* GPU time for the launch that it was booked for, and beyond */
};

/* For when the allowance does not cover a launch. Beginning sleeps until the start, unless the
 * share changes. */
struct turn budget_book(struct budget *budget, int64_t now, int64_t cost);
void budget_begin_turn(struct budget *budget, int64_t now, struct turn turn);

/* Measurement has found this much more GPU time than was spent on it, or less. */
void budget_correct(struct budget *budget, int64_t gpu_ns);

void budget_note_probe(struct budget *budget, bool was_present);

/* For the pacing thread. */
void budgets_tick(int64_t now);

void budgets_after_fork(void);
