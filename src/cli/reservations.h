/* A quota's reservations on all its GPUs, as `run`, its keeper and `set` hold them. */
#pragma once
#include <poll.h>

#include "quota/swap_room.h"

struct reservation_set {
    const char *path;           /* of the quota's ledger; the caller sets it in a zeroed set */
    struct hierarchy hierarchy; /* the quota and those around it, once reservation_set_open has succeeded */
    size_t count;
    struct {
        struct gpu_id gpu;
        struct reservation *reservation;
    } items[LEDGER_GPUS];
    char node_dir[LEDGER_PATH];
    int64_t serve_due; /* CLOCK_MONOTONIC */
};

struct reservation_size {
    struct gpu_id gpu;
    uint64_t bytes;
};

/* These two may be called again after they have succeeded. */
bool reservation_set_open(struct reservation_set *set, struct error *error);
struct reservation *reservation_set_join(struct reservation_set *set, const struct gpu_id *gpu,
                                         struct error *error);

struct reservation *reservation_set_find(const struct reservation_set *set, const struct gpu_id *gpu);

/* Gives every GPU its size, or changes nothing: then *failed is the one at fault, and errno is that of
 * reservation_resize. Reservations that end up empty are closed. */
bool reservation_set_resize(struct reservation_set *set, const struct reservation_size *sizes, size_t count,
                            size_t *failed, struct error *error);

/* Waits like poll, at most until `due`, and serves the reservations meanwhile. It may return early. */
void reservation_set_poll(struct reservation_set *set, struct pollfd *polled, size_t count, int64_t due);

/* A reservation ends with its last holder, so a command keeps a new one until the keeper has joined it. */
bool reservation_set_pass_to_keeper(struct reservation_set *set, struct error *error);

/* For giving up and taking back the reservations of an open set's own quota. */
struct swap_room reservation_set_swap_room(struct reservation_set *set);

void reservation_set_close(struct reservation_set *set);
