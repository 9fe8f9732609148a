#include "lib/priority/turn.h"

#include "util/math.h"

#define OVERSTAY (25 * MILLISECOND) /* allowed to a holder whose thread is late */
#define POLL (5 * MILLISECOND)
#define POLL_AT_HANDOVER (400 * MICROSECOND)

/* A context that is busy only briefly would leave most of a turn unused, so it does not queue. */
#define HEAVY_AFTER (25 * MILLISECOND)
#define HEAVY_FOR SECOND

void turn_leave(struct turn *turn, struct notices *notices)
{
    turn->ticket = turn->began = notice_post(notices, SUBJECT_TICKET, 0);
}

static bool has_work_for_a_turn(struct turn *turn, int64_t now, bool is_busy)
{
    if (!is_busy || !turn->idle_at)
        turn->idle_at = now;
    if (now - turn->idle_at >= HEAVY_AFTER)
        turn->heavy_until = now + HEAVY_FOR;
    return is_busy && now < turn->heavy_until;
}

static bool is_first(struct turn *turn, const struct notices *notices, int64_t now)
{
    if (turn->first && now - turn->first_since > TURN_LENGTH + OVERSTAY)
        turn->ignored = turn->first;
    int64_t from = max_i64(turn->ignored + NOTICE_RESOLUTION, now - TURN_WAIT_MAX);
    int64_t first = notice_earliest(notices, SUBJECT_TICKET, from, turn->ticket);
    if (first != turn->first)
        turn->first_since = now;
    turn->first = first;
    return !first;
}

int64_t turn_update(struct turn *turn, struct notices *notices, int64_t now, bool is_busy)
{
    /* A context that waits can launch only so far ahead, so it may seem idle. */
    bool wants_turn = has_work_for_a_turn(turn, now, is_busy) || turn_must_wait(turn) ||
                      (turn->began && now - turn->began < POLL);
    if (!wants_turn) {
        turn_leave(turn, notices);
        return POLL;
    }
    if (!turn->ticket || (turn->began && now - turn->began >= TURN_LENGTH)) {
        turn->ticket = notice_post(notices, SUBJECT_TICKET, now);
        turn->began = turn->first = 0;
    }
    if (!turn->began && is_first(turn, notices, now))
        turn->began = now;
    if (turn->began)
        return min_i64(turn->began + TURN_LENGTH - now, POLL);
    return min_i64(max_i64(turn->first_since + TURN_LENGTH - POLL - now, POLL_AT_HANDOVER), POLL);
}
