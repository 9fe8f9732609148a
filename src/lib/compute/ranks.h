/* Keeps the NCCL ranks of one quota from sleeping while another spins on the GPU for them. Ranks launch the
 * same collectives in the same order, so one that has launched fewer than another is being waited for. */
#pragma once
#include "ledger/ledger.h"

/* This process on one GPU. Threads use it without a lock, since a lost update only delays a launch. */
struct rank {
    _Atomic uint32_t launched;    /* collectives */
    _Atomic uint32_t all_at_last; /* the whole quota's count after its last one */
    atomic_bool has_peers;        /* in the same quota */
};

void rank_note_collective(struct rank *rank, struct ledger *quota);
bool rank_is_awaited(const struct rank *rank, const struct ledger *quota);
