/* The record that a live quota publishes in the node directory, for other users' commands and for the queue.
 *
 * The file is a header and then the GPUs, in the machine's byte order. Both may grow at their ends without a
 * new version, since the header gives their sizes. It holds no command line, which may contain secrets. */
#pragma once
#include "quota/node_dir.h"
#include "quota/paths.h"
#include "util/clock.h"

#define RECORD_SUFFIX ".record"

/* A waiter shows that it is running by a heartbeat. Nothing else can show it across PID namespaces. */
#define HEARTBEAT_INTERVAL SECOND
#define HEARTBEAT_TIMEOUT (5 * SECOND)

enum {
    RECORD_SIZE_MAX = 32768
};

enum record_state {
    RECORD_ARRIVING = 1, /* in the queue, but it has not yet looked for room */
    RECORD_WAITING,
    RECORD_STARTING, /* still in the queue, and taking the GPUs that are RECORD_GPU_CLAIMED */
    RECORD_RUNNING,
};

enum {
    RECORD_WAS_ADMITTED = 1,   /* it has come through the queue, or `set` has given it a reservation */
    RECORD_OF_PROCESS = 2,     /* one process has published it, once, so it gives no use */
    RECORD_HAS_OWN_LIMITS = 4, /* so a GPU of its may come to be RECORD_GPU_OWN_LIMIT */
    RECORD_IS_SUSPENDED = 8,   /* a keeper's record, while the job has given up its GPUs */
    RECORD_IS_WAKING = 16,     /* a suspended quota's place in the queue, beside its other records */
};

enum {
    RECORD_GPU_CLAIMED = 1,
    RECORD_GPU_EXCLUSIVE = 2, /* the job has, or wants, the GPU to itself */
    RECORD_GPU_OWN_LIMIT =
        4, /* the waiter lacks room in an enclosing quota or its user's cap, not on the GPU */
};

/* A waiter lists the GPUs that would suit it, with what it wants reserved on each. */
struct record_gpu {
    struct gpu_id id;
    uint64_t limit, reserved, held, used, peak;
    uint32_t flags;
    uint32_t active_at; /* gpu_snapshot's, in seconds and rounded up; 0 if unknown */
    uint64_t suspended; /* what the job has moved to the host */
};

struct record_header {
    char magic[8];
    uint16_t version, header_size, gpu_size, gpu_count;
    int64_t heartbeat; /* clock_host_ns; written by itself, and so not in the checksum */
    uint64_t checksum; /* of all that follows; it shows a read that overlapped a write */
    uint64_t id;       /* of the file */
    /* These are the identities of ledger files. The scope is the innermost enclosing quota that has GPUs or
     * memory of its own to hand out, or 0. Jobs queue only behind those of the same scope. */
    uint64_t quota, parent, scope;
    struct process_id process; /* `run`, or the process that published the record */
    struct process_id keeper;  /* zeros if there is none */
    uint32_t state, flags;
    int32_t priority;     /* 0 is normal; a higher one goes first */
    uint32_t gpus_wanted; /* how many of the listed GPUs a waiter needs */
    int64_t queued_at;    /* clock_host_ns */
    int64_t started_at;   /* nanoseconds since 1970; 0 while it waits */
    char name[QUOTA_NAME_MAX + 8];
};

/* ---- The owner's side ---- */

/* After record_init, fill in the rest of the header and the GPUs, and call record_publish. */
struct own_record {
    struct record_header header;
    struct record_gpu gpus[LEDGER_GPUS];
    char directory[LEDGER_PATH];
    int fd, fifo; /* -1 if there is none */
};

void record_init(struct own_record *record, const char *directory, const struct ledger *ledger);

/* Creates the file, also anew after it was deleted, or else writes it if something has changed. */
bool record_publish(struct own_record *record, struct error *error);
void record_beat(struct own_record *record);

/* Wakes those who watch the record, by replacing its FIFO. Nobody can watch it before the first call. */
void record_notify(struct own_record *record);

/* The first deletes the files. The second leaves them to another process that has inherited them. */
void record_withdraw(struct own_record *record);
void record_close(struct own_record *record);

/* ---- The reader's side. The name is sanitised, each GPU is listed once, and sizes are at most 2^50. ---- */

struct record {
    struct record_header header;
    uid_t owner;
    struct record_gpu *gpus;
    int32_t pid, keeper_pid; /* as the reader would use them; 0 until records_find_pids has verified them */
};

/* False for anything but a whole record. Otherwise the caller frees record->gpus. */
bool record_decode(struct record *record, const void *bytes, size_t size);
bool record_read(struct record *record, const char *directory, uint64_t id);

/* Those in the queue come first, in its order. The records of one running quota are adjacent. */
struct record_list {
    size_t count;
    struct record *items;
};

void records_read(struct record_list *list, const char *directory);
void records_free(struct record_list *list);

/* Fills in the PIDs that the kernel confirms (record_pids.c). */
void records_find_pids(struct record_list *list);

/* Where the job's `run` has ended, its keeper stands in. 0 if the reader can see neither. */
static inline int32_t record_pid(const struct record *record)
{
    return record->pid ? record->pid : record->keeper_pid;
}

/* The innermost record whose `run` or keeper is this process or an ancestor of it; or NULL. */
const struct record *record_of_process(const struct record_list *list, int32_t pid);

/* Returns a descriptor that gets POLLHUP when the owner notifies or ends. Or -1, with errno EPIPE if the
 * owner is ending. */
int record_watch(const char *directory, const struct record *record);

bool record_is_queued(const struct record_header *header);
bool record_is_stopped(const struct record_header *header, int64_t now);
bool record_is_ahead(const struct record_header *header, const struct record_header *other);
bool record_is_same_quota(const struct record *record, const struct record *other);

/* Whether the record is of another run of this process's quota, which has RECORD_WAS_ADMITTED. */
bool record_is_admitted_run_of(const struct record *record, const struct record_header *own);

const struct record_gpu *record_gpu(const struct record *record, const struct gpu_id *id);

/* The entry, if the job runs on the GPU or is starting there. */
const struct record_gpu *record_occupies(const struct record *record, const struct gpu_id *id);
