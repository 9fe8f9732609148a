/* A meter times the work of one context: it lends out events, and turns finished batches into GPU time. */
#pragma once
#include <pthread.h>

#include "lib/compute/contention.h"
#include "lib/compute/estimate.h"
#include "lib/compute/tokens.h"

enum {
    BATCH_LAUNCHES = 128,
    METER_PROBES = 16
};

/* An event. One batch's end is often the next one's start. */
struct mark {
    struct mark *next;
    CUevent event;
    unsigned life; /* the meter's, when it was made */
    _Atomic unsigned references;
    bool has_time;
    int64_t time;
};

/* Launches on one stream, between two marks. */
struct batch {
    struct batch *next;
    CUstream stream; /* only tells streams apart */
    struct mark *start, *end;
    int64_t paid;
    int64_t idle; /* of the GPU, between the start and the first kernel */
    unsigned count;
    struct guess guesses[BATCH_LAUNCHES];
};

struct probe {
    struct mark *mark;
    int64_t before, after;
};

struct meter {
    struct meter *next;        /* never freed; a free one serves the next context */
    _Atomic CUcontext context; /* NULL if free */
    _Atomic unsigned life;     /* rises when the context goes, and every event with it */
    struct budget *budget;     /* NULL if the context cannot be metered */

    pthread_mutex_t lock; /* for the next two lists; never held across a call to CUDA */
    struct mark *spare_marks;
    struct batch *handed_in; /* the newest first */
    _Atomic int64_t queued_ns;
    _Atomic int queued_launches, queued_batches;
    _Atomic uint64_t recent_streams; /* a bit for each, by hash */
    _Atomic int64_t doubted_until;   /* a guess was far too low, so runs that look cheap are measured too */
    _Atomic int64_t rationed_until;  /* batches have come too thick, so only dear runs are measured */
    _Atomic int64_t
        overlaps_until; /* which lifts that: unmeasured, parallel streams would each pay in full */
    _Atomic unsigned batch_count;

    /* Whoever sets this may call CUDA on the context and use the rest. Launches never wait for it. */
    atomic_bool is_claimed;
    struct batch *running; /* the oldest first */
    struct mark *origin;   /* times are measured from a recent mark, because CUDA gives them as floats */
    CUstream probe_stream;
    struct probe probes[METER_PROBES];
    unsigned probe_count;
    uint64_t earlier_streams;
    int64_t streams_since;
    struct timeline timeline;

    struct costs costs;
};

struct meter *meters(void);

/* Made if need be. */
struct meter *meter_for(CUcontext context);

/* NULL if CUDA refuses. */
struct mark *meter_mark(struct meter *meter, CUstream stream);
void meter_release_mark(struct meter *meter, struct mark *mark);

void meter_hand_in(struct meter *meter, struct batch *batch, int64_t now);

static inline bool meter_has_marks_to_spare(const struct meter *meter, int64_t now)
{
    return meter->rationed_until <= now || now < meter->overlaps_until;
}

bool meter_try_claim(struct meter *meter);
void meter_unclaim(struct meter *meter);

/* The rest need the claim. These two move batches to the running list, and dispose of one taken off it. */
void meter_take_in(struct meter *meter);
void meter_retire(struct meter *meter, struct batch *batch);

/* In collect.c. These need the relaxed capture mode, and probing also needs the context to be current. */
void meter_collect(struct meter *meter);
void meter_probe(struct meter *meter, int64_t now);

/* The same from one of the program's threads, whose capture mode it puts back. */
void meter_collect_here(struct meter *meter);

void meters_after_fork(void);
