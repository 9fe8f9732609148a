/* The controller: turns GPU time into waiting. It reads no clock and never sleeps.
 *
 * A quota has one instant per GPU, paid_until. Using a nanosecond of the GPU moves it on by 1 / share. Work
 * may start once it is in the past, so a long kernel runs first and is paid for afterwards. Processes book
 * their turns in order with one compare-and-swap each: nobody holds anything that another could wait for. */
#pragma once
#include "ledger/ledger.h"
#include "util/clock.h"

/* How far paid_until may lag: what idle time earns. And how far it may lead: the longest wait. */
#define PACE_CREDIT (100 * MILLISECOND)
#define PACE_LONGEST_WAIT (30 * SECOND)

/* Short enough for evenly spaced tokens. Beside a neighbour, long enough to fill the driver's time slices. */
#define PACE_PERIOD (4 * MILLISECOND)
#define PACE_SHORTEST_TURN MILLISECOND /* each turn starts on an idle GPU, which costs some tens of µs */
#define PACE_CONTENDED_TURN (6 * MILLISECOND)

struct pace {
    struct ledger_gpu *gpu;
    uint32_t share;
    uint32_t slot_index;
    struct ledger_row *row;
};

/* Its share is left 0. */
struct pace pace_of(const struct ledger *ledger, int gpu, uint32_t slot_index);

void pace_add_wait(struct pace pace, int64_t wait_ns);
void pace_add_gpu_time(struct pace pace, int64_t gpu_ns);
uint64_t pace_gpu_time(struct pace pace); /* of the whole quota */

/* Until this instant, a quota that may burst is held to its share. */
int64_t pace_capped_until(struct pace pace);
void pace_cap_until(struct pace pace, int64_t until);

/* How much GPU time to book at once, for a launch of this cost. */
int64_t pace_turn_length(struct pace pace, int64_t now, int64_t cost, bool is_contended);

/* Books GPU time. Returns the instant from which it may be used. */
int64_t pace_book(struct pace pace, int64_t now, int64_t gpu_ns);

/* Pays for GPU time that was used beyond the booking; a negative amount hands back what was not used. */
void pace_correct(struct pace pace, int64_t now, int64_t gpu_ns);
