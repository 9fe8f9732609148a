/* The queue in which contexts with short time slices take turns, since two at once would waste most of the
 * GPU on switching. It reads no clock and calls no driver.
 *
 * A context with work posts a ticket, and the earliest ticket has the turn. Its holder posts a new one when
 * the turn is over. A ticket that stays first for longer is a stopped process's, and is ignored from then on.
 */
#pragma once
#include "lib/priority/notices.h"
#include "util/clock.h"

#define TURN_LENGTH (50 * MILLISECOND)
#define TURN_WAIT_MAX (2 * SECOND) /* then the context runs, whatever tickets there are */

/* A zeroed struct is a valid initial state. */
struct turn {
    int64_t ticket;             /* 0 outside the queue */
    int64_t began;              /* 0 while it waits */
    int64_t first, first_since; /* the earliest ticket, and when it was first seen to be that */
    int64_t ignored;            /* the latest ticket that has outstayed its turn */
    int64_t idle_at, heavy_until;
};

/* is_busy: the context has work queued, or had a moment ago. Returns the time until the next call. */
int64_t turn_update(struct turn *turn, struct notices *notices, int64_t now, bool is_busy);

void turn_leave(struct turn *turn, struct notices *notices);

static inline bool turn_must_wait(const struct turn *turn)
{
    return turn->ticket && !turn->began;
}
