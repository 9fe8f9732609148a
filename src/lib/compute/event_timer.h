/* A meter times the work of one context: it lends out events, and turns finished batches into GPU time. */
#pragma once
#include <pthread.h>

#include "lib/compute/contention.h"
#include "lib/compute/estimate.h"
#include "lib/compute/tokens.h"

enum {
    BATCH_LAUNCHES = 128,
    PENDING_PROBES_MAX = 16
};

/* An event. One batch's end is often the next one's start. */
struct event {
    struct event *next;
    CUevent handle;
    unsigned generation; /* the meter's, when it was made */
    _Atomic unsigned references;
    bool has_time;
    int64_t time;
};

/* Launches on one stream, between two marks. */
struct batch {
    struct batch *next;
    CUstream stream; /* only tells streams apart */
    struct event *start, *end;
    int64_t paid;
    int64_t idle; /* of the GPU, between the start and the first kernel */
    unsigned count;
    struct launch launches[BATCH_LAUNCHES];
};

struct probe {
    struct event *event;
    int64_t before, after;
};

struct event_timer {
    struct event_timer *next;    /* never freed; a free one serves the next context */
    _Atomic CUcontext context;   /* NULL if free */
    _Atomic unsigned generation; /* rises when the context goes, and every event with it */
    struct tokens *tokens;       /* NULL if the context cannot be metered */

    pthread_mutex_t lock; /* for the next two lists; never held across a call to CUDA */
    struct event *free_events;
    struct batch *submitted; /* the newest first */
    _Atomic int64_t queued_ns;
    _Atomic int queued_launches, queued_batches;
    _Atomic uint64_t recent_streams; /* a bit for each, by hash */
    _Atomic int64_t
        underestimated_until; /* a guess was far too low, so runs that look cheap are measured too */
    _Atomic int64_t sample_limit_until; /* batches have come too thick, so only dear runs are measured */
    _Atomic int64_t
        overlaps_until; /* which lifts that: unmeasured, parallel streams would each pay in full */
    _Atomic unsigned batch_count;

    /* Whoever sets this may call CUDA on the context and use the rest. Launches never wait for it. */
    atomic_bool is_locked;
    struct batch *running; /* the oldest first */
    struct event *origin;  /* times are measured from a recent mark, because CUDA gives them as floats */
    CUstream probe_stream;
    struct probe probes[PENDING_PROBES_MAX];
    unsigned probe_count;
    uint64_t earlier_streams;
    int64_t streams_since;
    struct contention contention;

    struct estimate_table estimates;
};

struct event_timer *event_timer_list(void);

/* Made if need be. */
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

/* The rest need the claim. These two move batches to the running list, and dispose of one taken off it. */
void take_submitted(struct event_timer *timer);
void batch_retire(struct event_timer *timer, struct batch *batch);

/* In collect.c. These need the relaxed capture mode, and probing also needs the context to be current. */
void event_timer_poll(struct event_timer *timer);
void event_timer_probe(struct event_timer *timer, int64_t now);

/* The same from one of the program's threads, whose capture mode it puts back. */
void event_timer_poll_inline(struct event_timer *timer);

void event_timers_after_fork(void);
