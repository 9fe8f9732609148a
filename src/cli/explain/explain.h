/* Why a quota ran out of memory, and what to do.
 *
 *   select.c      which quota `explain` is about
 *   diagnosis.c   whether it ran out of memory, and at which failure
 *   causes.c      why
 *   holders.c     which of its processes held the memory
 *   neighbours.c  who else did, and what can be done about them now
 *   advice.c      the cause and the fix in words
 *   print.c       all of that as text
 *   json.c        and as JSON */
#pragma once
#include <stdio.h>
#include <string.h>

#include "cli/output/json.h"
#include "node/quotas.h"
#include "quota/paths.h"

/* One process on one GPU. */
struct holder {
    struct process_snapshot process; /* its id is zeros for shared memory that no process is known to hold */
    const struct gpu_snapshot *gpu;
    const struct gpu_snapshot *home; /* if this is stray memory on another rank's GPU: this rank's own GPU */
    bool asked;                      /* its request failed */
    bool is_outside;                 /* of the quota, in the enclosing one that was full */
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
    size_t processes, with_context, strays;
    size_t ranks; /* different ones, without the strays */
    uint64_t context, largest_context, stray, stray_context;
    uint64_t of_other_ranks; /* than the one whose request failed, without the strays */
};

/* These three return false if memory runs out. */
bool holders_at_failure(struct holders *holders, const struct quota_snapshot *quota,
                        const struct ledger_failure *failure);
bool holders_now(struct holders *holders, const struct quota_snapshot *quota);
bool holders_at_peak(struct holders *holders, const struct quota_snapshot *quota); /* each at its own */

bool failure_lists_process(const struct ledger_failure *failure, const struct process_id *process);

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
    REASON_RANKS_SHARE_GPU,
    REASON_UNEVEN_RANKS,
    REASON_STEADY_GROWTH,
    REASON_FREE_FRACTION,
    REASON_CANNOT_COUNT,
    REASON_GPU_CLOSED,
    REASON_GPU_NOT_ALLOWED,
    REASON_TOTAL_FULL,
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

    /* From this quota's own record of the failure; all zeros without one. */
    const struct failure_details *details;
    size_t neighbour_count; /* those of its neighbours that are not in the quota */
    struct failure_neighbour neighbours[LEDGER_FAILURE_NEIGHBOURS];

    const struct holder *largest_rank; /* for REASON_UNEVEN_RANKS, */
    uint64_t peer_peak;                /* with the most that any other rank has held on a GPU */

    /* If the job ended right after start-up: the part of the total that was free then. Else -1. */
    int free_hundredths;
};

struct run_result run_result_of(const struct quota_snapshot *quota);

/* Returns false if memory runs out. The diagnosis points into the list. */
bool diagnose(struct diagnosis *diagnosis, const struct quota_list *ancestors, struct run_result result);
void diagnosis_free(struct diagnosis *diagnosis);

/* For a diagnosis that has its failure, holders and details. */
enum reason find_reason(struct diagnosis *diagnosis);

/* Whether several ranks were on the failure's GPU while another was idle. */
bool ranks_share_gpu(const struct diagnosis *diagnosis);

/* The slot flags of a process, on all GPUs. */
uint32_t process_flags(const struct quota_snapshot *quota, const struct process_id *process);

/* A process that a quota nested in this one refused, and that did not exit with 0; or NULL. */
const struct process_snapshot *refused_inside(const struct quota_snapshot *quota);

/* In warn mode: how far the use of the GPU went past the limit. */
uint64_t excess_on(const struct quota_snapshot *quota, const struct gpu_snapshot *gpu);

enum {
    PARAGRAPH_MAX = 1000,
    PAGE_WIDTH = 100
};

#define APPEND(paragraph, ...) str_append(paragraph, PARAGRAPH_MAX, __VA_ARGS__)
#define SIZE(bytes) size_text(bytes).text

/* The PID as the reader would use it, or 0 if it cannot see the process's namespace. */
int32_t visible_pid(const struct process_id *process);

/* False also if the reader cannot tell. */
bool is_still_running(const struct process_id *process);

/* "" if it is unknown, or there is none. */
struct short_text neighbour_user(const struct failure_neighbour *neighbour);
struct quota_name neighbour_quota(const struct failure_neighbour *neighbour);

/* Appends such as "alice's PID 12 (python a.py)". */
void describe_neighbour(char *text, const struct failure_neighbour *neighbour);

/* What the reader can do about it now: sentences, the last of which may end in a colon and a command. "" if
 * it has ended. The ancestors may be NULL. */
void neighbour_action(char action[PARAGRAPH_MAX], const struct failure_neighbour *neighbour,
                      const struct quota_list *ancestors);

/* If a process of these quotas has ended and one that it forked keeps its memory: that one's PID. Else 0. */
int32_t find_forked_holder(const struct quota_list *ancestors, const struct process_id *process);

/* A diagnosis in words. A paragraph is empty if there is nothing to say. */
struct advice {
    char event[PARAGRAPH_MAX], cause[PARAGRAPH_MAX], fix[PARAGRAPH_MAX], note[PARAGRAPH_MAX];
};

void advise(struct advice *advice, const struct diagnosis *diagnosis);

/* Prints the short form on stderr, if the job ran out of memory. */
void advise_briefly(const struct diagnosis *diagnosis);

struct page {
    FILE *out;
    int width;
    bool is_live; /* it is read at once, so it may tell of the queue and of who is still running */
};

void print_explanation(const struct page *page, const struct diagnosis *diagnosis,
                       const struct advice *advice);
void print_paragraph(const struct page *page, const char *label, const char *text);

/* What can be done now about the neighbours at a failure. The ancestors may be NULL. */
void print_actions(const struct page *page, const struct failure_neighbour *neighbours, size_t count,
                   const struct quota_list *ancestors);

/* The members of `explain --json`. */
void json_explanation(struct json *json, const struct diagnosis *diagnosis, const struct advice *advice);
const char *outcome_name(enum outcome outcome);
const char *reason_name(enum reason reason); /* NULL for none */

/* A failure that is older does not decide what `explain` is about. */
#define RECENT (3600 * SECOND)

enum selection_result {
    SELECTED,
    SELECTED_BY_DEFAULT, /* none was named, and none has a recent failure */
    SELECTION_EMPTY,
    SELECTION_FAILED,
};

/* The argument is a quota's name, a ledger's path, a directory that holds ledgers, or NULL. If several quotas
 * fit, it takes the one with the most serious recent failure. The last two results come with an error. */
enum selection_result select_quota(const char *argument, char path[LEDGER_PATH], struct error *error);
