/* A quota as a reader sees it. The file is read with pread into a private copy, so its writers can neither
 * crash nor delay the reader, and dead slots are reaped in the copy alone. All text is terminated and
 * sanitised, and all indexes are in range. Sizes are bytes. */
#pragma once
#include "ledger/suspension.h"

/* All the slots of one process, added up. */
struct process_snapshot {
    struct process_id id;
    int32_t pid; /* as the reader would use it; 0 if it cannot see the process */
    int32_t rank, local_rank;
    uint32_t slot_index;    /* of the slot that holds most */
    uint64_t liveness_lock; /* of the same */
    uint32_t flags, engines;
    bool alive;           /* an ended process stays listed for its peak, until its slot is reused */
    bool has_cut_command; /* it is from a failure's record, which has less room */
    char command[LEDGER_COMMAND];
    uint64_t bytes[KIND_COUNT], used, peak;
    uint64_t suspended; /* what it has moved to the host */
    enum member_state member_state;
    uint64_t refusals, gpu_ns, wait_ns;
    int64_t active_at; /* as in slot_info; also 0 if it draws, since that work passes no hook */
};

/* Every process that has held memory, or been refused it, on one of these GPUs. It also works on an open
 * ledger, which the caller reaps first. Without a check, `alive` means that the process holds memory. The
 * PIDs are left 0. The caller frees the result, which is NULL for lack of memory. */
struct process_snapshot *ledger_list_processes(const struct ledger *ledger, const int *gpus, size_t gpu_count,
                                               struct liveness_check *check, size_t *count);

/* Fills in the PIDs. For processes of other PID namespaces, that takes a pass over /proc. */
void processes_find_pids(struct process_snapshot *processes, size_t count);

struct gpu_snapshot {
    struct gpu_id id;
    int number;       /* of its entry, as failures name it */
    uint64_t limit;   /* this quota's own, at most the card; or NO_LIMIT */
    bool is_closed;   /* the quota was placed on other GPUs, or is not allowed this one */
    uint32_t compute; /* its share of this GPU; 0 if it has none */
    uint64_t bytes[KIND_COUNT], used, peak;
    uint64_t reserved,
        held;           /* promised, and the unused part that is being kept; 0 once the quota has ended */
    uint64_t suspended; /* what its processes have moved to the host */
    uint64_t refusals, overruns, driver_failures, gpu_ns, wait_ns;
    int64_t active_at; /* the latest of its processes', or else the quota's start; 0 if any is unknown */
    size_t process_count;
    struct process_snapshot *processes;
};

enum {
    HOLDERS_BEFORE_DETAILS =
        LEDGER_FAILURE_HOLDERS - sizeof(struct failure_details) / sizeof(struct failure_holder)
};

/* Stored in ledgers. */
struct ledger_failure {
    _Atomic uint64_t number;        /* from 1; 0 while it is being written */
    _Atomic uint64_t granted_after; /* the largest request granted to the same slot since */
    struct failure_facts facts;
    union {
        /* The slot that failed, then the others on its GPU, then the rest. */
        struct failure_holder holders[LEDGER_FAILURE_HOLDERS];
        struct { /* older readers take the details for unused holders */
            struct failure_holder first_holders[HOLDERS_BEFORE_DETAILS];
            struct failure_details details;
        };
    };
};

/* All zeros if the record has none. */
const struct failure_details *failure_details(const struct ledger_failure *failure);

/* The last time that a process's GPU memory could not be counted. */
struct uncounted {
    int64_t at; /* 0 if the library that noted it was too old to say */
    bool was_refused;
    char reason[LEDGER_REASON];
};

struct quota_snapshot {
    char path[LEDGER_PATH], parent[LEDGER_PATH];
    uint32_t owner;
    uint64_t identity; /* of the file */
    bool is_waiting, is_placed;
    bool active;                /* some process has the ledger open */
    bool has_uncounted;         /* see ledger_note_uncounted */
    struct uncounted uncounted; /* if has_uncounted */
    bool awaits_resume;         /* by `suspend`; an enclosing quota may be held too */
    bool is_suspended;          /* all its processes are, though they may be waking */
    bool is_waking;             /* some process waits for room, or is being restored */
    struct swaps suspends, wakes;
    struct suspend_refusal suspend_refusal;
    int64_t created_at;
    int64_t run_started_at, run_ended_at; /* 0 if no `run` has */
    int wait_status;
    char command[LEDGER_RUN_COMMAND];
    struct limits limits;
    size_t gpu_count;
    struct gpu_snapshot gpus[LEDGER_GPUS]; /* sorted by index */
    size_t failure_count;
    struct ledger_failure *failures; /* the newest first; only with SNAPSHOT_FAILURES */
};

enum {
    SNAPSHOT_FAILURES = 1,
    SNAPSHOT_NO_PIDS = 2 /* skips processes_find_pids */
};

bool snapshot_read(struct quota_snapshot *snapshot, struct ledger_location location,
                   const struct ctl_file *ctl, unsigned flags, struct error *error);

/* From a descriptor, even of a deleted file. The location's path is only copied, and used in errors. */
bool snapshot_read_fd(struct quota_snapshot *snapshot, int fd, struct ledger_location location,
                      const struct ctl_file *ctl, unsigned flags, struct error *error);
void snapshot_free(struct quota_snapshot *snapshot);

/* When its last `run` started the command, or else when the ledger was made. 0 while it waits. */
int64_t snapshot_started_at(const struct quota_snapshot *snapshot);

/* The latest active_at of the GPUs that it uses. 0 if one is unknown, or if it uses none. */
int64_t snapshot_active_at(const struct quota_snapshot *snapshot);

/* The GPU with this entry number, or NULL. */
const struct gpu_snapshot *snapshot_gpu_numbered(const struct quota_snapshot *snapshot, uint32_t number);
