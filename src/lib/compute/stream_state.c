#include "lib/compute/stream_state.h"

#include <stdlib.h>

#include "lib/compute/worker.h"
#include "util/clock.h"

_Thread_local struct lanes *lanes __attribute__((tls_model("initial-exec")));
static pthread_key_t lanes_key;

void lane_abandon(struct lane *lane)
{
    if (lane->batch)
        meter_release_mark(lane->meter, lane->batch->start);
    meter_release_mark(lane->meter, lane->last_end);
    free(lane->batch);
    lane->batch = NULL;
    lane->last_end = NULL;
}

static void free_lanes(void *ended)
{
    for (int i = 0; i < LANES; i++)
        lane_abandon(&((struct lanes *)ended)->all[i]);
    free(ended);
    lanes = NULL;
}

static void make_key(void)
{
    pthread_key_create(&lanes_key, free_lanes);
}

struct lane *lane_find(CUcontext context, CUstream stream)
{
    if (lanes && lane_is(lanes->latest, context, stream))
        return lanes->latest;
    for (int i = 0; lanes && i < LANES; i++)
        if (lane_is(&lanes->all[i], context, stream))
            return lanes->latest = &lanes->all[i];
    return NULL;
}

struct lane *lane_add(CUcontext context, CUstream stream)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    struct meter *meter = meter_for(context);
    if (!meter || !meter->budget)
        return NULL;
    if (!lanes) {
        if (!(lanes = calloc(1, sizeof *lanes)))
            return NULL;
        pthread_once(&once, make_key);
        pthread_setspecific(lanes_key, lanes);
        lanes->seed = (unsigned)clock_ns(CLOCK_MONOTONIC);
    }
    ticker_start();
    struct lane *oldest = lanes->all;
    for (int i = 1; i < LANES; i++)
        if (lanes->all[i].last_launch < oldest->last_launch)
            oldest = &lanes->all[i];
    lane_abandon(oldest);
    *oldest = (struct lane){.meter = meter, .life = meter->life, .stream = stream};
    return lanes->latest = oldest;
}

void lane_close_batch(struct lane *lane)
{
    struct batch *batch = lane->batch;
    if (!batch || !batch->count || !(batch->end = meter_mark(lane->meter, lane->stream))) {
        lane_abandon(lane);
        return;
    }
    batch->end->references++;
    lane->last_end = batch->end;
    lane->last_closer = batch->guesses[batch->count - 1].cost;
    lane->batch = NULL;
    meter_hand_in(lane->meter, batch, lane->last_launch);
}

void lane_open_batch(struct lane *lane)
{
    struct mark *start = lane->last_end ? lane->last_end : meter_mark(lane->meter, lane->stream);
    lane->last_end = NULL;
    struct batch *batch = lane->batch = start ? malloc(sizeof *batch) : NULL;
    if (!batch) {
        meter_release_mark(lane->meter, start);
        return;
    }
    batch->stream = lane->stream == CU_STREAM_PER_THREAD ? lane : lane->stream;
    batch->start = start;
    batch->paid = batch->idle = 0;
    batch->count = 0;
}

void lane_break_off(struct lane *lane)
{
    lane_close_batch(lane);
    lane_abandon(lane);
}

void lanes_after_fork(void)
{
    if (lanes)
        pthread_setspecific(lanes_key, NULL);
    lanes = NULL;
}
