#include "lib/compute/event_timer.h"

#include <stdlib.h>
#include <string.h>

#include "util/clock.h"
#include "util/math.h"

/* Reading a mark takes some 4 µs of a core, and a batch has up to two. They are rationed many at a time, or
 * the same part of a program's loop could go without each time. */
#define RATION_PERIOD (32 * MILLISECOND)

enum {
    BATCHES_PER_RATION = 32
};

static struct meter *_Atomic all_meters;

struct meter *meters(void)
{
    return all_meters;
}

static struct meter *find(CUcontext context)
{
    struct meter *meter = all_meters;
    while (meter && meter->context != context)
        meter = meter->next;
    return meter;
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

struct meter *meter_for(CUcontext context)
{
    struct meter *meter = find(context);
    if (meter)
        return meter;
    uint8_t uuid[16];
    CUcontext current;
    bool has_entered = enter(context), is_known = cuda_current_gpu(&current, uuid);
    leave(has_entered);
    if (!is_known)
        return NULL;
    struct budget *budget = budget_for(uuid);
    session_lock();
    if (!(meter = find(context)) && !(meter = find(NULL)) && (meter = calloc(1, sizeof *meter))) {
        pthread_mutex_init(&meter->lock, NULL);
        meter->next = all_meters;
        all_meters = meter;
    }
    if (meter && !meter->context) {
        meter->budget = budget;
        meter->context = context;
    }
    session_unlock();
    return meter;
}

static struct mark *take_mark(struct meter *meter)
{
    pthread_mutex_lock(&meter->lock);
    struct mark *mark = meter->spare_marks;
    if (mark)
        meter->spare_marks = mark->next;
    pthread_mutex_unlock(&meter->lock);
    if (mark || !(mark = calloc(1, sizeof *mark)))
        return mark;
    mark->life = meter->life;
    bool has_entered = enter(meter->context);
    CUresult status = cuda()->cuEventCreate(&mark->event, 0);
    leave(has_entered);
    if (status == CUDA_SUCCESS)
        return mark;
    free(mark);
    return NULL;
}

struct mark *meter_mark(struct meter *meter, CUstream stream)
{
    struct mark *mark = take_mark(meter);
    if (!mark)
        return NULL;
    mark->references = 1;
    mark->has_time = false;
    if (cuda()->cuEventRecord(mark->event, stream) == CUDA_SUCCESS)
        return mark;
    meter_release_mark(meter, mark);
    return NULL;
}

void meter_release_mark(struct meter *meter, struct mark *mark)
{
    if (!mark || --mark->references > 0)
        return;
    pthread_mutex_lock(&meter->lock);
    if (mark->life == meter->life) {
        mark->next = meter->spare_marks;
        meter->spare_marks = mark;
    } else {
        free(mark);
    }
    pthread_mutex_unlock(&meter->lock);
}

static void draw_ration(struct meter *meter, int64_t now)
{
    int64_t began = meter->rationed_until;
    if (began <= now && ++meter->batch_count % BATCHES_PER_RATION == 0)
        meter->rationed_until = max_i64(began + RATION_PERIOD, now);
}

void meter_hand_in(struct meter *meter, struct batch *batch, int64_t now)
{
    draw_ration(meter, now);
    meter->queued_ns += batch->paid;
    meter->queued_launches += (int)batch->count;
    meter->queued_batches++;
    meter->recent_streams |= UINT64_C(1) << ((uintptr_t)batch->stream * UINT64_C(0x9E3779B97F4A7C15) >> 58);
    pthread_mutex_lock(&meter->lock);
    batch->next = meter->handed_in;
    meter->handed_in = batch;
    pthread_mutex_unlock(&meter->lock);
}

void meter_take_in(struct meter *meter)
{
    pthread_mutex_lock(&meter->lock);
    struct batch *newest = meter->handed_in;
    meter->handed_in = NULL;
    pthread_mutex_unlock(&meter->lock);
    struct batch **end = &meter->running;
    while (newest && *end)
        end = &(*end)->next;
    while (newest) {
        struct batch *batch = newest;
        newest = batch->next;
        batch->next = *end;
        *end = batch;
    }
}

void meter_retire(struct meter *meter, struct batch *batch)
{
    meter->queued_ns -= batch->paid;
    meter->queued_launches -= (int)batch->count;
    meter->queued_batches--;
    meter_release_mark(meter, batch->start);
    meter_release_mark(meter, batch->end);
    free(batch);
}

bool meter_try_claim(struct meter *meter)
{
    return !atomic_exchange(&meter->is_claimed, true);
}

void meter_unclaim(struct meter *meter)
{
    meter->is_claimed = false;
}

/* CUDA has destroyed the events and the stream. What was paid for unfinished work stands. */
static void forget_context(struct meter *meter)
{
    pthread_mutex_lock(&meter->lock);
    meter->life++;
    for (struct mark *mark; (mark = meter->spare_marks); free(mark))
        meter->spare_marks = mark->next;
    pthread_mutex_unlock(&meter->lock);
    meter_take_in(meter);
    for (struct batch *batch; (batch = meter->running); meter_retire(meter, batch))
        meter->running = batch->next;
    while (meter->probe_count > 0)
        meter_release_mark(meter, meter->probes[--meter->probe_count].mark);
    meter_release_mark(meter, meter->origin);
    meter->origin = NULL;
    meter->probe_stream = NULL;
    meter->timeline = (struct timeline){0};
    memset(&meter->costs, 0, sizeof meter->costs);
    meter->context = NULL;
}

static _Thread_local struct meter *paused __attribute__((tls_model("initial-exec")));

void compute_pause(CUcontext context)
{
    struct meter *meter = paused = find(context);
    if (!meter)
        return;
    int cancel_state;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    while (!meter_try_claim(meter))
        sleep_ns(50 * MICROSECOND);
    if (meter->context == context)
        meter_collect_here(meter);
    pthread_setcancelstate(cancel_state, NULL);
}

void compute_resume(CUcontext context, bool is_gone)
{
    if (!paused)
        return;
    if (is_gone && paused->context == context)
        forget_context(paused);
    meter_unclaim(paused);
}

void meters_after_fork(void)
{
    all_meters = NULL; /* CUDA does not survive a fork */
}
