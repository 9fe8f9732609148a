/* Streams. A context runs its work in the order of submission, so a stream is only a position in
 * that order. */
#include "memory.h"

enum {
    SHORTEST_SLEEP_NS = 10000,
    SLEEP_NS_MAX = 50000000,
    HIGHEST_PRIORITY = -5
};

static result per_thread_stream(struct context *context, struct stream **stream)
{
    for (*stream = context->per_thread; *stream; *stream = (*stream)->next_per_thread)
        if ((*stream)->thread == own_thread())
            return SUCCESS;
    *stream = new_object(TYPE_STREAM, sizeof **stream, context);
    REQUIRE(*stream, ERROR_OUT_OF_MEMORY);
    (*stream)->thread = own_thread();
    (*stream)->next_per_thread = context->per_thread;
    context->per_thread = *stream;
    return SUCCESS;
}

static bool is_default(const struct stream *handle)
{
    return !handle || handle == LEGACY_STREAM || handle == PER_THREAD_STREAM;
}

result find_stream(struct stream *handle, struct stream **stream)
{
    *stream = handle;
    if (!is_default(handle))
        return is_a(TYPE_STREAM, handle) ? SUCCESS : ERROR_INVALID_HANDLE;
    struct context *context;
    TRY(current_context(&context));
    *stream = &context->legacy;
    return handle == PER_THREAD_STREAM ? per_thread_stream(context, stream) : SUCCESS;
}

static uint64_t later(uint64_t one, uint64_t other)
{
    return one > other ? one : other;
}

uint64_t stream_tail(const struct stream *stream)
{
    const struct context *context = stream->header.context;
    if (stream == &context->legacy)
        return context->blocking_tail;
    return stream->flags & STREAM_NON_BLOCKING ? stream->tail : later(stream->tail, context->legacy.tail);
}

void extend_stream(struct stream *stream, uint64_t position)
{
    struct context *context = stream->header.context;
    stream->tail = later(stream_tail(stream), position);
    if (!(stream->flags & STREAM_NON_BLOCKING))
        context->blocking_tail = later(context->blocking_tail, stream->tail);
}

static bool has_reached(struct context *context, uint64_t position)
{
    if (context->known_progress < position)
        context->known_progress = gpusim_progress(context->channel);
    return context->known_progress >= position;
}

result check_context_idle(void *object)
{
    struct context *context = object;
    return has_reached(context, context->submitted) ? SUCCESS : ERROR_NOT_READY;
}

/* Work never runs faster than the clock, so it is safe to sleep for all that remains. */
result wait_for_position(struct context *context, uint64_t position)
{
    for (uint64_t id = context->id; !has_reached(context, position);) {
        uint64_t remaining = later(position - context->known_progress, SHORTEST_SLEEP_NS);
        sleep_unlocked(remaining < SLEEP_NS_MAX ? remaining : SLEEP_NS_MAX);
        REQUIRE(context->id == id, ERROR_CONTEXT_IS_DESTROYED);
    }
    return SUCCESS;
}

API(cuStreamCreateWithPriority, struct stream **stream, unsigned flags, int priority)
{
    ENTER();
    struct context *context;
    TRY(current_context(&context));
    REQUIRE(stream && flags <= STREAM_NON_BLOCKING, ERROR_INVALID_VALUE);
    *stream = new_object(TYPE_STREAM, sizeof **stream, context);
    REQUIRE(*stream, ERROR_OUT_OF_MEMORY);
    (*stream)->flags = flags;
    if (priority < 0)
        (*stream)->priority = priority < HIGHEST_PRIORITY ? HIGHEST_PRIORITY : priority;
    return SUCCESS;
}
VARIANT(cuStreamCreate, (struct stream * *stream, unsigned flags),
        cuStreamCreateWithPriority(stream, flags, 0))

API(cuCtxGetStreamPriorityRange, int *lowest, int *highest)
{
    ENTER();
    struct context *context;
    TRY(current_context(&context));
    if (lowest)
        *lowest = 0;
    if (highest)
        *highest = HIGHEST_PRIORITY;
    return SUCCESS;
}

API(cuStreamDestroy_v2, struct stream *stream)
{
    ENTER();
    REQUIRE(!is_default(stream) && is_a(TYPE_STREAM, stream), ERROR_INVALID_HANDLE);
    abandon_capture(stream);
    recycle_object(stream);
    return SUCCESS;
}
VARIANT(cuStreamDestroy, (struct stream * stream), cuStreamDestroy_v2(stream))

static result describe(struct stream *stream, struct context **context, unsigned *flags, int *priority)
{
    ENTER();
    TRY(find_stream(stream, &stream));
    REQUIRE(context || flags || priority, ERROR_INVALID_VALUE);
    if (context)
        *context = stream->header.context;
    if (flags)
        *flags = stream->flags;
    if (priority)
        *priority = stream->priority;
    return SUCCESS;
}
STREAM_API(cuStreamGetCtx, (struct stream * stream, struct context **context),
           describe(stream, context, NULL, NULL))
STREAM_API(cuStreamGetFlags, (struct stream * stream, unsigned *flags), describe(stream, NULL, flags, NULL))
STREAM_API(cuStreamGetPriority, (struct stream * stream, int *priority),
           describe(stream, NULL, NULL, priority))

static result finish(struct stream *stream, bool wait)
{
    ENTER_AS(CRASHES);
    TRY(find_stream(stream, &stream));
    TRY(check_not_capturing(stream));
    TRY(check_legacy_use(stream));
    TRY(check_unsafe_call());
    struct context *context = stream->header.context;
    if (!wait)
        return has_reached(context, stream_tail(stream)) ? SUCCESS : ERROR_NOT_READY;
    TRY(wait_for_position(context, stream_tail(stream)));
    pools_after_wait(context->device);
    return SUCCESS;
}
STREAM_API(cuStreamQuery, (struct stream * stream), finish(stream, false))
STREAM_API(cuStreamSynchronize, (struct stream * stream), finish(stream, true))
