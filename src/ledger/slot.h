/* Members: who holds a seat in the ledger, and whether they are still there. PIDs play no part in that,
 * because they are reused and differ between namespaces. */
#pragma once
#include "ledger/ledger.h"

/* The file whose open descriptions keep the counted resource alive (for us, the driver's control device).
 * A member's anchor is a byte lock on such a description, so it ends exactly when the resource does. Anchors
 * show only through the same inode; whoever has no such witness goes by the member's lock on the ledger,
 * which ends with the process. */
struct ctl_file {
    int fd;
    uint64_t node; /* file_identity(fd); 0 if there is no witness */
};

struct ctl_file ctl_file_of(int fd);

struct slot_params {
    uint64_t liveness_lock, node; /* 0 for one that holds nothing */
    struct process_id process;
    int32_t rank, local_rank;
    char command[96];
};

struct ledger_slot {
    uint64_t generation;
    void *pin;   /* a mapping that keeps the seat's lock, even if the program closes every descriptor */
    int kept_fd; /* see file_keep_locks */
    uint32_t slot_index;
};

/* Places a new anchor on the witness's description. Returns 0 if it takes no locks. */
uint64_t liveness_lock_take(const struct ctl_file *ctl);
void liveness_lock_drop(int fd, uint64_t liveness_lock);

/* Notes on the witness's description that it holds memory under this ledger. False if others still hold some
 * under a file that had this path, in this mount namespace, and was deleted: the limit would count twice. */
bool ledger_claim_path(const struct ledger *ledger, const struct ctl_file *ctl, struct error *error);

bool ledger_join(struct ledger *ledger, const struct slot_params *params, const struct ctl_file *ctl,
                 struct ledger_slot *slot, struct error *error);
void ledger_leave(struct ledger_slot *slot);

/* Tests members for life, opening the ledger only if it must. */
struct liveness_check {
    const struct ledger *ledger;
    const struct ctl_file *ctl;
    int fd;
};

struct liveness_check liveness_check_start(const struct ledger *ledger, const struct ctl_file *ctl);
bool slot_is_alive(struct liveness_check *check, uint32_t slot_index); /* true when in doubt */
void liveness_check_end(struct liveness_check *check);

/* Refunds all that a member holds on a GPU, unless its seat has changed hands. */
void ledger_clear_slot(struct ledger *ledger, int gpu, uint32_t writer, uint32_t slot_index,
                       uint64_t generation);
bool ledger_slot_holds(const struct ledger *ledger, int gpu, uint32_t slot_index);
