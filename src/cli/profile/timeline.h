/* Memory over time, put together from a profile's log and the recorder's sightings. Times are nanoseconds
 * since the command started. */
#pragma once
#include <stdio.h>

#include "cli/profile/recorder.h"
#include "ledger/snapshot.h"

enum grouping {
    BY_LIBRARY,
    BY_PROCESS,
    GROUPINGS
};

struct label {
    char text[128];
};

struct labels {
    size_t count;
    struct label *items;
};

struct step {
    int64_t at, bytes; /* a negative size is a release */
    uint32_t gpu;      /* its number in the ledger */
    uint32_t labels[GROUPINGS];
};

struct timeline {
    const struct quota_snapshot *quota;
    const struct recorder *recorder;
    int64_t length;
    int64_t wall_start; /* the start, in nanoseconds since 1970 */
    bool is_cut;        /* the log was full before the command ended */
    struct labels labels[GROUPINGS];
    size_t step_count;
    struct step *steps; /* in order of time */
};

bool timeline_build(struct timeline *timeline, const struct recorder *recorder,
                    const struct quota_snapshot *quota, struct error *error);
void timeline_free(struct timeline *timeline);

/* The two forms of a profile. False without memory. */
bool timeline_as_trace(FILE *out, const struct timeline *timeline);
bool timeline_as_page(FILE *out, const struct timeline *timeline);
