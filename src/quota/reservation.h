/* A quota's reservation on one GPU. Its unused part is really allocated, so that nobody else can take it.
 *
 * The memory belongs to a driver client whose descriptors all the quota's processes share. Each of them can
 * give pieces up and take them back without waiting for another, and the memory is held for as long as any of
 * them has the reservation open. docs/design.md has the protocol. Threads may share one. */
#pragma once
#include "quota/neighbours.h"

struct reservation;

/* levels[0] is the quota, followed by those around it; they must stay open. Joins its reservation on the GPU,
 * or else makes an empty one. errno is EAGAIN if all the processes that have it are stopped. A forked child
 * may go on using it. */
struct reservation *reservation_open(struct ledger *levels, int depth, const struct gpu_id *gpu,
                                     const char *node_dir, struct error *error);
void reservation_close(struct reservation *reservation);

/* All or nothing. errno is ENOSPC if the card lacks the room, and EDQUOT if an enclosing quota does. */
bool reservation_resize(struct reservation *reservation, uint64_t bytes, struct error *error);

/* Lets other processes join, and takes back what dead ones held. Call it after the nanoseconds that it
 * returned, or sooner if the descriptor is readable. */
int64_t reservation_serve(struct reservation *reservation);
int reservation_fd(const struct reservation *reservation);

/* ---- For the library */

uint64_t reservation_size(const struct reservation *reservation);
uint64_t reservation_card_free(const struct reservation *reservation);
uint64_t reservation_held(const struct reservation *reservation);
uint64_t reservation_unused(const struct reservation *reservation); /* pending charges count as unused */

/* False if the program has closed the descriptors. Their numbers may be its own by now, so the reservation is
 * then abandoned instead of closed. Another thread that is still using it does no harm. */
bool reservation_is_intact(const struct reservation *reservation);
void reservation_abandon(struct reservation *reservation);

/* Makes used and held memory add up to the reservation, but leaves an excess of up to `slack` for later.
 * False if memory is missing. */
bool reservation_balance(struct reservation *reservation, uint64_t slack);

/* The same, counting as used so many bytes that the driver has granted and the ledger does not show yet. */
void reservation_trim(struct reservation *reservation, uint64_t granted);

/* Frees at least so many held bytes, or all. Returns how many. */
uint64_t reservation_release(struct reservation *reservation, uint64_t bytes);

/* The size of the first piece that releasing so many bytes would free, or 0. */
uint64_t reservation_next_piece(const struct reservation *reservation, uint64_t bytes);

/* Leaves a little of the card free for a moment, for the page tables and channels that the driver allocates
 * without a request. Returns how much has to be released for that. */
uint64_t reservation_leave_driver_room(struct reservation *reservation);

/* Keeps the processes that serve the reservation from taking memory that is meant for a request. */
void reservation_note_hand_over(struct reservation *reservation, bool is_in_progress);

/* One attempt to take back so many bytes in one piece, or all that are missing. Returns how many it took. */
uint64_t reservation_retake(struct reservation *reservation, uint64_t bytes);

/* Announces that a slot is about to free so many bytes, and replaces them now if the card has room; false if
 * it has not. The negative amount ends the announcement. */
bool reservation_note_leaving(struct reservation *reservation, const struct ledger_slot *slot, int64_t bytes);
