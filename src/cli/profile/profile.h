/* `run --profile`. The library logs every charge and refund. While the command runs, the recorder notes what
 * the library cannot: when a process dies, and when a limit changes. Afterwards the two are merged into a
 * timeline, which is written as a trace or as a web page. */
#pragma once
#include <pthread.h>
#include <stdio.h>

#include "node/quotas.h"

struct recorded_event {
    int64_t at;     /* on the monotonic clock */
    bool is_limit;  /* else a process ended */
    uint32_t index; /* the GPU's number in the ledger, or the process's slot */
    uint64_t value; /* the limit, or the slot's generation */
};

struct recorder {
    struct ledger *ledger;
    int log; /* open for reading */
    int64_t started_at, polled_at;
    size_t count;
    struct recorded_event *events;

    pthread_t thread;
    bool has_thread;
    _Atomic bool should_stop;
    uint64_t limits[LEDGER_GPUS], generations[LEDGER_SLOTS];
    bool has_ended[LEDGER_SLOTS];
};

/* Before the command starts: creates the log, and turns logging on. */
bool recorder_open(struct recorder *recorder, struct ledger *ledger, struct error *error);

/* After it has started, so that the thread inherits the blocked signals. */
void recorder_start(struct recorder *recorder);
void recorder_stop(struct recorder *recorder);

/* Memory is split into series in two ways. */
enum grouping {
    BY_LIBRARY,
    BY_PROCESS,
    GROUPINGS
};

struct series_name {
    char text[128];
};

struct series_names {
    size_t count;
    struct series_name *items;
};

/* A change in memory use. Times in a timeline are nanoseconds since the command started. */
struct step {
    int64_t at, bytes;          /* a negative size is a release */
    uint32_t gpu;               /* its number in the ledger */
    uint32_t series[GROUPINGS]; /* indexes into the timeline's names */
};

/* An instant that the program has labelled. */
struct mark {
    int64_t at;
    int32_t pid, rank;
    char label[80];
};

struct timeline {
    const struct quota_list *ancestors;
    const struct quota_snapshot *quota; /* the first of those */
    const struct recorder *recorder;
    int64_t length;
    int64_t wall_start; /* the start, in nanoseconds since 1970 */
    bool has_failed;    /* the command */
    bool is_truncated;  /* the log was full before the command ended */
    struct series_names series[GROUPINGS];
    size_t step_count;
    struct step *steps; /* in order of time */
    size_t mark_count;
    struct mark *marks; /* likewise */
};

bool timeline_build(struct timeline *timeline, const struct recorder *recorder,
                    const struct quota_list *ancestors, bool has_failed, struct error *error);
void timeline_free(struct timeline *timeline);

/* These two return false if memory runs out. */
bool timeline_write_trace(FILE *out, const struct timeline *timeline);
bool timeline_write_html(FILE *out, const struct timeline *timeline);
