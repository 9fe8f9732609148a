/* Times one context's work: keeps a pool of CUDA events, and converts finished batches to GPU time. */
#pragma once
#include <pthread.h>

#include "lib/compute/contention.h"
#include "lib/compute/estimate.h"
#include "lib/compute/tokens.h"

enum {
    BATCH_LAUNCHES = 128,
    PENDING_PROBES_MAX = 64
};

/* Reference-counted, because one batch's end is often the next one's start. */
struct event {
    struct event *next;
    CUevent handle;
    unsigned generation; /* the timer's, when this was created */
    _Atomic unsigned references;
    unsigned context_waits; /* when it was recorded */
    bool has_time;
    int64_t time;
};

/* Counts the calls that made all streams of a context wait. No event can be recorded on those streams then,
 * so a batch that spans such a call is not timed. */
extern _Atomic unsigned context_waits;

/* Launches on one stream, between two events. */
struct batch {
    struct batch *next;
    CUstream stream; /* only compared, never passed to CUDA */
    struct event *start, *end;
    int64_t paid;
    int64_t idle; /* of the GPU, between the start and the first kernel */
    unsigned count;
    bool is_collective; /* one of NCCL's kernels, for which nothing was paid */
    struct launch launches[BATCH_LAUNCHES];
};

struct probe {
    struct event *event;
    int64_t before, after;
};

struct event_timer {
    struct event_timer *next;    /* never freed, but reused for another context */
    _Atomic CUcontext context;   /* NULL if free */
    _Atomic unsigned generation; /* incremented when the context and its events are destroyed */
    struct tokens *tokens;       /* NULL if the GPU is unknown */
    int hardware_queues;         /* CUDA_DEVICE_MAX_CONNECTIONS */
    bool launches_block;         /* CUDA_LAUNCH_BLOCKING */

    pthread_mutex_t list_lock; /* for the next two lists; never held across a call to CUDA */
    struct event *free_events;
    struct batch *submitted; /* the newest first */
    _Atomic int64_t queued_ns;
    _Atomic int queued_launches, queued_batches;
    _Atomic uint64_t recent_streams; /* a bit for each stream, by hash */

    _Atomic int64_t underestimated_until; /* an estimate was far too low, so cheap runs are timed too */
    _Atomic int64_t sample_limit_until;   /* batches are too frequent, so only expensive runs are timed */
    _Atomic int64_t overlaps_until;       /* lifts that limit, or parallel streams would each pay in full */
    _Atomic unsigned batch_count;

    /* The holder of this lock may call CUDA on the context and use the fields below. Launches only try it. */
    atomic_bool is_locked;
    struct batch *running; /* the oldest first */
    struct event *origin;  /* a recent event, since CUDA gives times as float differences */
    CUstream probe_stream;
    struct probe probes[PENDING_PROBES_MAX];
    unsigned probe_count;
    uint64_t earlier_streams;
    int64_t streams_since;
    struct contention contention;
    int64_t collective_allowance; /* how much of NCCL's time may still be charged */

    struct estimate_table estimates;
};

struct event_timer *event_timer_list(void);

/* Creates the timer on first use. */
struct event_timer *event_timer_for(CUcontext context);

/* NULL if CUDA refuses. */
struct event *event_record(struct event_timer *timer, CUstream stream);
void event_release(struct event_timer *timer, struct event *event);

void event_timer_submit(struct event_timer *timer, struct batch *batch, int64_t now);

static inline bool event_timer_can_sample(const struct event_timer *timer, int64_t now)
{
    return timer->sample_limit_until <= now || now < timer->overlaps_until;
}

bool event_timer_trylock(struct event_timer *timer);
void event_timer_unlock(struct event_timer *timer);

/* These need the lock and the relaxed capture mode. Probing also needs the context to be current. */
void event_timer_poll(struct event_timer *timer);
void event_timer_probe(struct event_timer *timer, int64_t now);

/* Polls on one of the program's threads, and restores its capture mode. Needs the lock. */
void event_timer_poll_inline(struct event_timer *timer);

void event_timers_after_fork(void);
