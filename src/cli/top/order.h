/* Which of top's rows are shown, and in what order. */
#pragma once
#include "cli/top/rows.h"

enum sort_key {
    SORT_MEMORY,
    SORT_FULLNESS,
    SORT_GPU,
    SORT_REFUSALS,
    SORT_NAME,
    SORT_IDLE,
    SORT_AGE,
    SORT_KEYS
};

extern const char *const sort_names[SORT_KEYS];

struct sort_order {
    enum sort_key key;
    bool is_reversed;
};

bool row_matches(const struct row *row, const char *filter);

/* Lists in rows->shown those that match, with all above and under them. False if memory runs out. */
bool rows_arrange(struct rows *rows, struct sort_order order, const char *filter);
