/* What the library's reservation code shares. */
#pragma once
#include "lib/memory/allocation.h"
#include "quota/reservation.h"

/* This process's view of the reservations on one GPU. Never freed. */
struct gpu_reservations {
    struct gpu_reservations *next;
    struct hierarchy *hierarchy;
    struct gpu *gpu;
    struct reservation *_Atomic own[LEVELS_MAX];
    atomic_bool is_published;
    _Atomic int64_t retry_at, scanned_at;
    _Atomic uint64_t others_reserved; /* as of scanned_at */
};

// NOLINTBEGIN(bugprone-macro-parentheses): a declaration
#define FOR_EACH_OWN(reservation, state)                               \
    for (int level_ = 0; level_ < (state)->hierarchy->depth; level_++) \
        for (struct reservation *reservation = (state)->own[level_]; reservation; reservation = NULL)
// NOLINTEND(bugprone-macro-parentheses)

/* ---- reserve_state.c */

extern struct gpu_reservations *_Atomic all_reservations;

/* Whether some level asks for a reservation, on whichever GPU. The hierarchy may be NULL. */
bool wants_reservation(const struct hierarchy *hierarchy);

/* NULL without memory, or for a GPU that has none of its own. The second also joins or makes the reservations
 * that the quotas ask for. */
struct gpu_reservations *reservations_on(struct hierarchy *hierarchy, struct gpu *gpu);
struct gpu_reservations *reservations_join(struct hierarchy *hierarchy, struct gpu *gpu);

void reservations_balance(const struct gpu_reservations *state, uint64_t slack);

/* ---- retrier.c */

struct retrier {
    pthread_t thread;
    bool (*attempt)(void *context);
    void *context;
    atomic_bool is_running, is_attempting, must_stop;
    bool has_succeeded;
};

/* Repeats the attempt on a thread of its own, until it returns true or is finished. */
void retrier_start(struct retrier *retrier, bool (*attempt)(void *context), void *context);

/* Makes the last attempt on the caller's thread, since the other may be waiting for a core. For the same
 * reason the thread is joined only when no memory is lying free any more. */
void retrier_finish(struct retrier *retrier);
void retrier_join(struct retrier *retrier);
