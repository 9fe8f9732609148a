#include "lib/compute/event_timer.h"

#include <stdlib.h>
#include <string.h>

#include "util/clock.h"
#include "util/math.h"

/* Reading a mark takes some 4 µs of a core, and a batch has up to two. They are rationed many at a time, or
 * the same part of a program's loop could go without each time. */
#define SAMPLE_LIMIT_PERIOD (32 * MILLISECOND)

enum {
    SAMPLE_LIMIT_BATCHES = 32
};

static struct event_timer *_Atomic all_timers;

struct event_timer *event_timer_list(void)
{
    return all_timers;
}

static struct event_timer *find(CUcontext context)
{
    struct event_timer *timer = all_timers;
    while (timer && timer->context != context)
        timer = timer->next;
    return timer;
}

/* A launch may go to a stream of a context that is not the thread's current one. Returns whether to leave
 * again. */
static bool enter(CUcontext context)
{
    CUcontext current;
    return cuda()->cuCtxGetCurrent(&current) == CUDA_SUCCESS && current != context &&
           cuda()->cuCtxPushCurrent_v2(context) == CUDA_SUCCESS;
}

static void leave(bool has_entered)
{
    CUcontext left;
    if (has_entered)
        cuda()->cuCtxPopCurrent_v2(&left);
}

struct event_timer *event_timer_for(CUcontext context)
{
    struct event_timer *timer = find(context);
    if (timer)
        return timer;
    uint8_t uuid[16];
    CUcontext current;
    bool has_entered = enter(context), is_known = cuda_current_gpu(&current, uuid);
    leave(has_entered);
    if (!is_known)
        return NULL;
    struct tokens *tokens = tokens_for(uuid);
    runtime_lock();
    if (!(timer = find(context)) && !(timer = find(NULL)) && (timer = calloc(1, sizeof *timer))) {
        pthread_mutex_init(&timer->lock, NULL);
        timer->next = all_timers;
        all_timers = timer;
    }
    if (timer && !timer->context) {
        timer->tokens = tokens;
        timer->context = context;
    }
    runtime_unlock();
    return timer;
}

static struct event *event_take(struct event_timer *timer)
{
    pthread_mutex_lock(&timer->lock);
    struct event *event = timer->free_events;
    if (event)
        timer->free_events = event->next;
    pthread_mutex_unlock(&timer->lock);
    if (event || !(event = calloc(1, sizeof *event)))
        return event;
    event->generation = timer->generation;
    bool has_entered = enter(timer->context);
    CUresult status = cuda()->cuEventCreate(&event->handle, 0);
    leave(has_entered);
    if (status == CUDA_SUCCESS)
        return event;
    free(event);
    return NULL;
}

struct event *event_record(struct event_timer *timer, CUstream stream)
{
    struct event *event = event_take(timer);
    if (!event)
        return NULL;
    event->references = 1;
    event->has_time = false;
    if (cuda()->cuEventRecord(event->handle, stream) == CUDA_SUCCESS)
        return event;
    event_release(timer, event);
    return NULL;
}

void event_release(struct event_timer *timer, struct event *event)
{
    if (!event || --event->references > 0)
        return;
    pthread_mutex_lock(&timer->lock);
    if (event->generation == timer->generation) {
        event->next = timer->free_events;
        timer->free_events = event;
    } else {
        free(event);
    }
    pthread_mutex_unlock(&timer->lock);
}

static void count_toward_sample_limit(struct event_timer *timer, int64_t now)
{
    int64_t began = timer->sample_limit_until;
    if (began <= now && ++timer->batch_count % SAMPLE_LIMIT_BATCHES == 0)
        timer->sample_limit_until = max_i64(began + SAMPLE_LIMIT_PERIOD, now);
}

void event_timer_submit(struct event_timer *timer, struct batch *batch, int64_t now)
{
    count_toward_sample_limit(timer, now);
    timer->queued_ns += batch->paid;
    timer->queued_launches += (int)batch->count;
    timer->queued_batches++;
    timer->recent_streams |= UINT64_C(1) << ((uintptr_t)batch->stream * UINT64_C(0x9E3779B97F4A7C15) >> 58);
    pthread_mutex_lock(&timer->lock);
    batch->next = timer->submitted;
    timer->submitted = batch;
    pthread_mutex_unlock(&timer->lock);
}

void take_submitted(struct event_timer *timer)
{
    pthread_mutex_lock(&timer->lock);
    struct batch *newest = timer->submitted;
    timer->submitted = NULL;
    pthread_mutex_unlock(&timer->lock);
    struct batch **end = &timer->running;
    while (newest && *end)
        end = &(*end)->next;
    while (newest) {
        struct batch *batch = newest;
        newest = batch->next;
        batch->next = *end;
        *end = batch;
    }
}

void batch_retire(struct event_timer *timer, struct batch *batch)
{
    timer->queued_ns -= batch->paid;
    timer->queued_launches -= (int)batch->count;
    timer->queued_batches--;
    event_release(timer, batch->start);
    event_release(timer, batch->end);
    free(batch);
}

bool event_timer_trylock(struct event_timer *timer)
{
    return !atomic_exchange(&timer->is_locked, true);
}

void event_timer_unlock(struct event_timer *timer)
{
    timer->is_locked = false;
}

/* CUDA has destroyed the events and the stream. What was paid for unfinished work stands. */
static void forget_context(struct event_timer *timer)
{
    pthread_mutex_lock(&timer->lock);
    timer->generation++;
    for (struct event *event; (event = timer->free_events); free(event))
        timer->free_events = event->next;
    pthread_mutex_unlock(&timer->lock);
    take_submitted(timer);
    for (struct batch *batch; (batch = timer->running); batch_retire(timer, batch))
        timer->running = batch->next;
    while (timer->probe_count > 0)
        event_release(timer, timer->probes[--timer->probe_count].event);
    event_release(timer, timer->origin);
    timer->origin = NULL;
    timer->probe_stream = NULL;
    timer->contention = (struct contention){0};
    memset(&timer->estimates, 0, sizeof timer->estimates);
    timer->context = NULL;
}

static _Thread_local struct event_timer *paused __attribute__((tls_model("initial-exec")));

void compute_pause(CUcontext context)
{
    struct event_timer *timer = paused = find(context);
    if (!timer)
        return;
    int cancel_state;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    while (!event_timer_trylock(timer))
        sleep_ns(50 * MICROSECOND);
    if (timer->context == context)
        event_timer_poll_inline(timer);
    pthread_setcancelstate(cancel_state, NULL);
}

void compute_resume(CUcontext context, bool is_gone)
{
    if (!paused)
        return;
    if (is_gone && paused->context == context)
        forget_context(paused);
    event_timer_unlock(paused);
}

void event_timers_after_fork(void)
{
    all_timers = NULL; /* CUDA does not survive a fork */
}
