/* Members: who holds a seat in the ledger, and whether they are still there. PIDs play no part in that,
 * because they are reused and differ between namespaces. */
#pragma once
#include "ledger/ledger.h"

/* The file whose open descriptions keep the counted resource alive (for us, the driver's control device).
 * A member's anchor is a byte lock on such a description, so it ends exactly when the resource does. Anchors
 * show only through the same inode; whoever has no such witness goes by the member's lock on the ledger,
 * which ends with the process. */
struct witness {
    int fd;
    uint64_t node; /* file_identity(fd); 0 if there is no witness */
};

struct witness witness_of(int fd);

struct applicant {
    uint64_t anchor, node; /* 0 for one that holds nothing */
    struct process_id process;
    int32_t rank, local_rank;
    char command[96];
};

struct seat {
    uint64_t generation;
    void *pin;   /* a mapping that keeps the seat's lock, even if the program closes every descriptor */
    int kept_fd; /* see file_keep_locks */
    uint32_t member;
};

/* Places a new anchor on the witness's description. Returns 0 if it takes no locks. */
uint64_t anchor_place(const struct witness *witness);
void anchor_lift(int fd, uint64_t anchor);

/* Notes on the witness's description that it holds memory under this ledger. False if others still hold some
 * under a file that had this path, in this mount namespace, and was deleted: the limit would count twice. */
bool ledger_claim_path(const struct ledger *ledger, const struct witness *witness, struct error *error);

bool ledger_join(struct ledger *ledger, const struct applicant *applicant, const struct witness *witness,
                 struct seat *seat, struct error *error);
void ledger_leave(struct seat *seat);

/* Tests members for life, opening the ledger only if it must. */
struct survey {
    const struct ledger *ledger;
    const struct witness *witness;
    int fd;
};

struct survey survey_start(const struct ledger *ledger, const struct witness *witness);
bool survey_finds_alive(struct survey *survey, uint32_t member); /* true when in doubt */
void survey_end(struct survey *survey);

/* Refunds all that a member holds on a GPU, unless its seat has changed hands. */
void ledger_clear_member(struct ledger *ledger, int gpu, uint32_t writer, uint32_t member,
                         uint64_t generation);
bool ledger_member_holds(const struct ledger *ledger, int gpu, uint32_t member);
