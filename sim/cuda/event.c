/* Events. Each holds a mark in the simulated scheduler until its time is known. */
#include "memory.h"

enum {
    EVENT_DISABLE_TIMING = 2,
    EVENT_FLAGS = 7,
    SLICE_POLL_NS = 100000
};

static void drop_mark(struct event *event)
{
    if (event->mark)
        gpusim_unmark(event->header.context->channel, event->mark);
    event->mark = 0;
}

static bool is_complete(struct event *event)
{
    if (event->mark)
        event->time = gpusim_mark_time(event->header.context->channel, event->mark);
    if (event->time)
        drop_mark(event);
    return !event->mark;
}

result check_event_complete(void *event)
{
    return is_complete(event) ? SUCCESS : ERROR_NOT_READY;
}

API(cuEventCreate, struct event **event, unsigned flags)
{
    ENTER();
    struct context *context;
    TRY(current_context(&context));
    REQUIRE(event && flags <= EVENT_FLAGS, ERROR_INVALID_VALUE);
    *event = new_object(TYPE_EVENT, sizeof **event, context);
    REQUIRE(*event, ERROR_OUT_OF_MEMORY);
    (*event)->flags = flags;
    return SUCCESS;
}

API(cuEventDestroy_v2, struct event *event)
{
    ENTER();
    REQUIRE(is_a(TYPE_EVENT, event), ERROR_INVALID_HANDLE);
    drop_mark(event);
    recycle_object(event);
    return SUCCESS;
}
VARIANT(cuEventDestroy, (struct event * event), cuEventDestroy_v2(event))

static result record(struct event *event, struct stream *stream)
{
    ENTER();
    TRY(find_stream(stream, &stream));
    REQUIRE(is_a(TYPE_EVENT, event) && event->header.context == stream->header.context, ERROR_INVALID_HANDLE);
    TRY(check_legacy_use(stream));
    drop_mark(event);
    event->time = event->capture_id = 0;
    if (stream->capture)
        return capture_record(stream, event);
    event->position = stream_tail(stream);
    extend_stream(stream, event->position);
    event->mark = gpusim_mark(event->header.context->channel, event->position);
    return event->mark ? SUCCESS : ERROR_OUT_OF_MEMORY;
}
STREAM_API(cuEventRecord, (struct event * event, struct stream *stream), record(event, stream))
STREAM_API(cuEventRecordWithFlags, (struct event * event, struct stream *stream, unsigned flags),
           flags ? ERROR_NOT_SUPPORTED : record(event, stream))

static result check_readable(const struct event *event)
{
    REQUIRE(is_a(TYPE_EVENT, event), ERROR_INVALID_HANDLE);
    return check_event_not_captured(event);
}

API(cuEventQuery, struct event *event)
{
    ENTER_AS(CRASHES);
    TRY(check_readable(event));
    TRY(check_unsafe_call());
    return check_event_complete(event);
}

API(cuEventSynchronize, struct event *event)
{
    ENTER_AS(CRASHES);
    TRY(check_readable(event));
    TRY(check_unsafe_call());
    struct context *context = event->header.context;
    uint32_t mark = event->mark;
    if (mark)
        TRY(wait_for_position(context, event->position));
    while (is_a(TYPE_EVENT, event) && event->mark == mark && !is_complete(event))
        sleep_unlocked(SLICE_POLL_NS);
    pools_after_wait(context->device);
    return SUCCESS;
}

API(cuEventElapsedTime_v2, float *milliseconds, struct event *start, struct event *end)
{
    ENTER();
    REQUIRE(milliseconds, ERROR_INVALID_VALUE);
    TRY(check_readable(start));
    TRY(check_readable(end));
    REQUIRE(!((start->flags | end->flags) & EVENT_DISABLE_TIMING) &&
                start->header.context == end->header.context,
            ERROR_INVALID_HANDLE);
    REQUIRE(is_complete(start) && is_complete(end), ERROR_NOT_READY);
    REQUIRE(start->time && end->time, ERROR_INVALID_HANDLE);
    *milliseconds = (float)((double)(int64_t)(end->time - start->time) / 1e6);
    return SUCCESS;
}
VARIANT(cuEventElapsedTime, (float *milliseconds, struct event *start, struct event *end),
        cuEventElapsedTime_v2(milliseconds, start, end))

/* Positions of two contexts cannot be compared, so there it is the calling thread that waits. */
static result wait_for_event(struct stream *stream, struct event *event, unsigned flags)
{
    ENTER();
    TRY(find_stream(stream, &stream));
    REQUIRE(is_a(TYPE_EVENT, event), ERROR_INVALID_HANDLE);
    REQUIRE(!flags, ERROR_NOT_SUPPORTED);
    TRY(check_legacy_use(stream));
    bool captured;
    TRY(capture_wait(stream, event, &captured));
    if (captured || !event->mark)
        return SUCCESS;
    if (event->header.context != stream->header.context)
        return wait_for_position(event->header.context, event->position);
    extend_stream(stream, event->position);
    return SUCCESS;
}
STREAM_API(cuStreamWaitEvent, (struct stream * stream, struct event *event, unsigned flags),
           wait_for_event(stream, event, flags))

API(cuCtxWaitEvent, struct context *context, struct event *event)
{
    ENTER();
    REQUIRE(is_a(TYPE_CONTEXT, context) && is_a(TYPE_EVENT, event), ERROR_INVALID_HANDLE);
    REQUIRE(event->header.context == context, ERROR_NOT_SUPPORTED);
    extend_stream(&context->legacy, event->position); /* which non-blocking streams ignore */
    return SUCCESS;
}

/* Simulated kernels write no memory and signal no semaphore, so these wait for all the context's work. */
static result wait_for_context(struct stream *stream)
{
    ENTER();
    TRY(find_stream(stream, &stream));
    TRY(check_not_capturing(stream));
    extend_stream(stream, stream->header.context->submitted);
    return SUCCESS;
}
STREAM_API(cuStreamWaitValue32_v2, (struct stream * stream, uint64_t address, uint32_t value, unsigned flags),
           ((void)address, (void)value, (void)flags, wait_for_context(stream)))
STREAM_API(cuStreamWaitValue64_v2, (struct stream * stream, uint64_t address, uint64_t value, unsigned flags),
           ((void)address, (void)value, (void)flags, wait_for_context(stream)))
STREAM_API(cuStreamBatchMemOp_v2, (struct stream * stream, unsigned count, void *operations, unsigned flags),
           ((void)count, (void)operations, (void)flags, wait_for_context(stream)))
STREAM_API(cuWaitExternalSemaphoresAsync,
           (void *semaphores, void *values, unsigned count, struct stream *stream),
           ((void)semaphores, (void)values, (void)count, wait_for_context(stream)))
