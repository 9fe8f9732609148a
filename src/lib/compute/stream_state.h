/* What each thread remembers of its launches on each stream.
 *
 * A run is a series of launches between which the stream does not go idle. A batch is a part of a run with an
 * event at each end, by which it is timed. */
#pragma once
#include "lib/compute/event_timer.h"

enum {
    STREAMS_PER_THREAD = 16 /* the least recently used one is replaced */
};

struct stream_state {
    struct event_timer *timer;
    unsigned generation; /* the timer's, when this was created */
    CUstream stream;
    uint64_t launch_count;
    int64_t last_launch, last_throttled;
    int64_t last_coarse_time; /* of the last launch on the slow path */

    /* The launch in progress. */
    struct {
        void *code;
        struct estimate *estimate;
        int64_t cost; /* the estimate, as it was paid */
        bool is_kernel, is_timed_alone, closes_batch, found_stream_idle;
    } launch;

    struct {
        unsigned length, previous_length;
        int64_t cost;
        bool is_timed;
    } run;

    /* See enum batch_state. */
    struct {
        struct batch *open;
        struct event *last_end;
        struct estimate *last_kernel; /* the one before last_end */
        int64_t busy_until;           /* when the stream should go idle, by the estimates of timed launches */
    } batch;

    /* The launches that are timed singly in this period, by launch_count. */
    struct {
        uint64_t first, count, planned_after;
        int64_t planned_at;
    } samples;
};

struct thread_streams {
    struct stream_state all[STREAMS_PER_THREAD];
    struct stream_state *latest;
    unsigned seed;
};

extern THREAD_LOCAL struct thread_streams *thread_streams;

static inline bool stream_state_matches(const struct stream_state *ss, CUcontext context, CUstream stream)
{
    return ss->stream == stream && ss->timer && context && ss->timer->context == context &&
           ss->timer->generation == ss->generation;
}

struct stream_state *stream_state_find(CUcontext context, CUstream stream);
struct stream_state *stream_state_add(CUcontext context, CUstream stream); /* NULL if it cannot be timed */
void stream_states_after_fork(void);

enum batch_state {
    BATCH_NONE,   /* launches are paid for by their estimates alone */
    BATCH_OPEN,   /* a start event is in the stream, and launches join the batch */
    BATCH_CLOSED, /* an end event is the last thing in the stream, and can start the next batch */
};

static inline enum batch_state batch_state(const struct stream_state *ss)
{
    return ss->batch.open ? BATCH_OPEN : ss->batch.last_end ? BATCH_CLOSED : BATCH_NONE;
}

/* The first three may record an event, so the program must be in a call on this stream, and not capturing. A
 * failure leaves BATCH_NONE. */
void batch_open(struct stream_state *ss);    /* to BATCH_OPEN */
void batch_close(struct stream_state *ss);   /* from BATCH_OPEN to BATCH_CLOSED */
void batch_flush(struct stream_state *ss);   /* to BATCH_NONE, so that a sleep or a wait is in no batch */
void batch_discard(struct stream_state *ss); /* to BATCH_NONE, without timing the open batch */

/* In throttle.c. Returns when the launch in progress is paid for, and may sleep. */
void throttle_launch(struct stream_state *ss, bool is_held_by_monitor);
void throttle_collective(struct stream_state *ss);
