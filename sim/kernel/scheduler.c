#include "scheduler.h"
#include "files.h"
#include "kernel.h"
#include "machine.h"
#include "requests.h"

enum {
    STEPS_PER_TRANSACTION = 3
};

static uint64_t earlier(uint64_t one, uint64_t other)
{
    return one < other ? one : other;
}

static bool is_queued(const struct object *object)
{
    return object->links[RING_PEERS].next != 0;
}

uint32_t busy_in_window(const struct object *channel, uint64_t window)
{
    if (channel->channel.window == window)
        return channel->channel.busy_in_window;
    return channel->channel.window == window + 1 ? channel->channel.busy_in_window_before : 0;
}

static uint64_t slice_of(const struct object *channel)
{
    return UINT64_C(1000) * (channel->channel.slice_us ? channel->channel.slice_us : DEFAULT_SLICE_US);
}

/* Gives the GPU to the channel that has just become first in the queue. */
static void begin_slice(struct txn *txn, struct gpu *gpu)
{
    if (!gpu->running)
        return;
    gpu->switch_end =
        gpu->clock + (gpu->loaded == gpu->running ? 0 : UINT64_C(1000) * machine->hardware.switch_us);
    gpu->slice_end = gpu->switch_end + slice_of(object_at(txn, gpu->running));
    gpu->loaded = gpu->running;
}

static void join_queue(struct txn *txn, uint32_t index)
{
    struct gpu *gpu = gpu_at(txn, object_at(txn, index)->gpu);
    if (is_queued(object_at(txn, index)) || object_at(txn, index)->channel.is_disabled)
        return;
    ring_append(txn, RING_PEERS, &gpu->running, index);
    if (gpu->running == index)
        begin_slice(txn, gpu);
}

static void leave_queue(struct txn *txn, struct gpu *gpu, uint32_t index)
{
    bool was_running = gpu->running == index;
    ring_remove(txn, RING_PEERS, &gpu->running, index);
    if (was_running)
        begin_slice(txn, gpu);
}

static void run(struct gpu *gpu, struct object *channel, uint64_t until)
{
    uint64_t window = gpu->clock / SAMPLE_WINDOW_NS;
    bool alone = channel->links[RING_PEERS].next == gpu->running;
    until = earlier(earlier(until, (window + 1) * SAMPLE_WINDOW_NS), alone ? UINT64_MAX : gpu->slice_end);
    uint64_t time = until - gpu->clock;
    channel->channel.busy_in_window_before = busy_in_window(channel, window - 1);
    channel->channel.busy_in_window = busy_in_window(channel, window) + time;
    channel->channel.window = window;
    channel->channel.done += time;
    gpu->busy += time;
    gpu->clock = until;
    if (until > gpu->slice_end)
        gpu->slice_end += round_up(until - gpu->slice_end, slice_of(channel));
}

/* Plays one happening. Returns true if there was none left before `now`. */
static bool step(struct txn *txn, struct gpu *gpu, uint64_t now)
{
    if (!gpu->running) {
        gpu->clock = now > gpu->clock ? now : gpu->clock;
        return true;
    }
    struct object *channel = object_at(txn, gpu->running);
    uint32_t first_mark = channel->channel.first_mark;
    struct object *mark = first_mark ? object_at(txn, first_mark) : NULL;
    uint64_t goal = mark ? mark->mark.position : channel->channel.submitted;
    if (gpu->clock < gpu->switch_end) {
        if (gpu->clock >= now)
            return true;
        gpu->clock = earlier(now, gpu->switch_end);
    } else if (goal <= channel->channel.done && mark) {
        mark->mark.time = gpu->clock;
        ring_remove(txn, RING_PEERS, &channel->channel.first_mark, first_mark);
    } else if (goal <= channel->channel.done) {
        leave_queue(txn, gpu, gpu->running);
    } else if (gpu->clock >= now) {
        return true;
    } else if (gpu->clock >= gpu->slice_end) {
        gpu->running = channel->links[RING_PEERS].next;
        begin_slice(txn, gpu);
    } else {
        run(gpu, channel, earlier(now, gpu->clock + (goal - channel->channel.done)));
    }
    return false;
}

static bool reach(struct txn *txn, uint32_t gpu, uint64_t now)
{
    for (int i = 0; i < STEPS_PER_TRANSACTION; i++)
        if (step(txn, gpu_at(txn, gpu), now))
            return true;
    return false;
}

typedef uint64_t errand_action(struct txn *txn, uint32_t channel, uint64_t argument);

/* Something to do to a channel once its GPU has been brought to the present. */
struct errand {
    struct channel_name name;
    errand_action *action;
    uint32_t gpu;
    uint64_t now, argument, result;
    bool done;
};

static uint32_t try_errand(struct txn *txn, void *argument)
{
    struct errand *errand = argument;
    uint32_t channel = 0;
    if (errand->action) {
        uint32_t client = object_find(txn, SCOPE_CLIENTS, errand->name.client);
        channel = client ? object_find(txn, client, errand->name.handle) : 0;
        if (!channel || object_at(txn, channel)->kind != KIND_CHANNEL)
            return NV_OBJECT_NOT_FOUND;
        errand->gpu = object_at(txn, channel)->gpu;
    }
    errand->done = reach(txn, errand->gpu, errand->now);
    if (errand->done && errand->action)
        errand->result = errand->action(txn, channel, errand->argument);
    return NV_OK;
}

static bool finish_errand(struct errand *errand)
{
    errand->now = gpusim_now();
    while (!errand->done)
        if (transact(try_errand, errand) != NV_OK)
            return false;
    return true;
}

void scheduler_catch_up(uint32_t gpu)
{
    finish_errand(&(struct errand){.gpu = gpu});
}

/* `if_gone` is the answer for a channel that no longer exists, chosen so that nobody waits for it. */
static uint64_t on_channel(struct channel_name name, errand_action *action, uint64_t argument,
                           uint64_t if_gone)
{
    struct errand errand = {.name = name, .action = action, .argument = argument};
    reap_if_stale();
    return finish_errand(&errand) ? errand.result : if_gone;
}

static uint64_t submit(struct txn *txn, uint32_t channel, uint64_t nanoseconds)
{
    join_queue(txn, channel);
    return object_at(txn, channel)->channel.submitted += nanoseconds;
}

uint64_t gpusim_submit(struct channel_name channel, uint64_t nanoseconds)
{
    return on_channel(channel, submit, nanoseconds, 0);
}

static uint64_t read_progress(struct txn *txn, uint32_t channel, uint64_t unused)
{
    (void)unused;
    return object_at(txn, channel)->channel.done;
}

uint64_t gpusim_progress(struct channel_name channel)
{
    return on_channel(channel, read_progress, 0, UINT64_MAX);
}

static void insert_in_order(struct txn *txn, uint32_t *first, uint32_t index)
{
    uint32_t successor = 0;
    struct object other;
    for (uint32_t at = *first ? object_at(txn, *first)->links[RING_PEERS].previous : 0;
         at && successor != *first; at = other.links[RING_PEERS].previous) {
        peek(txn, TABLE_OBJECT, at, &other);
        if (other.mark.position <= object_at(txn, index)->mark.position)
            break;
        successor = at;
    }
    ring_append(txn, RING_PEERS, successor ? &successor : first, index);
    if (successor == *first)
        *first = index;
}

static uint64_t add_mark(struct txn *txn, uint32_t channel_index, uint64_t position)
{
    struct object *channel = object_at(txn, channel_index);
    const struct gpu *gpu = gpu_at(txn, channel->gpu);
    uint32_t handle = ++object_at(txn, channel->scope)->client.last_mark;
    uint32_t index = object_add(txn, KIND_MARK, channel_index, SCOPE_MARKS + channel->scope, handle);
    if (!index)
        return 0;
    struct object *mark = object_at(txn, index);
    mark->mark.position = earlier(position, channel->channel.submitted);
    if (position <= channel->channel.done && !channel->channel.is_disabled &&
        (!gpu->running || gpu->running == channel_index)) {
        mark->mark.time = gpu->clock;
    } else {
        insert_in_order(txn, &channel->channel.first_mark, index);
        join_queue(txn, channel_index);
    }
    return handle;
}

uint32_t gpusim_mark(struct channel_name channel, uint64_t position)
{
    return (uint32_t)on_channel(channel, add_mark, position, 0);
}

static uint32_t find_mark(struct txn *txn, uint32_t channel, uint64_t handle)
{
    return object_find(txn, SCOPE_MARKS + object_at(txn, channel)->scope, (uint32_t)handle);
}

static uint64_t read_mark(struct txn *txn, uint32_t channel, uint64_t handle)
{
    uint32_t index = find_mark(txn, channel, handle);
    return index ? object_at(txn, index)->mark.time : 1;
}

uint64_t gpusim_mark_time(struct channel_name channel, uint32_t mark)
{
    return on_channel(channel, read_mark, mark, 1);
}

static uint64_t remove_mark(struct txn *txn, uint32_t channel, uint64_t handle)
{
    uint32_t index = find_mark(txn, channel, handle);
    if (index)
        object_remove(txn, index);
    return 0;
}

void gpusim_unmark(struct channel_name channel, uint32_t mark)
{
    on_channel(channel, remove_mark, mark, 0);
}

static uint64_t set_slice(struct txn *txn, uint32_t channel, uint64_t microseconds)
{
    object_at(txn, channel)->channel.slice_us = microseconds;
    return NV_OK;
}

uint32_t control_set_time_slice(const struct control_call *call)
{
    uint64_t microseconds = *(const uint64_t *)call->params;
    if (!microseconds || microseconds > UINT32_MAX)
        return NV_INVALID_ARGUMENT;
    return on_channel((struct channel_name){call->caller.client, call->handle}, set_slice, microseconds,
                      NV_OBJECT_NOT_FOUND);
}

static uint64_t set_disabled(struct txn *txn, uint32_t index, uint64_t is_disabled)
{
    struct object *channel = object_at(txn, index);
    channel->channel.is_disabled = is_disabled;
    channel->channel.times_disabled += is_disabled;
    if (is_disabled && is_queued(channel))
        leave_queue(txn, gpu_at(txn, channel->gpu), index);
    else if (channel->channel.first_mark || channel->channel.done < channel->channel.submitted)
        join_queue(txn, index);
    return NV_OK;
}

/* The argument is two names: a channel's, and its group's for the result. */
static uint32_t find_group(struct txn *txn, void *argument)
{
    struct channel_name *names = argument;
    uint32_t client = object_find(txn, SCOPE_CLIENTS, names[0].client);
    uint32_t index = client ? object_find(txn, client, names[0].handle) : 0;
    if (!index || object_at(txn, index)->class_id != CLASS_CHANNEL)
        return NV_OBJECT_NOT_FOUND;
    names[1] = (struct channel_name){names[0].client, object_at(txn, object_at(txn, index)->parent)->handle};
    return NV_OK;
}

/* A simulated context has one channel, so this disables its whole group. */
uint32_t control_disable_channels(const struct control_call *call)
{
    const struct disable_channels *request = call->params;
    uint32_t status =
        request->count > COUNT_OF(request->channels) || request->event ? NV_INVALID_ARGUMENT : NV_OK;
    for (uint32_t i = 0; i < request->count && status == NV_OK; i++) {
        struct channel_name names[2] = {{request->clients[i], request->channels[i]}};
        status = names[0].client == call->caller.client ? transact(find_group, names)
                                                        : NV_INSUFFICIENT_PERMISSIONS;
        if (status == NV_OK)
            status = on_channel(names[1], set_disabled, request->disables != 0, NV_OBJECT_NOT_FOUND);
    }
    return status;
}

void scheduler_forget(struct txn *txn, uint32_t index)
{
    const struct object *object = object_at(txn, index);
    if (object->kind == KIND_MARK) {
        if (is_queued(object))
            ring_remove(txn, RING_PEERS, &object_at(txn, object->parent)->channel.first_mark, index);
        return;
    }
    struct gpu *gpu = gpu_at(txn, object->gpu);
    if (is_queued(object))
        leave_queue(txn, gpu, index);
    gpu->freed_while_disabled += object->channel.is_disabled;
    if (object->channel.done) {
        uint32_t slot = object->gpu * FINISHED_ROWS + gpu->finished_count++ % FINISHED_ROWS;
        struct finished *finished = row(txn, TABLE_FINISHED, slot);
        *finished = (struct finished){object_at(txn, object->scope)->client.owner, object->channel.done};
    }
}
