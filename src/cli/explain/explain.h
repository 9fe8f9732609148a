/* Works out whether a quota ran out of memory and why (diagnosis.c), who held the memory (holders.c), what to
 * tell the user (advice.c), and which quota `explain` is about (select.c). */
#pragma once
#include "node/quotas.h"

/* One process on one GPU. */
struct holder {
    struct process_snapshot process; /* its id is zeros for shared memory that no process is known to hold */
    const struct gpu_snapshot *gpu;
    const struct gpu_snapshot *home; /* if this is stray memory on another rank's GPU: this rank's own GPU */
    bool asked;                      /* its request failed */
};

/* In the reader's PID namespace if the process is visible there, else in its own. */
static inline int32_t holder_pid(const struct holder *holder)
{
    return holder->process.pid ? holder->process.pid : holder->process.id.pid;
}

static inline int32_t holder_rank(const struct holder *holder)
{
    return rank_of(holder->process.rank, holder->process.local_rank);
}

/* Ordered by GPU, then the largest first. The items point into the snapshot. */
struct holders {
    size_t count, left_out;
    struct holder *items;
};

struct holder_totals {
    size_t processes, with_context, strays, ranks;
    uint64_t context, largest_context, stray, stray_context;
};

/* These two return false if memory runs out. */
bool holders_at_failure(struct holders *holders, const struct quota_snapshot *quota,
                        const struct ledger_failure *failure);
bool holders_now(struct holders *holders, const struct quota_snapshot *quota);

struct holder_totals holders_sum(const struct holders *holders, const struct gpu_snapshot *gpu);

/* From the least serious to the most. */
enum outcome {
    OUTCOME_HEALTHY,
    OUTCOME_RECOVERED,
    OUTCOME_OVER_LIMIT, /* in warn mode */
    OUTCOME_OUT_OF_MEMORY,
};

enum reason {
    REASON_NONE,
    REASON_QUOTA_FULL,
    REASON_CARD_FULL,
    REASON_CARD_TOO_SMALL,
    REASON_DRIVER_LIMIT,
    REASON_QUOTA_BELOW_CONTEXT,
    REASON_MANY_CONTEXTS,
    REASON_STRAY_RANKS,
    REASON_FREE_FRACTION,
    REASON_CANNOT_COUNT,
    REASON_GPU_CLOSED,
    REASON_RECORD_LOST, /* later failures have overwritten it */
};

/* How the command under `run` ended. Failures before `since` belong to an earlier command. */
struct run_result {
    enum {
        RUN_UNKNOWN,
        RUN_SUCCEEDED,
        RUN_FAILED
    } how;
    int64_t since;
};

struct diagnosis {
    const struct quota_list *ancestors;
    const struct quota_snapshot *quota;
    struct run_result result;
    enum outcome outcome;
    enum reason reason;

    const struct ledger_failure *failure;        /* or NULL */
    const struct quota_snapshot *refusing_quota; /* which recorded it: this one, or an enclosing one */
    const struct process_snapshot *process;      /* for REASON_RECORD_LOST, if it is known */
    const struct gpu_snapshot *gpu;              /* of the failure, or of free_hundredths */
    struct holders holders;                      /* at the failure, or else now */
    struct holder_totals totals;                 /* of that GPU */
    uint64_t others;                             /* held outside the quota, if the card was full */

    /* If the job ended right after start-up: the part of the total that was free then. Else -1. */
    int free_hundredths;
};

struct run_result run_result_of(const struct quota_snapshot *quota);

/* Returns false if memory runs out. The diagnosis points into the list. */
bool diagnose(struct diagnosis *diagnosis, const struct quota_list *ancestors, struct run_result result);
void diagnosis_free(struct diagnosis *diagnosis);

/* A process that a quota nested in this one refused, and that did not exit with 0; or NULL. */
const struct process_snapshot *refused_inside(const struct quota_snapshot *quota);

/* In warn mode: how far the use of the GPU went past the limit. */
uint64_t excess_on(const struct quota_snapshot *quota, const struct gpu_snapshot *gpu);

enum {
    PARAGRAPH_MAX = 700
};

/* A diagnosis in words. A paragraph is empty if there is nothing to say. */
struct advice {
    char event[PARAGRAPH_MAX], cause[PARAGRAPH_MAX], fix[PARAGRAPH_MAX], note[PARAGRAPH_MAX];
};

void advise(struct advice *advice, const struct diagnosis *diagnosis);

/* Prints the short form on stderr, if the job ran out of memory. */
void advise_briefly(const struct diagnosis *diagnosis);

/* The argument is a quota's name, a ledger's path, a directory that holds ledgers, or NULL. If several quotas
 * fit, it takes the one with the most serious recent failure. */
bool select_quota(const char *argument, char path[LEDGER_PATH], struct error *error);
