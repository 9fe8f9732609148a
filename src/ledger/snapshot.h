/* A quota as seen from outside. The file is read with pread into a private copy, so that its writers can
 * neither crash nor delay the reader; dead members are swept from the copy alone. All text is terminated
 * and defused, and all indexes are in range. Sizes are bytes. */
#pragma once
#include "ledger/slot.h"

struct process_snapshot {
    struct process_id id;
    int32_t pid; /* as the reader would use it; 0 if it cannot see the process */
    int32_t rank, local_rank;
    uint32_t slot_index, frameworks;
    bool alive; /* an ended process stays listed for its peak, until its seat is reused */
    char command[96];
    uint64_t bytes[KIND_COUNT], used, peak;
    uint64_t refusals, gpu_ns, wait_ns;
};

struct gpu_snapshot {
    struct gpu_id id;
    int number;       /* in the ledger, as failures name it */
    uint64_t limit;   /* this quota's own, at most the card; or NO_LIMIT */
    uint32_t compute; /* its share of this GPU; 0 if it has none */
    uint64_t bytes[KIND_COUNT], used, peak;
    uint64_t refusals, overruns, driver_failures, gpu_ns, wait_ns;
    size_t process_count;
    struct process_snapshot *processes;
};

struct quota_snapshot {
    char path[LEDGER_PATH], parent[LEDGER_PATH];
    uint32_t owner;
    bool active; /* some process has the ledger open */
    int64_t created_at;
    int64_t run_started_at, run_ended_at; /* 0 if no `run` has */
    int wait_status;
    char command[232];
    struct limits limits;
    size_t gpu_count;
    struct gpu_snapshot gpus[LEDGER_GPUS]; /* by index */
    size_t failure_count;
    struct ledger_failure *failures; /* the newest first; only read if asked for */
};

enum {
    SNAPSHOT_FAILURES = 1,
    SNAPSHOT_NO_PIDS = 2 /* leaves them 0: finding those of other namespaces takes a pass over /proc */
};

bool snapshot_read(struct quota_snapshot *view, const char *path, const struct ctl_file *ctl, unsigned flags,
                   struct error *error);
void snapshot_free(struct quota_snapshot *view);

/* The view of the GPU with this number in the ledger, or NULL. */
const struct gpu_snapshot *snapshot_gpu_numbered(const struct quota_snapshot *view, uint32_t number);
