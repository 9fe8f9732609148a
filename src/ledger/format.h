/* The ledger file, format 1. Private to this folder.
 *
 * Processes of different releases map one file at the same time, so no field may move or change its meaning.
 * A new field takes reserved space, and 0 must mean "absent". Any process of the quota can write any byte, so
 * an index that is read from the file is checked before use. */
#pragma once
#include "ledger/snapshot.h"
#include "util/layout.h"

#define LEDGER_MAGIC "gpuquota"
#define EXTENSION_MAGIC UINT64_C(0x6465646E65747865) /* "extended" */

enum {
    LEDGER_VERSION = 1,
    BASE_GPUS = 32, /* further GPUs are in the extension */
    EXTENSION_GPUS = LEDGER_GPUS - BASE_GPUS,
    SHARED_MEM_HOLDERS = 10,
    STABLE_IDS = 1 << 16, /* a ledger's id modulo this passes to the ledger that replaces it */
};

/* Lock offsets in the file. Whoever has it open holds a read lock on the first; a slot's owner holds a write
 * lock on the slot's, and an interval's owner on the interval's. */
enum {
    LOCK_PRESENCE = 0,
    LOCK_FIRST_SLOT = 1,
    LOCK_FIRST_INTERVAL = 4096
};

/* Shared memory has cells of its own, so a row's cell of that kind holds the slot's pending charges. */
enum {
    CELL_PENDING = KIND_SHARED
};

enum {
    STATE_WAITING = 1
};

struct ledger_layout {
    char magic[8];
    uint32_t version;
    uint32_t required_features; /* a reader that lacks one of these bits must not use the file */
    uint64_t features;          /* these may be ignored */
    uint64_t file_size;         /* without the extension */
    uint64_t gpus_offset, slots_offset, failures_offset, rows_offset, shared_mem_offset;
};

struct ledger_gpu_limit {
    _Atomic uint64_t key;    /* a hash of the selector; setting it claims the entry */
    _Atomic uint64_t amount; /* written last */
    struct gpu_selector gpu;
};

/* The last `gpuquota run` of this quota. Times are nanoseconds since 1970. */
struct ledger_run {
    _Atomic int64_t started_at, ended_at;
    _Atomic int32_t wait_status;
    uint32_t reserved;
    char command[LEDGER_RUN_COMMAND];
};

/* What the quota wants reserved, and which GPUs it may use. */
struct ledger_placement {
    _Atomic uint64_t reserve, max_reserve;
    _Atomic uint32_t gpu_reserve_count;
    _Atomic uint32_t is_placed;                  /* set after `assigned` */
    _Atomic uint64_t assigned[LEDGER_GPUS / 64]; /* a bit for each GPU entry */
    struct ledger_gpu_limit gpu_reserves[GPU_LIMITS_MAX];
};

/* For the queue and reservations. */
struct ledger_schedule {
    _Atomic uint64_t idle_suspend; /* as in struct limits */
    _Atomic uint32_t state;        /* STATE_WAITING while its first `run` is in the queue; else 0 */
    _Atomic uint32_t has_inner_reservations;
    struct {
        _Atomic uint32_t reserved, held; /* held is the unused part of the reservation */
        _Atomic uint32_t was_given_up;
    } pages[LEDGER_GPUS];
};

/* See suspension.h. */
struct ledger_suspension {
    _Atomic uint32_t signal, desired, flags;
    uint32_t reserved;
    _Atomic int64_t lease_until;
    struct {
        _Atomic uint64_t count, total_ns, last_ns;
    } swaps[2]; /* suspends, and wakes */
    struct suspend_refusal refusal;
};

/* See intervals.c. */
struct ledger_intervals {
    _Atomic uint64_t next;
    _Atomic uint64_t open[LEDGER_INTERVALS / 64]; /* a bit for each */
};

struct ledger_header {
    struct ledger_layout layout;
    uint64_t id;
    int64_t created_at;
    _Atomic uint64_t replaced_by; /* a hash of the limits of the last LIMITS_REPLACE */
    _Atomic uint64_t memory, headroom;
    _Atomic uint32_t memory_was_set, compute, gpu_limit_count;
    _Atomic uint32_t options[OPTIONS_MAX];
    _Atomic uint32_t next_slot, slot_count;
    _Atomic uint32_t is_timed; /* set, and never cleared, once there is a share or timing is on */
    _Atomic uint64_t failure_count;
    struct ledger_gpu_limit gpu_limits[GPU_LIMITS_MAX];
    struct ledger_run run;
    char parent[LEDGER_PATH];
    _Atomic uint16_t compute_by_index[INDEXED_SHARES_MAX];
    _Atomic uint64_t generation; /* see lifecycle.c */
    _Atomic uint32_t has_uncounted;
    _Atomic uint32_t lookup_sequences[LEDGER_LOOKUP_KEYS];
    _Atomic uint32_t uncounted_was_refused; /* with the two below: the last ledger_note_uncounted */
    _Atomic int64_t uncounted_at;
    char uncounted_reason[LEDGER_REASON];
    _Atomic uint64_t container_start; /* see ledger_note_container_start */
    _Atomic uint64_t oversized_limit; /* see ledger_note_oversized_limit */
    struct collectives collectives;
    char reserved[576];
    struct ledger_suspension suspension;
    _Atomic uint64_t total;
    struct allowed_gpus allowed;
    struct ledger_intervals intervals;
    struct ledger_placement placement;
    struct ledger_schedule schedule;
    _Atomic uint64_t boot_id;   /* a hash of the boot to which the stored instants belong */
    _Atomic uint64_t extension; /* EXTENSION_MAGIC once the file has its extension */
};

struct ledger_gpu {
    _Atomic uint64_t key; /* a hash of the GPU's identity; setting it claims the entry */
    struct gpu_id id;
    _Atomic uint32_t has_id;
    _Atomic uint32_t has_rows, has_shared_mem; /* their disk space is allocated */
    _Atomic uint32_t shared_mem_count;         /* one past the highest entry ever used */
    _Atomic uint64_t parent_limit;

    _Atomic uint64_t head; /* see txn.h: version << 16 | 1 + the number of the newest record */
    _Atomic uint64_t refusals, overruns, driver_failures;
    _Atomic uint64_t limit_changes; /* in the head's cache line, for ledger_watch */
    _Atomic int64_t next_reap_at;   /* 0 unless the quota is large */
    _Atomic uint64_t lookup_answer;
    uint64_t reserved;

    /* For rate_limit.c. */
    _Atomic int64_t paid_until, capped_until;
    _Atomic uint64_t gpu_ns, wait_ns;
    _Atomic int64_t longest_cost, longest_until; /* the longest launch booked recently */
    _Atomic uint64_t longest_slot;
    uint64_t reserved_for_compute[9];
};

struct slot_record {
    _Atomic uint64_t generation;
    _Atomic uint64_t liveness_lock, node; /* see struct ctl_file */
    struct process_id process;
    int32_t rank, local_rank;
    int64_t joined_at;
    _Atomic uint32_t flags, engines;
    _Atomic uint64_t extension_generation; /* equals generation if the owner knows of the extension */
    _Atomic int64_t active_at;             /* before joined_at, it is an earlier owner's */
    _Atomic uint64_t member;               /* generation << 8 | enum member_state */
    char command[LEDGER_COMMAND];
};

/* One transaction: the totals after it, and the cells that it sets. */
struct txn_record {
    _Atomic uint64_t totals;  /* used << 32 | pending */
    _Atomic uint64_t targets; /* peak << 32 | second cell << 16 | first cell */
    _Atomic uint64_t words[2];
};

/* One slot on one GPU. A cell is version << 32 | pages. */
struct ledger_row {
    _Atomic uint64_t cells[KIND_COUNT];
    struct txn_record records[2];
    _Atomic uint32_t exported; /* pages that it has turned into shared memory and still holds */
    _Atomic uint32_t peak, refusals;
    _Atomic uint32_t interval_peak; /* of the interval with this row's index, not of the slot */
    _Atomic uint64_t gpu_ns, wait_ns;
};

struct shared_mem {
    _Atomic uint64_t state; /* tag << 32 | generation; tag 0 is free */
    _Atomic uint64_t cell;
    _Atomic uint64_t node;                        /* of the control file that has its locks */
    _Atomic uint32_t holders[SHARED_MEM_HOLDERS]; /* (slot + 1) << 16 | the low bits of its generation */
};

/* The file grows by this when it gets its 33rd GPU. Release 0.1 ignores it. */
struct ledger_extension {
    struct ledger_gpu gpus[EXTENSION_GPUS];
    struct ledger_row rows[EXTENSION_GPUS][LEDGER_SLOTS];
    struct shared_mem shared_mem[EXTENSION_GPUS][LEDGER_SHARED_MEM_MAX];
};

struct ledger_file {
    struct ledger_header header;
    struct ledger_gpu gpus[BASE_GPUS];
    struct slot_record slots[LEDGER_SLOTS];
    struct ledger_failure failures[LEDGER_FAILURES];
    _Atomic uint64_t host_copies[LEDGER_HOST_COPIES]; /* see members.c */
    struct ledger_row rows[BASE_GPUS][LEDGER_SLOTS];
    struct shared_mem shared_mem[BASE_GPUS][LEDGER_SHARED_MEM_MAX];
    struct ledger_extension extension;
};

static inline bool ledger_is_extended(const struct ledger *ledger)
{
    return ledger->file->header.extension == EXTENSION_MAGIC;
}

static inline struct ledger_gpu *gpu_entry(const struct ledger *ledger, int gpu)
{
    return gpu < BASE_GPUS ? &ledger->file->gpus[gpu] : &ledger->file->extension.gpus[gpu - BASE_GPUS];
}

static inline struct ledger_row *gpu_rows(const struct ledger *ledger, int gpu)
{
    return gpu < BASE_GPUS ? ledger->file->rows[gpu] : ledger->file->extension.rows[gpu - BASE_GPUS];
}

static inline struct shared_mem *gpu_shared_mem(const struct ledger *ledger, int gpu)
{
    return gpu < BASE_GPUS ? ledger->file->shared_mem[gpu]
                           : ledger->file->extension.shared_mem[gpu - BASE_GPUS];
}

ASSERT_SIZE(gpu_id, 32);
ASSERT_SIZE(gpu_selector, 24);
ASSERT_SIZE(process_id, 24);
ASSERT_SIZE(ledger_layout, 72);
ASSERT_SIZE(ledger_gpu_limit, 40);
ASSERT_SIZE(ledger_run, 256);
ASSERT_SIZE(ledger_header, 8192);
ASSERT_OFFSET(ledger_header, memory, 96);
ASSERT_OFFSET(ledger_header, options, 124);
ASSERT_OFFSET(ledger_header, gpu_limits, 208);
ASSERT_OFFSET(ledger_header, parent, 1744);
ASSERT_OFFSET(ledger_header, generation, 2800);
ASSERT_OFFSET(ledger_header, lookup_sequences, 2812);
ASSERT_OFFSET(ledger_header, suspension, 4064);
ASSERT_OFFSET(ledger_header, total, 4448);
ASSERT_OFFSET(ledger_header, intervals, 5232);
ASSERT_OFFSET(ledger_header, placement, 5304);
ASSERT_OFFSET(ledger_header, schedule, 6624);
ASSERT_OFFSET(ledger_header, boot_id, 8176);
ASSERT_SIZE(ledger_gpu, 256);
ASSERT_OFFSET(ledger_gpu, head, 64);
ASSERT_OFFSET(ledger_gpu, paid_until, 128);
ASSERT_SIZE(slot_record, 192);
ASSERT_OFFSET(slot_record, extension_generation, 72);
ASSERT_OFFSET(slot_record, command, 96);
ASSERT_SIZE(ledger_row, 128);
ASSERT_OFFSET(ledger_row, exported, 96);
ASSERT_SIZE(shared_mem, 64);
ASSERT_SIZE(failure_holder, 128);
ASSERT_SIZE(failure_facts, 112);
ASSERT_SIZE(failure_neighbour, 256);
ASSERT_SIZE(failure_details, 4224);
ASSERT_OFFSET(ledger_failure, details, 12288);
ASSERT_SIZE(ledger_failure, 16512);
ASSERT_OFFSET(ledger_file, slots, 16384);
ASSERT_OFFSET(ledger_file, failures, 225280);
ASSERT_OFFSET(ledger_file, rows, 294912);
ASSERT_OFFSET(ledger_file, shared_mem, 4751360);
ASSERT_OFFSET(ledger_file, extension, LEDGER_FILE_SIZE);
ASSERT_SIZE(ledger_file, LEDGER_EXTENDED_SIZE);
static_assert(LEDGER_INTERVALS <= LEDGER_SLOTS, "each interval needs a row");
static_assert(ATOMIC_LLONG_LOCK_FREE == 2, "atomics between processes must be lock-free");
