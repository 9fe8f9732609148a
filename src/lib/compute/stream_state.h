/* Lanes: each thread's own record of its launches on each stream, and the batch that it has open there. */
#pragma once
#include "lib/compute/event_timer.h"

enum {
    LANES = 16 /* for each thread; the one that has rested longest makes room */
};

/* One thread's launches on one stream. */
struct lane {
    struct meter *meter;
    unsigned life;
    CUstream stream;
    int64_t last_launch, last_jiffy, last_held_back;
    int64_t busy_until; /* by the guesses, and kept up only during batches */

    struct batch *batch;      /* open: it has a start and no end */
    struct mark *last_end;    /* of the batch just closed, while the next can start from it */
    struct cost *last_closer; /* that batch's last kernel */
    unsigned run_length, last_run_length;
    int64_t run_cost;
    bool measures_run;

    uint64_t launches;
    struct {
        uint64_t first, count, planned_after; /* in launches */
        int64_t planned_at;
    } samples;

    /* The launch in progress. */
    void *code;
    bool is_kernel, is_alone, is_last, meets_idle_stream;
    struct guess guess;
};

struct lanes {
    struct lane all[LANES];
    struct lane *latest;
    unsigned seed;
};

extern _Thread_local struct lanes *lanes __attribute__((tls_model("initial-exec")));

static inline bool lane_is(const struct lane *lane, CUcontext context, CUstream stream)
{
    return lane->stream == stream && lane->meter && context && lane->meter->context == context &&
           lane->meter->life == lane->life;
}

struct lane *lane_find(CUcontext context, CUstream stream);
struct lane *lane_add(CUcontext context, CUstream stream); /* NULL if the context cannot be metered */

/* These two record an event, so the caller must be in a call on the lane's stream. */
void lane_open_batch(struct lane *lane);
void lane_close_batch(struct lane *lane);

/* Closes the batch so that what follows, a sleep or a wait, is in no batch. */
void lane_break_off(struct lane *lane);

/* Drops the batch unmeasured. */
void lane_abandon(struct lane *lane);

void lanes_after_fork(void);
