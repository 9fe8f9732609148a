/* GPU time. Channel groups that have work share a GPU round-robin. Nothing runs in the background: whoever
 * looks at a GPU first plays its schedule forward to the present. */
#pragma once

#include "objects.h"

enum {
    DEFAULT_SLICE_US = 2000,
    SAMPLE_WINDOW_NS = 200000000
};

void scheduler_catch_up(uint32_t gpu);
/* For a channel or a mark that is being removed. */
void scheduler_forget(struct txn *txn, uint32_t index);
/* How long a channel ran in a sampling window; only the latest two in which it ran are kept. */
uint32_t busy_in_window(const struct object *channel, uint64_t window);
