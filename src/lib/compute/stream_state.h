/* Lanes: each thread's own record of its launches on each stream, and the batch that it has open there. */
#pragma once
#include "lib/compute/event_timer.h"

enum {
    STREAMS_PER_THREAD = 16 /* for each thread; the one that has rested longest makes room */
};

/* One thread's launches on one stream. */
struct stream_state {
    struct event_timer *timer;
    unsigned generation;
    CUstream stream;
    int64_t last_launch, last_jiffy, last_held_back;
    int64_t busy_until; /* by the guesses, and kept up only during batches */

    struct batch *batch;          /* open: it has a start and no end */
    struct event *last_end;       /* of the batch just closed, while the next can start from it */
    struct estimate *last_closer; /* that batch's last kernel */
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
    struct launch launch;
};

struct thread_streams {
    struct stream_state all[STREAMS_PER_THREAD];
    struct stream_state *latest;
    unsigned seed;
};

extern _Thread_local struct thread_streams *thread_streams __attribute__((tls_model("initial-exec")));

static inline bool stream_state_matches(const struct stream_state *ss, CUcontext context, CUstream stream)
{
    return ss->stream == stream && ss->timer && context && ss->timer->context == context &&
           ss->timer->generation == ss->generation;
}

struct stream_state *stream_state_find(CUcontext context, CUstream stream);
struct stream_state *stream_state_add(CUcontext context,
                                      CUstream stream); /* NULL if the context cannot be metered */

/* These two record an event, so the caller must be in a call on the lane's stream. */
void batch_open(struct stream_state *ss);
void batch_close(struct stream_state *ss);

/* Closes the batch so that what follows, a sleep or a wait, is in no batch. */
void batch_flush(struct stream_state *ss);

/* Drops the batch unmeasured. */
void batch_discard(struct stream_state *ss);

void stream_states_after_fork(void);
