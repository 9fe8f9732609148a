/* The overview as the rows of top: each GPU, the quotas on it, and the processes in each quota. */
#pragma once
#include "node/history.h"
#include "node/overview.h"

enum row_kind {
    ROW_GPU,
    ROW_QUOTA,
    ROW_PROCESS,
    ROW_HELD,
    ROW_UNMETERED,
    ROW_WAITER,
    ROW_HEADING,
};

/* Figures that do not apply are UINT64_MAX or NaN. */
struct row {
    enum row_kind kind;
    size_t parent; /* an index in the list, or NO_ROW */
    size_t index;
    int depth;
    char name[128], note[256];
    uint32_t user;
    uint64_t used, limit, peak, refusals;
    uint64_t scale; /* the size that fills the bar */
    double busy_percent, share_percent;
    const struct history *history;
};

#define NO_ROW SIZE_MAX

enum sort_key {
    SORT_MEMORY,
    SORT_FULLNESS,
    SORT_GPU,
    SORT_REFUSALS,
    SORT_NAME,
    SORT_KEYS
};

extern const char *const sort_names[SORT_KEYS];

struct sort_order {
    enum sort_key key;
    bool is_reversed;
};

struct rows {
    size_t count;
    struct row *items;
    const struct row **sorted; /* each row is followed by those under it */
    size_t gpus, quotas, unmetered, waiting;
};

/* Each call adds one reading to the histories. Both return false if memory runs out. */
bool rows_build(struct rows *rows, const struct overview *overview, bool with_ended);
bool rows_sort(struct rows *rows, struct sort_order order);
void rows_free(struct rows *rows);
