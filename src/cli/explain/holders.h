/* Who held what at one moment, process by process, and which of it lay on another rank's GPU. */
#pragma once
#include "ledger/snapshot.h"

struct holder {
    struct process_id id; /* zeros for shared memory that no process is known to hold */
    int32_t pid;          /* as the reader would use it, or else the process's own */
    int32_t rank, local_rank;
    const struct gpu_snapshot *gpu;
    const struct gpu_snapshot *home; /* its own GPU, if this memory is stray */
    const char *command;
    uint64_t bytes[KIND_COUNT], used;
    bool asked;
};

/* Ordered by GPU, the largest first. They point into the view. */
struct holders {
    size_t count, left_out;
    struct holder *items;
};

/* False without memory. */
bool holders_at_failure(struct holders *holders, const struct quota_snapshot *quota,
                        const struct ledger_failure *failure);
bool holders_now(struct holders *holders, const struct quota_snapshot *quota);

struct tally {
    size_t processes, with_context, strays, ranks;
    uint64_t context, largest_context, stray, stray_context;
};

struct tally holders_tally(const struct holders *holders, const struct gpu_snapshot *gpu);
