/* The stand-in for libcuda.so.1. One lock guards all of its state, and is let go while a thread waits.
 * Objects are recycled and never freed, so a stale handle gives an error and not a crash. */
#pragma once

#include "../client/returns.h"
#include "../client/rm.h"

#include <time.h>

#define CUDA_ERRORS(X)                                                                        \
    X(INVALID_VALUE, 1, "invalid argument")                                                   \
    X(OUT_OF_MEMORY, 2, "out of memory")                                                      \
    X(NOT_INITIALIZED, 3, "initialization error")                                             \
    X(NO_DEVICE, 100, "no CUDA-capable device is detected")                                   \
    X(INVALID_DEVICE, 101, "invalid device ordinal")                                          \
    X(INVALID_CONTEXT, 201, "invalid device context")                                         \
    X(MAP_FAILED, 205, "mapping of buffer object failed")                                     \
    X(PEER_ACCESS_UNSUPPORTED, 217, "peer access is not supported between these two devices") \
    X(OPERATING_SYSTEM, 304, "OS call failed or operation not supported on this OS")          \
    X(INVALID_HANDLE, 400, "invalid resource handle")                                         \
    X(ILLEGAL_STATE, 401, "the operation cannot be performed in the present state")           \
    X(NOT_FOUND, 500, "named symbol not found")                                               \
    X(NOT_READY, 600, "device not ready")                                                     \
    X(PEER_ACCESS_ALREADY_ENABLED, 704, "peer access is already enabled")                     \
    X(PEER_ACCESS_NOT_ENABLED, 705, "peer access has not been enabled")                       \
    X(CONTEXT_IS_DESTROYED, 709, "context is destroyed")                                      \
    X(NOT_SUPPORTED, 801, "operation not supported")                                          \
    X(STREAM_CAPTURE_UNSUPPORTED, 900, "operation not permitted when stream is capturing")    \
    X(STREAM_CAPTURE_INVALIDATED, 901, "an earlier error spoiled the capture")                \
    X(STREAM_CAPTURE_MERGE, 902, "operation would merge two captures")                        \
    X(STREAM_CAPTURE_UNMATCHED, 903, "the capture did not begin in this stream")              \
    X(STREAM_CAPTURE_UNJOINED, 904, "capturing stream has unjoined work")                     \
    X(STREAM_CAPTURE_ISOLATION, 905, "dependency on work outside the capture")                \
    X(STREAM_CAPTURE_IMPLICIT, 906, "the legacy stream would depend on a capturing stream")   \
    X(CAPTURED_EVENT, 907, "the event was last recorded in a capturing stream")               \
    X(STREAM_CAPTURE_WRONG_THREAD, 908, "the capture began on another thread")                \
    X(UNKNOWN, 999, "unknown error")

typedef enum result {
    SUCCESS,
#define AS_CONSTANT(name, number, text) ERROR_##name = (number),
    CUDA_ERRORS(AS_CONSTANT)
} result;

#define API(name, ...)               \
    EXPORT result name(__VA_ARGS__); \
    result name(__VA_ARGS__)

/* Another exported name for the same behaviour, at an address of its own. */
#define VARIANT(name, parameters, call) \
    EXPORT result name parameters;      \
    result name parameters              \
    {                                   \
        return call;                    \
    }

#define LEGACY_STREAM ((struct stream *)1)
#define PER_THREAD_STREAM ((struct stream *)2)

/* A call and its _ptsz form, which differ in what a null `stream` means. */
#define STREAM_API(name, parameters, call) \
    VARIANT(name, parameters, call)        \
    VARIANT(name##_ptsz, parameters, (stream = stream ? stream : PER_THREAD_STREAM, call))

/* What a call does while the process is checkpointed. Those that wait do so from Lock to Unlock. */
enum manner {
    WAITS,
    WAITS_AS_WRITER, /* in pthread_rwlock_wrlock, not rdlock */
    CRASHES,
    FAILS,
    WORKS
};

/* The values of cuCheckpointProcessGetState. */
enum process_state {
    PROCESS_RUNNING,
    PROCESS_LOCKED,
    PROCESS_CHECKPOINTED,
    PROCESS_FAILED
};

/* Holds the lock to the end of the scope. */
#define HOLD_LIBRARY(how)                                                             \
    __attribute__((cleanup(leave_call))) const enum manner entered = enter_call(how); \
    TRY(check_usable(entered))

/* Opens a call: checks that cuInit has succeeded in this process, and holds the lock. */
#define ENTER_AS(how)                                 \
    REQUIRE(is_initialised(), ERROR_NOT_INITIALIZED); \
    HOLD_LIBRARY(how)
#define ENTER() ENTER_AS(WAITS)

enum {
    QUEUE_DEPTH = 1024
};
enum type {
    TYPE_NONE,
    TYPE_CONTEXT = 0x6D697300,
    TYPE_STREAM,
    TYPE_EVENT,
    TYPE_MODULE,
    TYPE_FUNCTION,
    TYPE_GRAPH,
    TYPE_GRAPH_EXEC,
    TYPE_BLOCK,
    TYPE_END
};

/* What every object that is handed out begins with. It is in its context's list, and dies with
 * the context. */
struct header {
    enum type type;
    struct context *context;
    struct header *previous, *next;
};

struct device {
    struct attachment rm;
    int ordinal;
    uint64_t total;
    uint8_t uuid[UUID_BYTES];
    struct context *primary;
    unsigned primary_users, primary_flags;
};

struct stream {
    struct header header;
    unsigned flags;
    int priority;
    uint64_t tail;   /* the position at which its last work ends */
    uint64_t thread; /* for a per-thread default stream */
    struct stream *next_per_thread;
    struct capture *capture;
    uint64_t captured_launches, joined_launches;
};
enum {
    STREAM_NON_BLOCKING = 1
};

struct context {
    struct header header;
    struct device *device;
    uint64_t id; /* 0 while it is not alive */
    struct header *objects;
    struct channel_name channel;
    uint32_t channel_object, compute_object;
    uint32_t peer_devices; /* the ordinals that may reach its memory */
    struct block *small_block;
    struct stream legacy, *per_thread;
    uint64_t submitted, blocking_tail, launches, known_progress, queue[QUEUE_DEPTH];
};

struct event {
    struct header header;
    unsigned flags;
    uint32_t mark;
    uint64_t position, time; /* the time is 0 until it is known */
    uint64_t capture_id, captured_launches;
    struct stream *captured_in;
};

/* device.c */
extern struct session session;
bool is_initialised(void);
result from_status(uint32_t status);
struct device *device_at(int ordinal);
result query_memory(const struct device *device, uint64_t *free_bytes, uint64_t *total);
/* Frees the client and closes every device file; opens them again with a new client and the same handles. */
void close_driver(void);
result reopen_driver(void);

/* gate.c */
enum manner enter_call(enum manner manner);
void leave_call(const enum manner *manner);
result check_usable(enum manner manner);
/* For a call that finds, with the lock held, that it must wait after all. */
result wait_for_gate(void);
struct timespec as_timespec(uint64_t nanoseconds);
/* Crashes if a checkpoint began meanwhile, as the real library's waits do. */
void sleep_unlocked(uint64_t nanoseconds);
/* Waits for the calls in progress; a timeout of 0 is none. The same thread must open it again. */
bool close_gate(uint64_t timeout_ns);
void open_gate(void);
/* The state that calls meet. It is PROCESS_CHECKPOINTED from the start of Checkpoint to the end of Restore.
 */
void set_phase(enum process_state next);

/* objects.c */
uint32_t take_handle(void);
void return_handle(uint32_t handle);
/* Frees a driver object and makes its handle free again. */
void free_handle(uint32_t handle);
void *new_object(enum type type, size_t size, struct context *context);
void recycle_object(void *object);
bool is_a(enum type type, const void *object);
/* Stops at the first error. */
result visit_objects(enum type type, result (*visit)(void *object));
uint64_t own_thread(void);

/* context.c */
result current_context(struct context **context);
result context_resume(void *object);

/* event.c */
result check_event_complete(void *event);

/* stream.c */
result find_stream(struct stream *handle, struct stream **stream);
/* The position that work put in the stream now would follow. */
uint64_t stream_tail(const struct stream *stream);
void extend_stream(struct stream *stream, uint64_t position);
result wait_for_position(struct context *context, uint64_t position);
result check_context_idle(void *object);

/* capture.c. Those that return an error also invalidate the captures concerned. */
result check_unsafe_call(void);
result check_legacy_use(const struct stream *stream);
result check_not_capturing(const struct stream *stream);
result check_context_not_capturing(const struct context *context);
result check_event_not_captured(const struct event *event);
result capture_launch(struct stream *stream, uint64_t nanoseconds);
result capture_record(struct stream *stream, struct event *event);
/* Sets *captured if the wait belongs to a capture, and there is nothing more to do. */
result capture_wait(struct stream *stream, const struct event *event, bool *captured);
void abandon_capture(struct stream *stream);

struct graph {
    struct header header;
    uint64_t nanoseconds;
};
