#include "virtual_gpu.h"

#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "util/math.h"

#define NEVER INT64_MAX
#define TIME_SLICE (2 * MILLISECOND)
#define EVENT_TIME MICROSECOND /* on the GPU; the rest are on the host */
#define LAUNCH_CALL (3 * MICROSECOND)
#define EVENT_CALL MICROSECOND
#define TIMER_SLACK (50 * MICROSECOND)
#define JIFFY (4 * MILLISECOND)

enum {
    THREADS = 16,
    CONTEXTS = 5, /* the first is the neighbour's */
    QUEUE_LENGTH = 1024,
    EVENTS = 8192,
    PROBE_STREAM = VIRTUAL_STREAMS,
    FIRST_STREAM_HANDLE = 0x100
};

struct event {
    unsigned pending;
    int64_t stamp;
};

/* A kernel, unless it has an event. */
struct operation {
    int64_t remaining, not_before;
    struct event *event;
    unsigned collective; /* its number, from 1 */
};

struct stream {
    struct operation *queue;
    unsigned head, count;
    bool is_capturing;
};

struct context {
    struct stream streams[VIRTUAL_STREAMS + 1];
    uint32_t nonempty; /* a bit for each stream */
    int64_t gpu_time, slice;
    unsigned deepest_queue, collectives_launched, collectives_begun;
    pid_t pid;
};

struct thread {
    sem_t may_run;
    int64_t wakes_at;
    void *(*body)(void *);
    void *argument;
};

/* Shared by all processes. */
static struct world {
    int64_t now, slice_end;
    uint64_t hash;
    unsigned seed;
    int thread_count, context_count, event_count, on_gpu;
    struct thread threads[THREADS];
    struct context contexts[CONTEXTS];
    struct event events[EVENTS];
    struct operation queues[CONTEXTS][VIRTUAL_STREAMS + 1][QUEUE_LENGTH];
} * world;

static struct context *own_context;
static int64_t clock_offset;
static _Thread_local struct thread *self;

/* Ends the test program, from whichever process. */
static void require(bool condition, const char *problem)
{
    if (condition)
        return;
    fprintf(stderr, "virtual GPU: %s\n", problem);
    abort();
}

/* The GPU */

// NOLINTBEGIN(bugprone-macro-parentheses): i is a name to declare
#define FOR_EACH_NONEMPTY(i, context) \
    for (uint32_t left = (context)->nonempty, i; left && (i = __builtin_ctz(left), true); left &= left - 1)
// NOLINTEND(bugprone-macro-parentheses)

static struct operation *first_operation(struct context *context, uint32_t stream)
{
    return &context->streams[stream].queue[context->streams[stream].head];
}

static bool is_runnable(struct context *context)
{
    FOR_EACH_NONEMPTY (i, context)
        if (first_operation(context, i)->not_before <= world->now)
            return true;
    return false;
}

/* Gives the GPU to the next context if it is due, and returns when anything next changes. */
static int64_t schedule_gpu(void)
{
    if (world->now >= world->slice_end || !is_runnable(&world->contexts[world->on_gpu])) {
        for (int tries = 0; tries < world->context_count; tries++) {
            world->on_gpu = (world->on_gpu + 1) % world->context_count;
            if (is_runnable(&world->contexts[world->on_gpu]))
                break;
        }
        int64_t slice = world->contexts[world->on_gpu].slice;
        world->slice_end = world->now + (slice ? slice : TIME_SLICE);
    }
    int64_t next = NEVER;
    for (int c = 0; c < world->context_count; c++)
        FOR_EACH_NONEMPTY (i, &world->contexts[c]) {
            const struct operation *operation = first_operation(&world->contexts[c], i);
            if (operation->not_before > world->now)
                next = min_i64(next, operation->not_before);
            else if (c == world->on_gpu)
                next = min_i64(next, min_i64(world->now + operation->remaining, world->slice_end));
        }
    if (!is_runnable(&world->contexts[world->on_gpu]))
        world->slice_end = world->now;
    return next;
}

static bool waits_for_peers(struct context *context, const struct operation *operation)
{
    context->collectives_begun = max_u64(context->collectives_begun, operation->collective);
    for (int c = 1; c < world->context_count; c++)
        if (world->contexts[c].collectives_begun < operation->collective)
            return true;
    return false;
}

static void run_gpu_until(int64_t time)
{
    while (world->now < time) {
        int64_t step = min_i64(schedule_gpu(), time) - world->now;
        struct context *context = &world->contexts[world->on_gpu];
        bool runs_kernel = false;
        FOR_EACH_NONEMPTY (i, context) {
            struct operation *operation = first_operation(context, i);
            if (operation->not_before > world->now)
                continue;
            runs_kernel |= !operation->event;
            if (waits_for_peers(context, operation) || (operation->remaining -= step) > 0)
                continue;
            if (operation->event)
                *operation->event = (struct event){operation->event->pending - 1, world->now + step};
            context->streams[i].head = (context->streams[i].head + 1) % QUEUE_LENGTH;
            if (--context->streams[i].count == 0)
                context->nonempty &= ~(1U << i);
        }
        context->gpu_time += runs_kernel ? step : 0;
        world->now += step;
    }
}

/* Threads and the clock */

static void wait_for_turn(void)
{
    while (sem_wait(&self->may_run) != 0) {
    }
}

static void wait_until(int64_t time)
{
    struct thread *next = self;
    self->wakes_at = time;
    for (int i = 0; i < world->thread_count; i++)
        if (world->threads[i].wakes_at < next->wakes_at)
            next = &world->threads[i];
    run_gpu_until(next->wakes_at);
    if (next == self)
        return;
    sem_post(&next->may_run);
    wait_for_turn();
}

/* Every call of the code under test that takes time comes through here. */
static void spend(char call, int64_t duration)
{
    world->hash = (world->hash ^ (uint64_t)(world->now * 256 + call)) * UINT64_C(0x100000001B3);
    world->hash ^= world->hash >> 32;
    wait_until(world->now + duration);
}

static struct thread *add_thread(void)
{
    require(world->thread_count < THREADS, "too many threads");
    struct thread *thread = &world->threads[world->thread_count++];
    sem_init(&thread->may_run, true, 0);
    thread->wakes_at = world->now;
    return thread;
}

static void *run_thread(void *thread)
{
    self = thread;
    wait_for_turn();
    self->body(self->argument);
    wait_until(NEVER);
    return NULL;
}

static struct context *add_context(void)
{
    require(world->context_count < CONTEXTS, "too many contexts");
    int number = world->context_count++;
    for (int i = 0; i <= VIRTUAL_STREAMS; i++)
        world->contexts[number].streams[i].queue = world->queues[number][i];
    return &world->contexts[number];
}

void virtual_start(void)
{
    world = mmap(NULL, sizeof *world, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (world == MAP_FAILED)
        abort();
    world->now = VIRTUAL_START;
    self = add_thread();
    add_context()->pid = getpid();
}

void virtual_stop(void)
{
    for (int i = 1; i < world->context_count; i++) {
        kill(world->contexts[i].pid, SIGKILL);
        waitpid(world->contexts[i].pid, NULL, 0);
    }
    munmap(world, sizeof *world);
    world = NULL;
    self = NULL;
}

static void on_crash(int number)
{
    kill(world->contexts[0].pid, SIGKILL);
    signal(number, SIG_DFL);
    raise(number);
}

int virtual_spawn(void (*body)(const void *), const void *argument)
{
    struct thread *thread = add_thread();
    struct context *context = add_context();
    pid_t pid = fork();
    require(pid >= 0, "cannot fork");
    if (pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        static const int crashes[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT};
        for (size_t i = 0; i < sizeof crashes / sizeof crashes[0]; i++)
            signal(crashes[i], on_crash); /* cmocka's handlers would go on to the next test here */
        own_context = context;
        self = thread;
        wait_for_turn();
        body(argument);
        wait_until(NEVER);
    }
    context->pid = pid;
    return (int)(context - world->contexts);
}

int64_t virtual_now(void)
{
    return world->now;
}

void virtual_sleep(int64_t duration)
{
    wait_until(world->now + duration);
}

void virtual_set_clock_offset(int64_t offset)
{
    clock_offset = offset;
}

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names
int __real_clock_gettime(clockid_t clock, struct timespec *time);
int __wrap_clock_gettime(clockid_t clock, struct timespec *time);
int __wrap_clock_gettime(clockid_t clock, struct timespec *time)
{
    if (!world)
        return __real_clock_gettime(clock, time);
    int64_t now = world->now + clock_offset - (clock == CLOCK_MONOTONIC_COARSE ? world->now % JIFFY : 0);
    if (own_context) /* the exact clock is too slow for the fast path, so each use counts as a decision */
        spend((char)clock, clock == CLOCK_MONOTONIC_COARSE ? 0 : 20);
    *time = (struct timespec){now / SECOND, now % SECOND};
    return 0;
}

int64_t __wrap_clock_namespace_offset(void);
int64_t __wrap_clock_namespace_offset(void)
{
    return clock_offset;
}

int __wrap_nanosleep(const struct timespec *duration, struct timespec *remaining);
int __wrap_nanosleep(const struct timespec *duration, struct timespec *remaining)
{
    (void)remaining;
    spend('s',
          duration->tv_sec * SECOND + duration->tv_nsec + TIMER_SLACK + rand_r(&world->seed) % TIMER_SLACK);
    return 0;
}

int __real_pthread_create(pthread_t *id, const pthread_attr_t *attributes, void *(*body)(void *),
                          void *argument);
int __wrap_pthread_create(pthread_t *id, const pthread_attr_t *attributes, void *(*body)(void *),
                          void *argument);
int __wrap_pthread_create(pthread_t *id, const pthread_attr_t *attributes, void *(*body)(void *),
                          void *argument)
{
    struct thread *thread = add_thread();
    thread->body = body;
    thread->argument = argument;
    return __real_pthread_create(id, attributes, run_thread, thread);
}

char *__wrap_getenv(const char *name);
char *__wrap_getenv(const char *name)
{
    char thread_name[16] = "";
    pthread_getname_np(pthread_self(), thread_name, sizeof thread_name);
    require(strcmp(thread_name, "gpuquota") != 0,
            "getenv on the worker thread races with the program's setenv");
    return strcmp(name, "TMPDIR") == 0 ? secure_getenv(name) : NULL;
}
// NOLINTEND(bugprone-reserved-identifier)

/* The driver */

CUcontext virtual_context(void)
{
    return own_context;
}

CUstream virtual_stream(int number)
{
    return number ? (CUstream)(uintptr_t)(FIRST_STREAM_HANDLE * number) : CU_STREAM_LEGACY;
}

static struct stream *stream_of(CUstream handle)
{
    return &own_context->streams[(uintptr_t)handle / FIRST_STREAM_HANDLE];
}

static void enqueue(struct context *context, struct stream *stream, struct operation operation)
{
    while (stream->count == QUEUE_LENGTH)
        wait_until(schedule_gpu());
    stream->queue[(stream->head + stream->count++) % QUEUE_LENGTH] = operation;
    context->nonempty |= 1U << (stream - context->streams);
    if (stream->count > context->deepest_queue)
        context->deepest_queue = stream->count;
}

void virtual_launch(CUstream stream, int64_t duration)
{
    spend('l', LAUNCH_CALL);
    if (!stream_of(stream)->is_capturing)
        enqueue(own_context, stream_of(stream), (struct operation){.remaining = duration});
}

void virtual_launch_collective(CUstream stream, int64_t duration)
{
    spend('l', LAUNCH_CALL);
    enqueue(own_context, stream_of(stream),
            (struct operation){.remaining = duration, .collective = ++own_context->collectives_launched});
}

void virtual_block_stream(CUstream stream, int64_t duration)
{
    enqueue(own_context, stream_of(stream),
            (struct operation){.remaining = 1, .not_before = world->now + duration});
}

void virtual_set_capturing(CUstream stream, bool is_capturing)
{
    stream_of(stream)->is_capturing = is_capturing;
}

void virtual_set_slice(int64_t slice)
{
    own_context->slice = slice;
}

void virtual_synchronize(void)
{
    while (own_context->nonempty)
        wait_until(schedule_gpu());
    spend('y', LAUNCH_CALL);
}

void virtual_set_neighbour(bool is_busy)
{
    struct context *neighbour = &world->contexts[0];
    if (is_busy)
        enqueue(neighbour, neighbour->streams, (struct operation){.remaining = NEVER / 2});
    else
        first_operation(neighbour, 0)->remaining = 1;
}

int64_t virtual_gpu_time(int context)
{
    return world->contexts[context].gpu_time;
}

unsigned virtual_deepest_queue(int context)
{
    return world->contexts[context].deepest_queue;
}

uint64_t virtual_schedule_hash(void)
{
    return world->hash;
}

static CUresult get_context(CUcontext *context)
{
    spend('c', 10);
    *context = own_context;
    return CUDA_SUCCESS;
}

static CUresult set_context(CUcontext context)
{
    require(!context || context == own_context, "an unknown context was made current");
    return CUDA_SUCCESS;
}

static CUresult get_stream_context(CUstream stream, CUcontext *context)
{
    require(!stream_of(stream)->is_capturing, "cuStreamGetCtx would have broken a capture");
    return get_context(context);
}

static CUresult create_stream(CUstream *stream, unsigned flags, int priority)
{
    require(flags == CU_STREAM_NON_BLOCKING && priority < 0, "probes would wait for the program's work");
    *stream = virtual_stream(PROBE_STREAM);
    return CUDA_SUCCESS;
}

static CUresult query_stream(CUstream stream)
{
    require(!stream_of(stream)->is_capturing, "cuStreamQuery would have broken a capture");
    spend('Q', EVENT_CALL);
    return stream_of(stream)->count ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

static CUresult is_capturing(CUstream stream, int *status)
{
    spend('C', 50);
    *status = stream_of(stream)->is_capturing;
    return CUDA_SUCCESS;
}

static CUresult exchange_capture_mode(int *mode)
{
    static _Thread_local int current;
    int previous = current;
    current = *mode;
    *mode = previous;
    return CUDA_SUCCESS;
}

static CUresult create_event(CUevent *event, unsigned flags)
{
    require(!flags && world->event_count < EVENTS, "events are leaking");
    *event = &world->events[world->event_count++];
    return CUDA_SUCCESS;
}

static CUresult record_event(CUevent event, CUstream stream)
{
    require(!stream_of(stream)->is_capturing, "an event was captured into the program's graph");
    spend('r', EVENT_CALL);
    ((struct event *)event)->pending++;
    enqueue(own_context, stream_of(stream), (struct operation){.remaining = EVENT_TIME, .event = event});
    return CUDA_SUCCESS;
}

static CUresult query_event(CUevent event)
{
    spend('q', EVENT_CALL);
    return ((struct event *)event)->pending ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

static CUresult elapsed_time(float *milliseconds, CUevent start, CUevent end)
{
    CUresult status = query_event(end);
    *milliseconds = (float)(((struct event *)end)->stamp - ((struct event *)start)->stamp) / MILLISECOND;
    return status;
}

static CUresult get_name(const char **name, CUfunction function)
{
    *name = function == NCCL_KERNEL ? "ncclDevKernel_AllReduce" : "kernel";
    return CUDA_SUCCESS;
}

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names
const struct cuda *__wrap_cuda(void);
const struct cuda *__wrap_cuda(void)
{
    static const struct cuda functions = {
        .cuCtxGetCurrent = get_context,
        .cuCtxSetCurrent = set_context,
        .cuStreamGetCtx = get_stream_context,
        .cuStreamCreateWithPriority = create_stream,
        .cuStreamQuery = query_stream,
        .cuStreamIsCapturing = is_capturing,
        .cuThreadExchangeStreamCaptureMode = exchange_capture_mode,
        .cuEventCreate = create_event,
        .cuEventRecord = record_event,
        .cuEventQuery = query_event,
        .cuEventElapsedTime = elapsed_time,
        .cuFuncGetName = get_name,
    };
    return &functions;
}

bool __wrap_cuda_current_gpu(CUcontext *context, uint8_t uuid[16]);
bool __wrap_cuda_current_gpu(CUcontext *context, uint8_t uuid[16])
{
    for (int i = 0; i < 16; i++)
        uuid[i] = 0;
    *context = own_context;
    return true;
}
// NOLINTEND(bugprone-reserved-identifier)
