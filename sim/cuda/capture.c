/* Stream capture, and the rules by which other calls spoil it. */
#include "cuda.h"

#include <stdlib.h>

enum mode {
    MODE_GLOBAL,
    MODE_THREAD_LOCAL,
    MODE_RELAXED
};
enum capture_status {
    CAPTURE_NONE,
    CAPTURE_ACTIVE,
    CAPTURE_INVALIDATED
};
enum {
    MAX_CAPTURED_STREAMS = 64
};

struct capture {
    struct capture *next;
    uint64_t id, thread, nanoseconds;
    enum mode mode;
    bool invalidated;
    int stream_count;
    struct stream *streams[MAX_CAPTURED_STREAMS]; /* it began in the first */
};

static struct capture *captures;
static _Thread_local enum mode thread_mode;

static result spoil(struct capture *capture, result error)
{
    capture->invalidated = true;
    return error;
}

result check_unsafe_call(void)
{
    result outcome = SUCCESS;
    for (struct capture *capture = captures; capture && thread_mode != MODE_RELAXED;
         capture = capture->next) {
        bool own = capture->thread == own_thread();
        if (own ? capture->mode != MODE_RELAXED : capture->mode == MODE_GLOBAL && thread_mode == MODE_GLOBAL)
            outcome = spoil(capture, ERROR_STREAM_CAPTURE_UNSUPPORTED);
    }
    return outcome;
}

static bool has_stream_in(const struct capture *capture, const struct context *context, bool blocking_only)
{
    for (int i = 0; i < capture->stream_count; i++) {
        const struct stream *stream = capture->streams[i];
        if (stream->header.context == context && !(blocking_only && stream->flags & STREAM_NON_BLOCKING))
            return true;
    }
    return false;
}

static bool would_depend_on(const struct stream *stream, const struct capture *capture)
{
    return stream == &stream->header.context->legacy && has_stream_in(capture, stream->header.context, true);
}

result check_legacy_use(const struct stream *stream)
{
    result outcome = SUCCESS;
    for (struct capture *capture = captures; capture; capture = capture->next)
        if (would_depend_on(stream, capture))
            outcome = spoil(capture, ERROR_STREAM_CAPTURE_IMPLICIT);
    return outcome;
}

result check_context_not_capturing(const struct context *context)
{
    result outcome = SUCCESS;
    for (struct capture *capture = captures; capture; capture = capture->next)
        if (has_stream_in(capture, context, false))
            outcome = spoil(capture, ERROR_STREAM_CAPTURE_UNSUPPORTED);
    return outcome;
}

result check_not_capturing(const struct stream *stream)
{
    return stream->capture ? spoil(stream->capture, ERROR_STREAM_CAPTURE_UNSUPPORTED) : SUCCESS;
}

static struct capture *capture_of(const struct event *event)
{
    struct capture *capture = captures;
    while (capture && capture->id != event->capture_id)
        capture = capture->next;
    return capture;
}

result check_event_not_captured(const struct event *event)
{
    if (capture_of(event))
        return spoil(capture_of(event), ERROR_CAPTURED_EVENT);
    return event->capture_id ? ERROR_INVALID_VALUE : SUCCESS;
}

result capture_launch(struct stream *stream, uint64_t nanoseconds)
{
    REQUIRE(!stream->capture->invalidated, ERROR_STREAM_CAPTURE_INVALIDATED);
    stream->capture->nanoseconds += nanoseconds;
    stream->captured_launches++;
    return SUCCESS;
}

result capture_record(struct stream *stream, struct event *event)
{
    REQUIRE(!stream->capture->invalidated, ERROR_STREAM_CAPTURE_INVALIDATED);
    event->capture_id = stream->capture->id;
    event->captured_in = stream;
    event->captured_launches = stream->captured_launches;
    return SUCCESS;
}

static void join(struct capture *capture, struct stream *stream)
{
    capture->streams[capture->stream_count++] = stream;
    stream->capture = capture;
    stream->captured_launches = stream->joined_launches = 0;
}

result capture_wait(struct stream *stream, const struct event *event, bool *captured)
{
    struct capture *capture = capture_of(event);
    *captured = capture || stream->capture;
    if (!capture) {
        bool was_recorded = event->mark || event->time;
        return stream->capture && was_recorded ? spoil(stream->capture, ERROR_STREAM_CAPTURE_ISOLATION)
                                               : SUCCESS;
    }
    REQUIRE(!capture->invalidated, ERROR_STREAM_CAPTURE_INVALIDATED);
    if (stream->capture && stream->capture != capture)
        return spoil(capture, spoil(stream->capture, ERROR_STREAM_CAPTURE_MERGE));
    if (stream == &stream->header.context->legacy)
        return spoil(capture, ERROR_STREAM_CAPTURE_IMPLICIT);
    if (!stream->capture) {
        REQUIRE(capture->stream_count < MAX_CAPTURED_STREAMS, ERROR_NOT_SUPPORTED);
        join(capture, stream);
    }
    if (event->captured_in != stream && event->captured_launches > event->captured_in->joined_launches)
        event->captured_in->joined_launches = event->captured_launches;
    return SUCCESS;
}

void abandon_capture(struct stream *stream)
{
    struct capture *capture = stream->capture, **link = &captures;
    if (!capture)
        return;
    for (int i = 0; i < capture->stream_count; i++)
        capture->streams[i]->capture = NULL;
    while (*link != capture)
        link = &(*link)->next;
    *link = capture->next;
    free(capture);
}

static result begin(struct stream *stream, unsigned mode)
{
    static uint64_t captures_made;
    ENTER();
    TRY(find_stream(stream, &stream));
    REQUIRE(mode <= MODE_RELAXED, ERROR_INVALID_VALUE);
    REQUIRE(stream != &stream->header.context->legacy, ERROR_STREAM_CAPTURE_UNSUPPORTED);
    REQUIRE(!stream->capture, ERROR_ILLEGAL_STATE);
    struct capture *capture = malloc(sizeof *capture);
    REQUIRE(capture, ERROR_OUT_OF_MEMORY);
    *capture =
        (struct capture){.next = captures, .id = ++captures_made, .thread = own_thread(), .mode = mode};
    captures = capture;
    join(capture, stream);
    return SUCCESS;
}
STREAM_API(cuStreamBeginCapture, (struct stream * stream), begin(stream, MODE_GLOBAL))
STREAM_API(cuStreamBeginCapture_v2, (struct stream * stream, unsigned mode), begin(stream, mode))

static result make_graph(const struct capture *capture, struct graph **graph)
{
    REQUIRE(capture->mode == MODE_RELAXED || capture->thread == own_thread(),
            ERROR_STREAM_CAPTURE_WRONG_THREAD);
    REQUIRE(!capture->invalidated, ERROR_STREAM_CAPTURE_INVALIDATED);
    for (int i = 1; i < capture->stream_count; i++)
        REQUIRE(capture->streams[i]->joined_launches == capture->streams[i]->captured_launches,
                ERROR_STREAM_CAPTURE_UNJOINED);
    *graph = new_object(TYPE_GRAPH, sizeof **graph, NULL);
    REQUIRE(*graph, ERROR_OUT_OF_MEMORY);
    (*graph)->nanoseconds = capture->nanoseconds;
    return SUCCESS;
}

static result end(struct stream *stream, struct graph **graph)
{
    ENTER();
    TRY(find_stream(stream, &stream));
    REQUIRE(graph, ERROR_INVALID_VALUE);
    *graph = NULL;
    REQUIRE(stream->capture, ERROR_ILLEGAL_STATE);
    if (stream->capture->streams[0] != stream)
        return spoil(stream->capture, ERROR_STREAM_CAPTURE_UNMATCHED);
    result outcome = make_graph(stream->capture, graph);
    abandon_capture(stream);
    return outcome;
}
STREAM_API(cuStreamEndCapture, (struct stream * stream, struct graph **graph), end(stream, graph))

/* Asking spoils nothing, not even on the legacy stream. */
static result describe(struct stream *stream, int *status, uint64_t *id)
{
    ENTER();
    TRY(find_stream(stream, &stream));
    REQUIRE(status, ERROR_INVALID_VALUE);
    for (const struct capture *capture = captures; capture; capture = capture->next)
        REQUIRE(!would_depend_on(stream, capture), ERROR_STREAM_CAPTURE_IMPLICIT);
    *status = CAPTURE_NONE;
    if (stream->capture)
        *status = stream->capture->invalidated ? CAPTURE_INVALIDATED : CAPTURE_ACTIVE;
    if (stream->capture && id)
        *id = stream->capture->id;
    return SUCCESS;
}
STREAM_API(cuStreamIsCapturing, (struct stream * stream, int *status), describe(stream, status, NULL))
STREAM_API(cuStreamGetCaptureInfo, (struct stream * stream, int *status, uint64_t *id),
           describe(stream, status, id))

API(cuThreadExchangeStreamCaptureMode, unsigned *mode)
{
    REQUIRE(is_initialised(), ERROR_NOT_INITIALIZED);
    TRY(check_usable(WORKS));
    REQUIRE(mode && *mode <= MODE_RELAXED, ERROR_INVALID_VALUE);
    enum mode before = thread_mode;
    thread_mode = *mode;
    *mode = before;
    return SUCCESS;
}
