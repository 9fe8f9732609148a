/* What a job has on the node besides its ledger: its record and its reservations. `run` makes them, the
 * keeper looks after them, and `run` takes over again if the keeper is killed. */
#pragma once
#include "cli/reservations.h"
#include "quota/record.h"

struct job_claim {
    const struct ledger *ledger; /* NULL before claim_init and after claim_release */
    struct own_record record;
    struct reservation_set reservations;
    int64_t refresh_due; /* CLOCK_MONOTONIC */
};

void claim_init(struct job_claim *claim, const struct ledger *ledger);

/* Opens the enclosing quotas, and names them in the record. */
bool claim_open_hierarchy(struct job_claim *claim, struct error *error);

/* Copies the priority from the quotas into the record, unpublished. Returns whether it has changed. */
bool claim_update_priority(struct job_claim *claim);

/* The calling process looks after the claim from now on. */
void claim_take_over(struct job_claim *claim);

/* For `run`, once the keeper has been forked. It keeps the memory held in case the keeper dies. */
void claim_hand_over(struct job_claim *claim);

/* Like poll for POLLIN, until `due` at the latest. Meanwhile it serves the reservations, joins those that
 * `set` has started, and keeps the record's figures current. */
void claim_poll(struct job_claim *claim, struct pollfd *polled, size_t count, int64_t due);

bool claim_has_descriptor(const struct job_claim *claim, int fd);

/* Lets go of the memory. Unless the job goes on under its keeper, it also withdraws the record. */
void claim_release(struct job_claim *claim, bool job_goes_on);
