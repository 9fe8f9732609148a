/* What a ledger holds about suspending its quota: the desired state, and each process's actual one.
 * docs/design.md has the protocol. The values of the enums are stored. */
#pragma once
#include "ledger/ledger.h"

/* ---- The desired state. It is stored with a sequence number, so that every change can be told. ---- */

enum desired_state {
    DESIRED_RUNNING,
    DESIRED_RESUMED,   /* as the first, and it also wakes whatever inside the quota is idle */
    DESIRED_IDLE,      /* suspend until the next CUDA call */
    DESIRED_SUSPENDED, /* suspend until `resume` */
};

static inline enum desired_state desired_state(uint32_t desired)
{
    return desired & 3;
}

static inline uint32_t desired_after(uint32_t desired, enum desired_state state)
{
    return ((desired | 3) + 1) | state;
}

uint32_t ledger_desired(const struct ledger *ledger);

/* Fails if the stored word is no longer `seen`. */
bool ledger_change_desired(struct ledger *ledger, uint32_t seen, enum desired_state state);

/* Why the quota could not be suspended. */
struct suspend_refusal {
    int64_t at; /* nanoseconds since 1970; 0 if there is none, or the quota has been suspended since */
    uint32_t desired;
    char reason[300];
};

void ledger_note_suspend_refusal(struct ledger *ledger, uint32_t desired, const char *reason);
void ledger_suspend_refusal(const struct ledger *ledger, struct suspend_refusal *refusal);

/* A futex. It is raised by every change of the desired state or of a member's state. */
uint32_t ledger_signal_count(const struct ledger *ledger);
void ledger_signal(struct ledger *ledger);
void ledger_await_signal(const struct ledger *ledger, uint32_t seen, int64_t timeout);

/* ---- Members: the processes that have a slot and can be suspended ---- */

enum member_state {
    MEMBER_NONE,
    MEMBER_RUNNING,
    MEMBER_LOCKED, /* its GPU work has finished, and it waits for the other members */
    MEMBER_SUSPENDING,
    MEMBER_SUSPENDED,
    MEMBER_WAITING,   /* for room to wake */
    MEMBER_RESTORING, /* the room has been reserved */
    MEMBER_STATES
};

enum member_state ledger_member_state(const struct ledger *ledger, uint32_t slot_index);
void ledger_set_member_state(struct ledger *ledger, const struct ledger_slot *slot, enum member_state state);

/* Changes every direct member that is suspended or waiting to MEMBER_RESTORING. */
void ledger_admit_members(struct ledger *ledger);

enum {
    LEDGER_HOST_COPIES = 448 /* one for each GPU of each suspended process */
};

/* What a member moves to the host from one GPU. False if the table is full. */
bool ledger_add_host_copy(struct ledger *ledger, const struct ledger_slot *slot, int gpu, uint64_t bytes);
void ledger_drop_host_copies(struct ledger *ledger, const struct ledger_slot *slot);

/* The live members at one moment. */
struct members {
    unsigned count, in_state[MEMBER_STATES];
    struct process_id first[MEMBER_STATES]; /* one that is in the state */
    int64_t active_at;                      /* the latest, as in slot_info */
    uint64_t suspended[LEDGER_GPUS];        /* the host copies of those that are suspended or waiting */
    uint64_t restoring[LEDGER_GPUS];
};

void ledger_members(const struct ledger *ledger, struct members *members);

/* The same without those of the quotas inside, which wake by themselves. */
void ledger_direct_members(const struct ledger *ledger, struct members *members);

/* Finds a live process that holds memory and is no member. */
bool ledger_find_non_member(const struct ledger *ledger, struct slot_info *slot);

/* ---- The quota as a whole ---- */

enum suspension_flag {
    SUSPENSION_GAVE_UP = 1,  /* its reservations; whoever next needs the GPU takes them back */
    SUSPENSION_ENLARGED = 2, /* a reservation is larger than the settings ask, for a restore */
    SUSPENSION_COUNTED = 4,  /* its last swap was to the host */
};

bool ledger_has_suspension_flag(const struct ledger *ledger, enum suspension_flag flag);
bool ledger_set_suspension_flag(struct ledger *ledger, enum suspension_flag flag,
                                bool value); /* if changed */

/* Whether the quota had a reservation on the GPU when it gave them up. */
bool ledger_gave_up_reservation(const struct ledger *ledger, int gpu);
void ledger_note_given_up(struct ledger *ledger, int gpu, bool was_reserved);

/* The right to resize the quota's reservations for a suspend or a wake. It expires unless it is taken again,
 * so that a stopped or killed holder delays the others only for seconds. *lease is 0 while it is not held. */
bool ledger_take_lease(struct ledger *ledger, int64_t *lease);
void ledger_drop_lease(struct ledger *ledger, int64_t *lease);

/* The swaps in one direction. */
struct swaps {
    uint64_t count, total_ns, last_ns;
};

void ledger_note_swap(struct ledger *ledger, bool is_wake, int64_t duration);
struct swaps ledger_swaps(const struct ledger *ledger, bool is_wake);
