/* Works out from a quota's views whether it ran out of memory, and why. Prints nothing. */
#pragma once
#include "cli/explain/holders.h"
#include "node/ancestors.h"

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
};

/* How the command went, as far as is known. Failures before `since` are another command's. */
struct ending {
    enum {
        ENDING_UNKNOWN,
        ENDING_GOOD,
        ENDING_BAD
    } how;
    int64_t since;
};

struct diagnosis {
    const struct quota_list *lineage;
    const struct quota_snapshot *quota;
    struct ending ending;
    enum outcome outcome;
    enum reason reason;

    const struct ledger_failure *failure; /* or NULL */
    const struct quota_snapshot *refuser; /* the quota that recorded it: this one, or an enclosing one */
    const struct gpu_snapshot *gpu;       /* of the failure, or of the fraction */
    struct holders holders;               /* at the failure, or else now */
    struct tally tally;                   /* of that GPU */
    uint64_t others;                      /* held outside the quota, if the card was full */

    /* For a job that took no more than start-up needs: what that left free, in hundredths of the total. */
    int free_hundredths; /* -1 otherwise */
};

struct ending ending_of(const struct quota_snapshot *quota);

/* False without memory. The result points into the lineage. */
bool diagnose(struct diagnosis *diagnosis, const struct quota_list *lineage, struct ending ending);
void diagnosis_free(struct diagnosis *diagnosis);

/* In warn mode: how far the GPU's use went past the limit. */
uint64_t excess_on(const struct quota_snapshot *quota, const struct gpu_snapshot *gpu);
