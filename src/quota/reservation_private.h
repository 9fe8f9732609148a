/* What the reservation*.c files share. */
#pragma once
#include "nvidia/rm_device.h"
#include "quota/held_file.h"
#include "quota/reservation.h"

struct reservation {
    struct ledger *levels;
    int depth;
    int entry; /* the GPU's, in levels[0] */
    struct gpu_id gpu;
    char node_dir[LEDGER_PATH];

    /* Shared by all the processes. */
    struct rm_device device;
    int file_fd, socket_fd;
    struct held_file *file;

    struct ctl_file ctl;
    uint64_t socket_identity;
    uint64_t stuck_piece; /* one that was changing when this process last served */
    int64_t stuck_since;
};

/* Sends the descriptors to the processes that have asked for them. */
void reservation_answer_joiners(struct reservation *reservation);

/* ---- reservation_pieces.c */

/* Allocates one piece of up to so many bytes, and returns its size or 0. Unless it is urgent, the piece is no
 * larger than is convenient to give up. */
uint64_t pieces_take(struct reservation *reservation, uint64_t bytes, bool is_urgent);

/* Frees a piece that a killed or stopped process has left half allocated or half freed. */
void pieces_free_stuck(struct reservation *reservation, int64_t now);
