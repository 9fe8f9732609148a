/* The room on the GPUs that a quota gives up when it is suspended, and reserves again before it wakes.
 * Whoever of the quota's processes, its keeper and the command comes first does this for all. */
#pragma once
#include "ledger/suspension.h"
#include "quota/queue.h"
#include "quota/reservation.h"

struct swap_room {
    /* The caller sets these in a zeroed one. */
    struct hierarchy *hierarchy;
    int depth; /* how many of its levels to act on */
    const char *node_dir;
    /* The caller's handle of a level's reservation, which stays open. */
    struct reservation *(*join)(void *context, int level, const struct gpu_id *gpu, struct error *error);
    void *context;

    /* A process that is alone wakes without the other members of levels[0]. It gives its slot there, if it
     * has one, and its host copies by GPU entry. */
    bool is_alone;
    const struct ledger_slot *own_slot;
    uint64_t own_bytes[LEDGER_GPUS];
    uint64_t margin;   /* has to be free as well, for what the driver takes without a request */
    bool may_overtake; /* it will give its room up again when a waiter could use it */

    struct error waits_for; /* "" until a step has found no room */

    int64_t leases[LEVELS_MAX];
    struct swap_waiter *waiter;
};

/* Whether swap_room_settle may have work at this level. It is cheap. */
bool swap_room_is_unsettled(const struct ledger *ledger);

/* Gives up the reservations of the levels whose members are all suspended, and lowers those that were
 * enlarged for a restore that has ended. */
void swap_room_settle(struct swap_room *room);

/* One step towards having the room to wake; it may wait for a tenth of a second. True once the room is
 * reserved, and the members that it is for are MEMBER_RESTORING. */
bool swap_room_take(struct swap_room *room);

/* Leaves the queue. */
void swap_room_leave(struct swap_room *room);

/* The reason that a process holds memory and cannot be suspended, or false if there is none such. */
bool find_non_member(const struct ledger *ledger, struct error *reason);
