/* The ledger file, version 1. Every process of a quota maps it, and newer CLIs read it while older
 * libraries write it: nothing here may move or change meaning. New fields take reserved space, where 0 must
 * mean "absent". docs/design.md explains the protocol.
 *
 * Any member can write any byte, so an index read from the file is checked before use. */
#pragma once
#include <assert.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

#include "ledger/snapshot.h"
#include "util/layout.h"

#define LEDGER_MAGIC "gpuquota"

enum {
    LEDGER_VERSION = 1,
    LEDGER_SHARE_HOLDERS = 10,
    LEDGER_LINEAGES = 1 << 16, /* a ledger's id modulo this passes to the one that replaces it */
};

/* Lock offsets in the file. Everyone who has it open holds a read lock on the first. */
enum {
    LOCK_PRESENCE = 0,
    LOCK_FIRST_SLOT = 1
};

/* A member has cells for the first three kinds. Its fourth cell holds what it has been promised but not yet
 * given; shared memory has cells of its own. */
enum {
    CELL_PENDING = KIND_SHARED
};

struct ledger_layout {
    char magic[8];
    uint32_t version;
    uint32_t required_features; /* a reader that lacks one of these bits must not use the file */
    uint64_t features;          /* these may be ignored */
    uint64_t file_size;
    uint64_t gpus_offset, members_offset, failures_offset, rows_offset, shares_offset;
};

struct ledger_gpu_limit {
    _Atomic uint64_t key;    /* hash of the selector; claims the rule */
    _Atomic uint64_t amount; /* written last */
    struct gpu_selector gpu;
};

/* The last `gpuquota run` on this quota. Times are nanoseconds since 1970. */
struct ledger_run {
    _Atomic int64_t started_at, ended_at;
    _Atomic int32_t wait_status;
    uint32_t reserved;
    char command[232];
};

struct ledger_header {
    struct ledger_layout layout;
    uint64_t id;
    int64_t created_at;
    _Atomic uint64_t replaced_by; /* hash of the terms that last replaced the others */
    _Atomic uint64_t memory, headroom;
    _Atomic uint32_t memory_is_settled, compute, gpu_limit_count;
    _Atomic uint32_t options[OPTIONS_MAX];
    _Atomic uint32_t next_slot, slot_count; /* a cursor, and one past the highest seat ever taken */
    _Atomic uint32_t is_timed;              /* set for good once there is a share, or timing is asked for */
    _Atomic uint64_t failure_count;
    struct ledger_gpu_limit gpu_limits[GPU_LIMITS_MAX];
    struct ledger_run run;
    char parent[LEDGER_PATH];
    _Atomic uint16_t compute_by_index[INDEXED_SHARES_MAX];
    _Atomic uint64_t tenure;        /* see ledger/lifecycle.h */
    _Atomic uint32_t has_uncounted; /* a process used a GPU that could not be counted */
    _Atomic uint32_t lookup_sequences[LEDGER_LOOKUP_KEYS];
    char reserved[5252];
};

struct ledger_gpu {
    _Atomic uint64_t key; /* hash of the GPU's identity; claims the entry */
    struct gpu_id id;
    _Atomic uint32_t has_id;
    _Atomic uint32_t has_rows, has_shared_mem; /* disk space is allocated before the first touch */
    _Atomic uint32_t shared_mem_count;         /* one past the highest share ever used */
    _Atomic uint64_t parent_limit; /* what the card and the enclosing quotas allow, as last seen */

    _Atomic uint64_t head; /* sequence << 16 | 1 + the number of the newest record */
    _Atomic uint64_t refusals, overruns, driver_failures;
    _Atomic uint64_t limit_changes; /* beside the head, so that one cache line tells whether anything moved */
    _Atomic int64_t next_reap_at;   /* sweeps that can wait are skipped until this monotonic instant */
    _Atomic uint64_t lookup_answer; /* the answer to the last inquiry that led to this GPU */
    uint64_t reserved;

    /* Compute. Instants are on the monotonic clock. */
    _Atomic int64_t paid_until, capped_until;
    _Atomic uint64_t gpu_ns, wait_ns;
    _Atomic int64_t longest_turn, longest_until; /* the longest launch booked of late, and whose it was */
    _Atomic uint64_t longest_slot;
    uint64_t reserved_for_compute[9];
};

struct slot_record {
    _Atomic uint64_t generation;
    _Atomic uint64_t liveness_lock, node; /* see struct witness */
    struct process_id process;
    int32_t rank, local_rank; /* -1 if it has none */
    int64_t joined_at;
    _Atomic uint32_t flags; /* room for bits that say what the process has loaded */
    _Atomic uint32_t engines;
    char reserved[24];
    char command[96];
};

/* The totals after a change, and the cells that it sets. Four words, so that it can be read atomically. */
struct ledger_record {
    _Atomic uint64_t totals;  /* used << 32 | pending */
    _Atomic uint64_t targets; /* peak << 32 | second cell << 16 | first cell */
    _Atomic uint64_t words[2];
};

/* One member on one GPU. A cell is version << 32 | pages. */
struct ledger_row {
    _Atomic uint64_t cells[KIND_COUNT];
    struct ledger_record records[2];
    _Atomic uint32_t exported; /* pages that moved from its cells to shares and that it still holds */
    _Atomic uint32_t peak, refusals;
    uint32_t reserved;
    _Atomic uint64_t gpu_ns, wait_ns;
};

struct shared_mem {
    _Atomic uint64_t state; /* tag << 32 | generation; tag 0 is free */
    _Atomic uint64_t cell;
    _Atomic uint64_t node;
    _Atomic uint32_t holders[LEDGER_SHARE_HOLDERS]; /* (member + 1) << 16 | low bits of its generation */
};

struct ledger_file {
    struct ledger_header header;
    struct ledger_gpu gpus[LEDGER_GPUS];
    struct slot_record slots[LEDGER_SLOTS];
    struct ledger_failure failures[LEDGER_FAILURES];
    char padding[3584];
    struct ledger_row rows[LEDGER_GPUS][LEDGER_SLOTS];
    struct shared_mem shared_mem[LEDGER_GPUS][LEDGER_SHARED_MEM_MAX];
};

static inline struct ledger_gpu *gpu_entry(const struct ledger *ledger, int gpu)
{
    return &ledger->file->gpus[gpu];
}

static inline struct ledger_row *gpu_rows(const struct ledger *ledger, int gpu)
{
    return ledger->file->rows[gpu];
}

static inline struct shared_mem *gpu_shared_mem(const struct ledger *ledger, int gpu)
{
    return ledger->file->shared_mem[gpu];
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
ASSERT_OFFSET(ledger_header, tenure, 2800);
ASSERT_OFFSET(ledger_header, lookup_sequences, 2812);
ASSERT_SIZE(ledger_gpu, 256);
ASSERT_OFFSET(ledger_gpu, head, 64);
ASSERT_OFFSET(ledger_gpu, paid_until, 128);
ASSERT_SIZE(slot_record, 192);
ASSERT_OFFSET(slot_record, command, 96);
ASSERT_SIZE(ledger_row, 128);
ASSERT_OFFSET(ledger_row, exported, 96);
ASSERT_SIZE(shared_mem, 64);
ASSERT_SIZE(failure_holder, 128);
ASSERT_SIZE(failure_facts, 112);
ASSERT_SIZE(ledger_failure, 16512);
ASSERT_OFFSET(ledger_file, slots, 16384);
ASSERT_OFFSET(ledger_file, failures, 225280);
ASSERT_OFFSET(ledger_file, rows, 294912);
ASSERT_OFFSET(ledger_file, shared_mem, 4751360);
ASSERT_SIZE(ledger_file, LEDGER_FILE_SIZE);
static_assert(ATOMIC_LLONG_LOCK_FREE == 2, "atomics between processes must be lock-free");
