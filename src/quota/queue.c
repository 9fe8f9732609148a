#include "quota/queue.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "quota/nested_sum.h"
#include "util/math.h"

/* A program outside gpuquota frees memory without a word, so the first waiter polls. After a notification it
 * begins with short intervals, since a killed job's memory comes back a little later. */
#define POLL_INTERVAL_MIN (2 * MILLISECOND)
#define POLL_INTERVAL_MAX (70 * MILLISECOND)

/* A waiter rereads all records now and then, in case it has missed something. The more there are, the less
 * often: it spends at most this fraction of its time on that. */
enum {
    READING_TIME_DIVISOR = 8000,
    RETRIES_PER_READING = 16, /* of an attempt that has failed; each includes a reading */
};
#define READ_INTERVAL_MAX (60 * SECOND)

// NOLINTBEGIN(bugprone-macro-parentheses): declarations
#define FOR_EACH_GPU(i, queue) for (size_t i = 0; i < (queue)->record->header.gpu_count; i++)
#define FOR_EACH_RECORD(item, list) \
    for (struct record *item = (list)->items; item < (list)->items + (list)->count; item++)
// NOLINTEND(bugprone-macro-parentheses)

static void publish_state(struct queue *queue, enum record_state state)
{
    struct error ignored;
    queue->record->header.state = state;
    record_publish(queue->record, &ignored);
}

bool queue_join(struct queue *queue, struct error *error)
{
    struct record_header *header = &queue->record->header;
    record_notify(queue->record);
    header->state = RECORD_ARRIVING;
    header->flags |= header->parent || queue->max_reserve ? RECORD_HAS_OWN_LIMITS : 0;
    header->queued_at = queue->beat_at = clock_host_ns();
    queue->read_due = queue->paused_until = 0;
    queue->poll_interval = POLL_INTERVAL_MAX;
    return record_publish(queue->record, error);
}

void queue_reorder(struct queue *queue)
{
    publish_state(queue, queue->record->header.state);
    record_notify(queue->record);
    queue->read_due = 0;
}

void queue_keep_place_current(struct queue *queue)
{
    if (!queue->keeps_place_current)
        queue->read_due = min_i64(queue->read_due, clock_host_ns() + SECOND);
    queue->keeps_place_current = true;
}

void queue_leave(struct queue *queue)
{
    while (queue->polled_count)
        close(queue->polled[--queue->polled_count].fd);
    records_free(&queue->records);
    memset(queue->gpus, 0, sizeof queue->gpus);
}

struct user_reserved user_reserved_bytes(const struct record_list *records, uid_t user, uint64_t quota,
                                         uint64_t scope, const struct gpu_id *id, uint64_t bytes)
{
    struct nested_sum sum = {0};
    FOR_EACH_RECORD (record, records) {
        const struct record_gpu *gpu = record->owner == user ? record_occupies(record, id) : NULL;
        if (gpu)
            nested_sum_add(&sum, record->header.quota, record->header.scope,
                           (struct reserved_bytes){.reserved = gpu->reserved});
    }
    struct user_reserved result;
    nested_sum_add(&sum, quota, scope, (struct reserved_bytes){0});
    result.without = nested_sum_total(&sum).reserved;
    nested_sum_add(&sum, quota, scope, (struct reserved_bytes){.reserved = bytes});
    result.with = nested_sum_total(&sum).reserved;
    nested_sum_free(&sum);
    return result;
}

bool user_reserved_fits(struct user_reserved reserved, uint64_t cap)
{
    return reserved.with <= max_u64(cap, reserved.without);
}

/* ---- Reading the records ---- */

static bool is_own_or_enclosing(const struct queue *queue, const struct record *record)
{
    for (int level = 0; level < queue->depth; level++)
        if (record->header.quota == queue->levels[level].identity)
            return true;
    return false;
}

bool queue_is_waiting_ahead(const struct queue *queue, const struct record *record, int64_t now)
{
    const struct record_header *own = &queue->record->header, *header = &record->header;
    return record_is_queued(header) && header->scope == own->scope && record_is_ahead(header, own) &&
           !record_is_stopped(header, now);
}

static bool share_limits(const struct record *record, uid_t owner, uint64_t parent)
{
    return record->owner == owner && record->header.parent == parent;
}

/* Waiters that are held up by their own limits are not waiting for the GPU, and neither are those behind them
 * that have the same limits. Otherwise one user's long sweep would keep the others off an empty card. */
static void find_waiter_ahead(struct queue *queue, size_t i, int64_t now)
{
    const struct record *held_up[16];
    size_t held_up_count = 0;
    struct queue_gpu *state = &queue->gpus[i];
    state->ahead = NULL;
    state->is_awaited = false;
    FOR_EACH_RECORD (record, &queue->records) {
        const struct record_gpu *gpu = queue_is_waiting_ahead(queue, record, now)
                                           ? record_gpu(record, &queue->record->gpus[i].id)
                                           : NULL;
        if (!gpu)
            continue;
        if (!share_limits(record, geteuid(), queue->record->header.parent)) {
            bool is_held_up = false;
            for (size_t j = 0; j < held_up_count; j++)
                is_held_up |= share_limits(record, held_up[j]->owner, held_up[j]->header.parent);
            if (!is_held_up && gpu->flags & RECORD_GPU_OWN_LIMIT && held_up_count < COUNT_OF(held_up)) {
                held_up[held_up_count++] = record;
                is_held_up = true;
            }
            if (is_held_up)
                continue;
        }
        state->ahead = record;
        state->is_awaited |= record->header.state == RECORD_WAITING;
    }
}

/* `watched` has, for each record, 1 or else minus the errno of the attempt; 0 before that. */
static int watch(struct queue *queue, const struct record *record, int *watched)
{
    int *result = &watched[record - queue->records.items];
    if (*result || queue->polled_count == QUEUE_WATCHED_MAX)
        return *result;
    int fd = record_watch(queue->record->directory, record);
    if (fd >= 0)
        queue->polled[queue->polled_count++] = (struct pollfd){.fd = fd}; /* POLLHUP needs no asking */
    return *result = fd >= 0 ? 1 : -errno;
}

/* The record may have changed before its FIFO was opened, and then the notification has been missed. */
static bool has_changed(const struct queue *queue, const struct record *record, int64_t now)
{
    struct record current;
    if (!record_read(&current, queue->record->directory, record->header.id))
        return true;
    free(current.gpus);
    return current.header.state != record->header.state ||
           current.header.priority != record->header.priority ||
           (record_is_queued(&current.header) && record_is_stopped(&current.header, now));
}

/* A waiter that has been killed may lose its FIFO a moment before its lock. It then counts as stopped. */
static void watch_waiter_ahead(struct queue *queue, size_t i, int *watched, int64_t now)
{
    const struct queue_gpu *state = &queue->gpus[i];
    for (find_waiter_ahead(queue, i, now); state->ahead && watch(queue, state->ahead, watched) == -EPIPE;
         find_waiter_ahead(queue, i, now))
        queue->records.items[state->ahead - queue->records.items].header.heartbeat =
            now - 2 * HEARTBEAT_TIMEOUT;
}

static void count_jobs(struct queue *queue, size_t i, int *watched)
{
    const struct record_gpu *wanted = &queue->record->gpus[i];
    struct queue_gpu *state = &queue->gpus[i];
    const struct record *counted = NULL;
    uint64_t watched_bytes = 0; /* which cannot become free without a notification */
    FOR_EACH_RECORD (record, &queue->records) {
        const struct record_gpu *gpu = record_occupies(record, &wanted->id);
        if (!gpu || is_own_or_enclosing(queue, record) || record_is_same_quota(record, counted))
            continue;
        counted = record;
        bool is_sibling = record->header.scope == queue->record->header.scope;
        bool is_exclusive = gpu->flags & RECORD_GPU_EXCLUSIVE;
        state->jobs++;
        state->taken += max_u64(gpu->reserved, gpu->used);
        state->exclusive = is_exclusive ? record : state->exclusive;
        if (!state->ahead && is_sibling && (gpu->reserved || is_exclusive) &&
            watch(queue, record, watched) > 0)
            watched_bytes +=
                is_exclusive || wanted->flags & RECORD_GPU_EXCLUSIVE ? wanted->id.size + 1 : gpu->reserved;
    }
    state->needs_polling = watched_bytes + wanted->reserved <= wanted->id.size;
    if (queue->max_reserve)
        state->of_user = user_reserved_bytes(&queue->records, geteuid(), queue->record->header.quota,
                                             queue->record->header.scope, &wanted->id, wanted->reserved);
}

/* False if only a change in the waiters directly ahead can matter. Those are watched. */
static bool needs_rereading(const struct queue *queue, int64_t now)
{
    const struct record_header *own = &queue->record->header;
    bool is_needed = queue->keeps_place_current;
    FOR_EACH_GPU (i, queue)
        is_needed |= !queue->gpus[i].is_awaited;
    FOR_EACH_RECORD (record, &queue->records) {
        bool may_be_held_up =
            record->header.flags & RECORD_HAS_OWN_LIMITS && !share_limits(record, geteuid(), own->parent);
        is_needed |= queue_is_waiting_ahead(queue, record, now) &&
                     (may_be_held_up || record->header.quota == own->quota);
    }
    return is_needed;
}

static void read_records(struct queue *queue)
{
    int64_t cpu_time = clock_ns(CLOCK_THREAD_CPUTIME_ID);
    queue_leave(queue);
    records_read(&queue->records, queue->record->directory);
    int64_t now = clock_host_ns();
    int *watched = calloc(queue->records.count + 1, sizeof *watched);
    queue->place = 1;
    FOR_EACH_RECORD (record, &queue->records)
        queue->place += queue_is_waiting_ahead(queue, record, now);
    if (watched) {
        FOR_EACH_GPU (i, queue)
            watch_waiter_ahead(queue, i, watched, now);
        FOR_EACH_GPU (i, queue)
            count_jobs(queue, i, watched);
    }
    cpu_time = clock_ns(CLOCK_THREAD_CPUTIME_ID) - cpu_time;
    queue->read_due = now + min_i64(max_i64(cpu_time * READING_TIME_DIVISOR, SECOND), READ_INTERVAL_MAX);
    if (!needs_rereading(queue, now))
        queue->read_due = INT64_MAX;
    for (size_t i = 0; watched && i < queue->records.count; i++)
        if (watched[i] > 0 && has_changed(queue, &queue->records.items[i], now))
            queue->read_due = now + POLL_INTERVAL_MIN;
    free(watched);
}

static bool a_waiter_ahead_has_changed(const struct queue *queue, int64_t now)
{
    const struct record *checked = NULL;
    FOR_EACH_GPU (i, queue) {
        const struct record *ahead = queue->gpus[i].ahead;
        if (ahead && ahead != checked && has_changed(queue, checked = ahead, now))
            return true;
    }
    return false;
}

static bool quota_was_admitted(const struct queue *queue)
{
    if (queue->record->header.flags & RECORD_IS_WAKING)
        return false;
    FOR_EACH_RECORD (record, &queue->records)
        if (record_is_admitted_run_of(record, &queue->record->header))
            return true;
    return false;
}

/* ---- Choosing ---- */

static bool is_within_cap(const struct queue *queue, size_t i)
{
    return user_reserved_fits(queue->gpus[i].of_user,
                              amount_bytes(queue->max_reserve, queue->record->gpus[i].id.size));
}

/* As far as the records go. */
static bool is_available(const struct queue *queue, size_t i)
{
    const struct queue_gpu *state = &queue->gpus[i];
    bool wants_it_alone = queue->record->gpus[i].flags & RECORD_GPU_EXCLUSIVE;
    return !state->ahead && !state->exclusive && !(wants_it_alone && state->jobs) && is_within_cap(queue, i);
}

static bool has_room(const struct queue *queue, size_t i)
{
    const struct record_gpu *wanted = &queue->record->gpus[i];
    const struct queue_gpu *state = &queue->gpus[i];
    bool wants_it_alone = wanted->flags & RECORD_GPU_EXCLUSIVE;
    return is_available(queue, i) && !state->has_failed &&
           (wants_it_alone ? state->room + UNUSED_GPU_BYTES > wanted->id.size
                           : state->room >= wanted->reserved);
}

static void set_flag(uint32_t *flags, uint32_t flag, bool is_set)
{
    *flags = is_set ? *flags | flag : *flags & ~flag;
}

static void look_at_gpu(struct queue *queue, size_t i, bool is_first_look, int64_t now)
{
    struct queue_gpu *state = &queue->gpus[i];
    struct record_gpu *wanted = &queue->record->gpus[i];
    if (state->ahead || !(is_first_look || state->needs_polling) ||
        (state->has_failed && now < queue->retry_at))
        return;
    uint64_t room = queue->driver.room(queue->driver.context, i);
    state->has_failed &= room <= state->room;
    state->room = room;
    if (!is_within_cap(queue, i) || room < wanted->reserved)
        set_flag(&wanted->flags, RECORD_GPU_OWN_LIMIT, !is_within_cap(queue, i));
}

/* Memory that no record explains belongs to at least one more job. */
static unsigned job_count(const struct queue *queue, size_t i)
{
    const struct queue_gpu *state = &queue->gpus[i];
    return state->jobs + (state->taken + state->room + UNUSED_GPU_BYTES <= queue->record->gpus[i].id.size);
}

static bool is_better(const struct queue *queue, size_t i, size_t other)
{
    if (job_count(queue, i) != job_count(queue, other))
        return job_count(queue, i) < job_count(queue, other);
    /* Cards of one model differ by a few MiB, which should not upset their order. */
    return queue->gpus[i].room - queue->record->gpus[i].reserved + UNUSED_GPU_BYTES <
           queue->gpus[other].room - queue->record->gpus[other].reserved;
}

static void drop_claims(struct queue *queue)
{
    FOR_EACH_GPU (i, queue)
        set_flag(&queue->record->gpus[i].flags, RECORD_GPU_CLAIMED, false);
}

static bool choose_gpus(struct queue *queue)
{
    struct record_gpu *gpus = queue->record->gpus;
    for (uint32_t count = 0; count < queue->record->header.gpus_wanted; count++) {
        size_t best = SIZE_MAX;
        FOR_EACH_GPU (i, queue)
            if (!(gpus[i].flags & RECORD_GPU_CLAIMED) && has_room(queue, i) &&
                (best == SIZE_MAX || is_better(queue, i, best)))
                best = i;
        if (best == SIZE_MAX) {
            drop_claims(queue);
            return false;
        }
        gpus[best].flags |= RECORD_GPU_CLAIMED;
    }
    return true;
}

/* The claim is published before the records are read again, so of two jobs that claim at once, at least one
 * sees the other. The card itself settles who gets memory; this settles the order, the cap and exclusive use.
 */
static bool confirm_claims(struct queue *queue)
{
    struct queue_gpu before[LEDGER_GPUS];
    memcpy(before, queue->gpus, sizeof before);
    publish_state(queue, RECORD_STARTING);
    read_records(queue);
    bool is_confirmed = true;
    FOR_EACH_GPU (i, queue) {
        queue->gpus[i].room = before[i].room;
        queue->gpus[i].has_failed = before[i].has_failed;
        is_confirmed &= !(queue->record->gpus[i].flags & RECORD_GPU_CLAIMED) || is_available(queue, i);
    }
    return is_confirmed;
}

static enum queue_result admit(struct queue *queue, struct error *error)
{
    struct own_record *record = queue->record;
    uint16_t count = 0;
    FOR_EACH_GPU (i, queue) {
        set_flag(&record->gpus[i].flags, RECORD_GPU_OWN_LIMIT, false);
        if (record->gpus[i].flags & RECORD_GPU_CLAIMED)
            record->gpus[count++] = record->gpus[i];
    }
    record->header.gpu_count = count;
    if (!queue->driver.place(queue->driver.context, error))
        return QUEUE_FAILED;
    record->header.flags |= RECORD_WAS_ADMITTED;
    publish_state(queue, RECORD_RUNNING);
    record_notify(record);
    return QUEUE_ADMITTED;
}

static enum queue_result try_to_start(struct queue *queue, struct error *error)
{
    while (choose_gpus(queue)) {
        size_t full = 0;
        bool is_confirmed = confirm_claims(queue);
        if (is_confirmed && queue->driver.take(queue->driver.context, &full, error))
            return admit(queue, error);
        if (is_confirmed && errno != ENOSPC && errno != EDQUOT)
            return QUEUE_FAILED;
        drop_claims(queue);
        if (!is_confirmed) {
            queue->read_due = clock_host_ns() + POLL_INTERVAL_MIN;
            return QUEUE_UNDECIDED;
        }
        int64_t now = clock_host_ns();
        set_flag(&queue->record->gpus[full].flags, RECORD_GPU_OWN_LIMIT, errno == EDQUOT);
        queue->gpus[full].has_failed = queue->gpus[full].needs_polling = true;
        queue->retry_at = now + min_i64(queue->read_due - now, READ_INTERVAL_MAX) / RETRIES_PER_READING;
    }
    size_t unawaited = 0;
    bool awaits_an_arrival = false;
    FOR_EACH_GPU (i, queue) {
        unawaited += !queue->gpus[i].is_awaited;
        awaits_an_arrival |= queue->gpus[i].ahead && !queue->gpus[i].is_awaited;
    }
    return awaits_an_arrival && unawaited >= queue->record->header.gpus_wanted ? QUEUE_UNDECIDED
                                                                               : QUEUE_NO_ROOM;
}

/* ---- The loop ---- */

/* Returns whether the records need reading. */
static bool beat(struct queue *queue, int64_t now)
{
    if (now < queue->beat_at + HEARTBEAT_INTERVAL)
        return false;
    /* Those ahead may have been stopped together with this process. They get time for a heartbeat. */
    bool was_stopped = now > queue->beat_at + HEARTBEAT_TIMEOUT / 2;
    if (was_stopped)
        queue->paused_until = now + HEARTBEAT_INTERVAL;
    queue->beat_at = now;
    record_beat(queue->record);
    return was_stopped || a_waiter_ahead_has_changed(queue, now);
}

static void schedule_next_step(struct queue *queue, int64_t now)
{
    bool needs_polling = false;
    FOR_EACH_GPU (i, queue)
        needs_polling |= !queue->gpus[i].ahead && queue->gpus[i].needs_polling;
    queue->due = min_i64(queue->beat_at + HEARTBEAT_INTERVAL, queue->read_due);
    if (needs_polling)
        queue->due = min_i64(queue->due, now + queue->poll_interval);
    queue->poll_interval = min_i64(2 * queue->poll_interval, POLL_INTERVAL_MAX);
}

enum queue_result queue_step(struct queue *queue, struct error *error)
{
    int64_t now = clock_host_ns();
    uint32_t state = queue->record->header.state;
    if (beat(queue, now))
        queue->read_due = now;
    if (now < queue->paused_until) {
        queue_leave(queue);
        queue->due = queue->paused_until;
        return QUEUE_UNDECIDED;
    }
    for (size_t i = 0; i < queue->polled_count; i++)
        if (queue->polled[i].revents) {
            queue->read_due = now;
            queue->poll_interval = POLL_INTERVAL_MIN;
        }
    bool is_first_look = now >= queue->read_due;
    if (is_first_look)
        read_records(queue);
    if (is_first_look && quota_was_admitted(queue))
        return QUEUE_JOINED;
    bool has_new_flags = false;
    FOR_EACH_GPU (i, queue) {
        uint32_t flags = queue->record->gpus[i].flags;
        look_at_gpu(queue, i, is_first_look, now);
        has_new_flags |= flags != queue->record->gpus[i].flags;
    }
    enum queue_result result = try_to_start(queue, error);
    if (result == QUEUE_ADMITTED || result == QUEUE_FAILED)
        return result;
    state = result == QUEUE_NO_ROOM ? RECORD_WAITING : state;
    if (state != queue->record->header.state || has_new_flags) {
        publish_state(queue, state);
        record_notify(queue->record);
    }
    schedule_next_step(queue, now);
    return result;
}
