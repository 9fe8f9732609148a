/* Where a launch waits: for its turn, for the GPU to catch up, or for a scheduler's leave. */
#pragma once
#include "lib/compute/stream_state.h"

/* Returns once the lane's launch is paid for. Before any sleep it closes the open batch. */
void throttle_launch(struct stream_state *ss, bool is_held);
