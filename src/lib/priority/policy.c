#include <pthread.h>
#include <stdlib.h>

#include "lib/compute/compute.h"
#include "lib/priority/channels.h"
#include "lib/priority/priority.h"
#include "lib/priority/turn.h"
#include "util/math.h"

#define SHORT_SLICE (16 * MICROSECOND)
#define LONG_SLICE (20 * MILLISECOND)

#define CHECK_PERIOD (50 * MILLISECOND)
#define LAUNCH_COUNTS_FOR (10 * SECOND)   /* so that a server's next request is not delayed */
#define LAUNCH_GAP (10 * MILLISECOND)     /* a process that pauses for this long is not bound by the host */
#define TEARDOWN_TIME (200 * MILLISECOND) /* no channel is disabled for this long after a free */

enum {
    FALLBACK_SHARE = SHARE_WHOLE / 10,
    REFUSALS_MAX = 3, /* in a row */
};

/* This process on one GPU. */
struct tenant {
    struct tenant *next;
    struct gpu *gpu;
    struct notices notices;
    struct turn turn;
    bool yields; /* it is low, or normal beside a high job */
    unsigned refused_slices, refused_turns;
    bool has_warned;
};

struct state {
    /* Unlike the other locks, this one is held across calls to the driver, so that no channel is freed while
     * it is being disabled. It is taken outside the runtime lock, and launches only try it. */
    pthread_mutex_t lock;
    struct groups groups;
    struct tenant *_Atomic tenants;
    int64_t enabled_until;
    bool has_thread, launches_are_sparse;
};

_Atomic int64_t priority_check_due;
static struct state *_Atomic process_state;

/* NULL without memory. */
static struct state *get_state(void)
{
    runtime_lock();
    struct state *state = process_state;
    if (!state && (state = calloc(1, sizeof *state))) {
        pthread_mutex_init(&state->lock, NULL);
        process_state = state;
    }
    runtime_unlock();
    return state;
}

static struct tenant *add_tenant(struct state *state, struct gpu *gpu, int control_fd)
{
    struct tenant *tenant = state->tenants;
    while (tenant && tenant->gpu != gpu)
        tenant = tenant->next;
    if (!tenant && (tenant = calloc(1, sizeof *tenant))) {
        *tenant = (struct tenant){.next = state->tenants,
                                  .gpu = gpu,
                                  .notices = {.gpu = &gpu->id, .directory = runtime_node_dir()}};
        state->tenants = tenant;
    }
    if (tenant)
        tenant->notices.control_fd = control_fd; /* a restore opens a new one */
    return tenant;
}

static bool has_group_on(const struct state *state, const struct gpu *gpu)
{
    bool has_group = false;
    for (size_t i = 0; i < state->groups.count; i++)
        has_group |= state->groups.all[i].gpu == gpu;
    return has_group;
}

static bool is_refused(const struct tenant *tenant)
{
    return tenant->refused_slices >= REFUSALS_MAX || tenant->refused_turns >= REFUSALS_MAX;
}

/* Slices */

static void set_slices(struct state *state, struct tenant *tenant, int64_t slice)
{
    bool is_done = true;
    FOR_EACH_GROUP (group, &state->groups)
        if (group->gpu == tenant->gpu)
            is_done &= group_set_slice(group, slice);
    compute_note_slice(tenant->gpu, is_done ? slice : 0);
    if (!is_refused(tenant))
        tenant->refused_slices = is_done ? 0 : tenant->refused_slices + 1;
}

static void fall_back_to_pacing(struct tenant *tenant, enum priority priority, bool has_high_neighbour)
{
    bool has_neighbour = has_high_neighbour || compute_sees_neighbour(tenant->gpu);
    compute_set_ceiling(tenant->gpu, tenant->yields && has_neighbour ? FALLBACK_SHARE : 0);
    if (tenant->has_warned || (!tenant->yields && priority != PRIORITY_HIGH))
        return;
    tenant->has_warned = true;
    if (tenant->yields)
        log_msg(
            "warning: the driver does not let this process control its time slices on %s, so it is paced to "
            "%d%% instead while it has to give way",
            uuid_text(tenant->gpu->id.uuid, 8).text, FALLBACK_SHARE * 100 / SHARE_WHOLE);
    else
        log_msg("warning: the driver does not let this process control its time slices on %s, so its high "
                "priority only makes other jobs under gpuquota give way",
                uuid_text(tenant->gpu->id.uuid, 8).text);
}

/* Keeps this process's notice on a subject current. Returns whether another process has a recent one. */
static bool exchange_notices(struct tenant *tenant, enum subject subject, bool applies, bool is_launching)
{
    int64_t now = clock_host_ns();
    if (!applies || (is_launching && now - tenant->notices.posted[subject] > SECOND))
        notice_post(&tenant->notices, subject, applies ? now : 0);
    return notice_of_another(&tenant->notices, subject, now - LAUNCH_COUNTS_FOR, now + SECOND);
}

/* Timing tells whether there is work for a turn. It slows a job that is bound by the host, so such a job goes
 * without until there is somebody to take turns with. Any other may launch a long kernel before that. */
static bool needs_timing(const struct state *state, struct tenant *tenant, bool is_launching)
{
    if (!tenant->yields) {
        notice_post(&tenant->notices, SUBJECT_YIELDING, 0);
        return false;
    }
    return exchange_notices(tenant, SUBJECT_YIELDING, true, is_launching) || state->launches_are_sparse ||
           is_refused(tenant);
}

static void check_tenant(struct state *state, struct tenant *tenant, enum priority priority,
                         bool is_launching)
{
    bool is_high = priority == PRIORITY_HIGH;
    bool has_high_neighbour = exchange_notices(tenant, SUBJECT_HIGH_JOB, is_high, is_launching) && !is_high;
    tenant->yields = priority == PRIORITY_LOW || has_high_neighbour;
    set_slices(state, tenant,
               is_refused(tenant) ? 0
               : tenant->yields   ? SHORT_SLICE
               : is_high          ? LONG_SLICE
                                  : compute_slice_for_share(tenant->gpu));
    if (is_refused(tenant))
        fall_back_to_pacing(tenant, priority, has_high_neighbour);
}

/* Returns whether the process yields on any GPU. */
static bool check_tenants(struct state *state, bool is_launching)
{
    const struct hierarchy *hierarchy = runtime_hierarchy();
    enum priority priority = priority_or_normal(hierarchy ? hierarchy_priority(hierarchy) : 0);
    bool yields = false, is_timed = false;
    groups_drop_freed(&state->groups);
    for (struct tenant *tenant = state->tenants; tenant; tenant = tenant->next) {
        check_tenant(state, tenant, priority, is_launching);
        yields |= tenant->yields;
        is_timed |= needs_timing(state, tenant, is_launching);
    }
    compute_require_timing(is_timed);
    return yields;
}

/* Turns */

static int64_t take_turns(struct state *state, struct tenant *tenant)
{
    int64_t now = clock_host_ns(), pause = CHECK_PERIOD;
    if (tenant->yields && !is_refused(tenant) && now >= state->enabled_until &&
        has_group_on(state, tenant->gpu))
        pause = turn_update(&tenant->turn, &tenant->notices, now, compute_is_busy(tenant->gpu));
    else
        turn_leave(&tenant->turn, &tenant->notices);
    bool must_wait = turn_must_wait(&tenant->turn);
    FOR_EACH_GROUP (group, &state->groups) {
        if (group->gpu != tenant->gpu || group->is_disabled == must_wait)
            continue;
        bool is_done = group_set_disabled(group, must_wait);
        if (!is_refused(tenant) && (must_wait || !is_done))
            tenant->refused_turns = is_done ? 0 : tenant->refused_turns + 1;
    }
    return pause - (clock_host_ns() - now);
}

/* Not the worker thread's job: that calls CUDA, where it may wait for a thread that waits for the GPU, and
 * would then never enable the channels again. */
static void *run_turns(void *argument)
{
    struct state *state = argument;
    pthread_setname_np(pthread_self(), "gpuquota-turns");
    for (int64_t check_due = 0;;) {
        int64_t pause = CHECK_PERIOD, now = clock_host_ns();
        pthread_mutex_lock(&state->lock);
        if (now >= check_due) {
            check_for_truncation();
            check_tenants(state, false);
            check_due = now + CHECK_PERIOD;
        }
        for (struct tenant *tenant = state->tenants; tenant; tenant = tenant->next)
            pause = min_i64(pause, take_turns(state, tenant));
        pthread_mutex_unlock(&state->lock);
        sleep_ns(max_i64(pause, 0));
    }
    return NULL;
}

/* What the driver does when it frees a disabled channel is not documented, so they are enabled first. */
static void keep_enabled(struct state *state, int64_t until)
{
    state->enabled_until = max_i64(state->enabled_until, until);
    groups_drop_freed(&state->groups);
    for (struct tenant *tenant = state->tenants; tenant; tenant = tenant->next)
        take_turns(state, tenant);
}

/* The lock may be held for ever, if exit was called from a signal handler. */
static void enable_at_exit(void)
{
    struct state *state = process_state;
    struct timespec deadline = {.tv_sec = time(NULL) + 2};
    if (state && pthread_mutex_timedlock(&state->lock, &deadline) == 0) {
        keep_enabled(state, INT64_MAX);
        pthread_mutex_unlock(&state->lock);
    }
}

static void start_turns(struct state *state)
{
    pthread_t thread;
    int failure = runtime_create_thread(&thread, run_turns, state);
    if (failure) {
        log_msg("warning: cannot start a thread (%s), so this job takes no turns with other low jobs",
                errno_text(failure));
        return;
    }
    pthread_detach(thread);
    atexit(enable_at_exit);
}

/* Entry points */

/* A process that launches without a channel group of its own is a client of MPS. */
static void add_tenant_without_group(struct state *state)
{
    CUcontext context;
    uint8_t uuid[16];
    struct gpu *gpu;
    if (!cuda_current_gpu(&context, uuid))
        return;
    runtime_lock();
    const struct client *client = client_using_gpu(uuid, &gpu);
    int control_fd = client ? client->fd : -1;
    runtime_unlock();
    pthread_mutex_lock(&state->lock);
    struct tenant *tenant = client && !state->tenants ? add_tenant(state, gpu, control_fd) : NULL;
    if (tenant)
        tenant->refused_slices = REFUSALS_MAX;
    pthread_mutex_unlock(&state->lock);
}

void priority_check(void)
{
    int64_t now = clock_ns(CLOCK_MONOTONIC_COARSE);
    int64_t overdue = now - atomic_exchange(&priority_check_due, now + CHECK_PERIOD);
    if (!runtime_hierarchy())
        return;
    struct caller_state caller = runtime_enter();
    runtime_note_activity(); /* lib/suspend notes every call, but only some time later */
    struct state *state = get_state();
    if (state && !state->tenants)
        add_tenant_without_group(state);
    bool needs_thread = false;
    if (state && pthread_mutex_trylock(&state->lock) == 0) {
        state->launches_are_sparse = overdue > LAUNCH_GAP;
        needs_thread = check_tenants(state, true) && !state->has_thread;
        state->has_thread |= needs_thread;
        pthread_mutex_unlock(&state->lock);
    }
    if (needs_thread)
        start_turns(state);
    runtime_leave(caller);
}

static void on_time_slice(struct request *request)
{
    bool is_granted = request_forward(request) == REQUEST_DONE;
    struct gpu *gpu =
        is_granted && runtime_hierarchy() ? gpu_of_handle(rm_client_of(request), request->object) : NULL;
    struct state *state = gpu ? get_state() : NULL;
    if (!state)
        return;
    pthread_mutex_lock(&state->lock);
    if (add_tenant(state, gpu, request->fd))
        groups_add(&state->groups, gpu, request);
    pthread_mutex_unlock(&state->lock);
    priority_check_due = 0;
}

static void before_free(uint32_t client)
{
    struct state *state = process_state;
    if (!state)
        return;
    bool has_group = false;
    pthread_mutex_lock(&state->lock);
    FOR_EACH_GROUP (group, &state->groups)
        has_group |= group->rm.client == client;
    if (has_group)
        keep_enabled(state, clock_host_ns() + TEARDOWN_TIME);
    pthread_mutex_unlock(&state->lock);
}

/* The driver is about to close the control file, whose number the program may then reuse. */
static void before_checkpoint(void)
{
    struct state *state = process_state;
    if (!state)
        return;
    pthread_mutex_lock(&state->lock);
    keep_enabled(state, clock_host_ns() + TEARDOWN_TIME);
    for (struct tenant *tenant = state->tenants; tenant; tenant = tenant->next) {
        for (enum subject subject = 0; subject < SUBJECTS; subject++)
            notice_post(&tenant->notices, subject, 0);
        tenant->notices.control_fd = -1;
    }
    pthread_mutex_unlock(&state->lock);
}

static void after_fork(void)
{
    process_state = NULL; /* CUDA does not survive a fork */
    compute_require_timing(false);
}

const struct module priority_module = {.handlers = {[REQUEST_TIME_SLICE] = on_time_slice},
                                       .before_free = before_free,
                                       .before_checkpoint = before_checkpoint,
                                       .after_fork = after_fork};
