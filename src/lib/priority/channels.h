/* This process's compute channel groups, one for each CUDA context, and the driver's controls on them.
 *
 * libcuda sets the time slice of each such group when it has made it, and of no other. That request is how a
 * group becomes known. A client of MPS has none. */
#pragma once
#include "lib/runtime/runtime.h"

enum {
    GROUPS_MAX = 64 /* in a process; further contexts are left as they are */
};

struct group {
    struct gpu *gpu;
    struct handle_ref handle;
    struct rm_client rm;
    uint32_t number;
    int64_t default_slice, slice; /* the program's own, and the present one */
    bool is_disabled;
};

/* The caller keeps other threads from using the same table. */
struct groups {
    struct group all[GROUPS_MAX];
    size_t count;
};

// NOLINTBEGIN(bugprone-macro-parentheses): a declaration
#define FOR_EACH_GROUP(group, groups) \
    for (struct group *group = (groups)->all; group < (groups)->all + (groups)->count; group++)
// NOLINTEND(bugprone-macro-parentheses)

/* Notes a request for a time slice that the driver has granted. */
void groups_add(struct groups *groups, struct gpu *gpu, const struct request *request);
void groups_drop_freed(struct groups *groups);

/* These call the driver only for a change, and return false if it refuses. A slice of 0 is the default. */
bool group_set_slice(struct group *group, int64_t slice);
bool group_set_disabled(struct group *group, bool is_disabled);
