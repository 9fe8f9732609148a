/* The overview as the rows of top: each GPU, the quotas on it, and the processes in each quota. */
#pragma once
#include "node/history.h"
#include "node/overview.h"

enum row_kind {
    ROW_GPU,
    ROW_QUOTA,
    ROW_PROCESS,
    ROW_UNMETERED,
    ROW_WAITER,
    ROW_HEADING,
};

enum row_state {
    ROW_STATELESS,
    ROW_RUNNING,
    ROW_IDLE,
    ROW_STOPPED,
    ROW_WAITING,
    ROW_SUSPENDED,
    ROW_WAKING,
    ROW_ENDED,
};

/* Figures that do not apply are UINT64_MAX or NaN, and times are -1. */
struct row {
    enum row_kind kind;
    size_t parent; /* an index in the list, or NO_ROW */
    size_t index;
    uint64_t key; /* the same in every reading, and not that of a later job with the same name or PID */
    int depth;
    char name[128];
    char short_name[24]; /* for a narrow terminal, or "" */
    char remark[96];     /* in place of the figures that it lacks */
    char notes[192];     /* each in parentheses, and followed by a space */
    char *command;       /* never NULL; a GPU's model */
    uint64_t program;    /* see command_program */
    const char *ledger;  /* of its quota, or NULL if the caller cannot read that */
    int32_t pid;         /* 0 if it is not visible. A quota has its only process's, or else its `run`'s. */
    uint32_t user;
    enum row_state state;
    int priority;     /* -1, 0 or 1 */
    bool has_trouble; /* which the notes describe */
    int64_t age, idle;
    uint64_t used, limit, peak, refusals;
    uint64_t reserved, held;
    struct swaps suspends, wakes;
    uint64_t scale; /* the size that fills the bar */
    double busy_percent, share_percent;
    const struct history *history;
};

#define NO_ROW SIZE_MAX

struct rows {
    size_t count;
    struct row *items; /* each row is followed by those under it */
    size_t gpus, quotas, unmetered, waiting;
    size_t shown_count;
    const struct row **shown; /* see order.h */
};

/* Each call adds one reading to the histories. False if memory runs out. */
bool rows_build(struct rows *rows, const struct overview *overview, bool with_ended);
void rows_free(struct rows *rows);

/* The GPU or heading that the row is under, or else the row itself. */
const struct row *row_root(const struct rows *rows, const struct row *row);
const char *row_state_word(const struct row *row);
const char *row_priority_note(const struct row *row);
