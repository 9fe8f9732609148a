#include "lib/compute/stream_state.h"

#include <stdlib.h>

#include "util/clock.h"

THREAD_LOCAL struct thread_streams *thread_streams;
static pthread_key_t thread_streams_key;

static void free_thread_streams(void *streams)
{
    for (int i = 0; i < STREAMS_PER_THREAD; i++)
        batch_discard(&((struct thread_streams *)streams)->all[i]);
    free(streams);
    thread_streams = NULL;
}

static void make_key(void)
{
    pthread_key_create(&thread_streams_key, free_thread_streams);
}

struct stream_state *stream_state_find(CUcontext context, CUstream stream)
{
    if (thread_streams && stream_state_matches(thread_streams->latest, context, stream))
        return thread_streams->latest;
    for (int i = 0; thread_streams && i < STREAMS_PER_THREAD; i++)
        if (stream_state_matches(&thread_streams->all[i], context, stream))
            return thread_streams->latest = &thread_streams->all[i];
    return NULL;
}

struct stream_state *stream_state_add(CUcontext context, CUstream stream)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    struct event_timer *timer = event_timer_for(context);
    if (!timer || !timer->tokens)
        return NULL;
    if (!thread_streams) {
        if (!(thread_streams = calloc(1, sizeof *thread_streams)))
            return NULL;
        pthread_once(&once, make_key);
        pthread_setspecific(thread_streams_key, thread_streams);
        thread_streams->seed = (unsigned)clock_ns(CLOCK_MONOTONIC);
    }
    worker_start(&compute_module);
    struct stream_state *oldest = thread_streams->all;
    for (int i = 1; i < STREAMS_PER_THREAD; i++)
        if (thread_streams->all[i].last_launch < oldest->last_launch)
            oldest = &thread_streams->all[i];
    batch_discard(oldest);
    *oldest = (struct stream_state){.timer = timer, .generation = timer->generation, .stream = stream};
    return thread_streams->latest = oldest;
}

void stream_states_after_fork(void)
{
    if (thread_streams)
        pthread_setspecific(thread_streams_key, NULL);
    thread_streams = NULL;
}

void batch_open(struct stream_state *ss)
{
    if (ss->batch.last_end && ss->batch.last_end->context_waits != context_waits)
        batch_discard(ss);
    struct event *start = ss->batch.last_end ? ss->batch.last_end : event_record(ss->timer, ss->stream);
    ss->batch.last_end = NULL;
    struct batch *batch = ss->batch.open = start ? malloc(sizeof *batch) : NULL;
    if (!batch) {
        event_release(ss->timer, start);
        return;
    }
    batch->stream = ss->stream == CU_STREAM_PER_THREAD ? ss : ss->stream;
    batch->start = start;
    batch->paid = batch->idle = 0;
    batch->count = 0;
    batch->is_collective = false;
}

void batch_close(struct stream_state *ss)
{
    struct batch *batch = ss->batch.open;
    if (!batch || !batch->count || batch->start->context_waits != context_waits ||
        !(batch->end = event_record(ss->timer, ss->stream))) {
        batch_discard(ss);
        return;
    }
    batch->end->references++;
    ss->batch.last_end = batch->end;
    ss->batch.last_kernel = batch->launches[batch->count - 1].estimate;
    ss->batch.open = NULL;
    event_timer_submit(ss->timer, batch, ss->last_launch);
}

void batch_flush(struct stream_state *ss)
{
    batch_close(ss);
    batch_discard(ss);
}

void batch_discard(struct stream_state *ss)
{
    if (ss->batch.open)
        event_release(ss->timer, ss->batch.open->start);
    event_release(ss->timer, ss->batch.last_end);
    free(ss->batch.open);
    ss->batch.open = NULL;
    ss->batch.last_end = NULL;
}
