/* The queue for room on the GPUs, and the choice among them. docs/design.md has the protocol.
 *
 * No process runs the queue. Each waiter publishes a record, reads the others', and keeps off every GPU that
 * a waiter ahead of it wants. It sleeps on the FIFOs of those that are in its way. Nothing here blocks, so a
 * caller with a loop of its own can poll queue.polled itself. */
#pragma once
#include <poll.h>

#include "quota/record.h"

/* A GPU with less than this in use counts as unused. A display server's share is smaller, a CUDA context is
 * larger. */
#define UNUSED_GPU_BYTES (UINT64_C(64) << 20)

enum {
    QUEUE_WATCHED_MAX = 64
};

/* How the queue reaches the GPUs. A `gpu` is an index into the waiter's record. */
struct queue_driver {
    /* The bytes that the job could get on the GPU now. It is polled, so it must be cheap. */
    uint64_t (*room)(void *context, size_t gpu);
    /* Takes the memory on every RECORD_GPU_CLAIMED GPU, or on none. If one lacks room, it sets *gpu, and
     * errno to ENOSPC, or to EDQUOT if only this user's jobs are affected. */
    bool (*take)(void *context, size_t *gpu, struct error *error);
    /* Called once the record lists only the chosen GPUs, before others learn of the admission. */
    bool (*place)(void *context, struct error *error);
    void *context;
};

/* What all of a user's jobs reserve on a GPU, without one quota's reservation and with it. */
struct user_reserved {
    uint64_t without, with;
};

/* What the last reading of the records says of a GPU. The pointers are into queue.records. */
struct queue_gpu {
    const struct record *ahead;     /* the nearest waiter ahead that wants it */
    const struct record *exclusive; /* the job that has it to itself */
    uint64_t taken;                 /* what the jobs on it use or have reserved */
    struct user_reserved of_user;   /* zero without a cap */
    uint64_t room;                  /* at the last look */
    unsigned jobs;
    bool is_awaited;    /* some waiter ahead has already found no room */
    bool needs_polling; /* room could appear without a notification */
    bool has_failed;    /* taking the memory has failed, and the room has not grown since */
};

struct queue {
    /* The caller sets these. The record lists the suitable GPUs, and has gpus_wanted, scope and priority. */
    struct own_record *record;
    struct queue_driver driver;
    const struct ledger *levels; /* the job's quota and those around it, which are never in its way */
    int depth;
    uint64_t max_reserve;     /* the user's cap, as an amount; or 0 */
    bool keeps_place_current; /* see queue_keep_place_current */

    /* The caller may read these. */
    struct record_list records;
    struct queue_gpu gpus[LEDGER_GPUS];
    size_t place; /* from 1 */
    struct pollfd polled[QUEUE_WATCHED_MAX];
    size_t polled_count;
    int64_t due; /* the clock_host_ns by which queue_step is to be called again */

    int64_t beat_at, read_due, poll_interval, paused_until, retry_at;
};

enum queue_result {
    QUEUE_UNDECIDED, /* an earlier arrival has yet to choose */
    QUEUE_NO_ROOM,
    QUEUE_ADMITTED, /* the memory is taken, and the record lists only the chosen GPUs */
    QUEUE_JOINED,   /* another run of the same quota has been admitted */
    QUEUE_FAILED,
};

/* False if the record cannot be published. The queue still works then, but later jobs can overtake. */
bool queue_join(struct queue *queue, struct error *error);

/* Call it at once, and then whenever a polled descriptor has an event or the due time has come. */
enum queue_result queue_step(struct queue *queue, struct error *error);

/* Call it after changing the record's priority. */
void queue_reorder(struct queue *queue);

/* A waiter far back sleeps until the one before it leaves. This makes it look up its place now and then. */
void queue_keep_place_current(struct queue *queue);

/* The record stays published, for the caller to keep or withdraw. */
void queue_leave(struct queue *queue);

bool queue_is_waiting_ahead(const struct queue *queue, const struct record *record, int64_t now);

/* For a reservation of so many bytes by the quota with this identity and scope. */
struct user_reserved user_reserved_bytes(const struct record_list *records, uid_t user, uint64_t quota,
                                         uint64_t scope, const struct gpu_id *id, uint64_t bytes);

/* One that only draws on an enclosing reservation fits under any cap. */
bool user_reserved_fits(struct user_reserved reserved, uint64_t cap);
