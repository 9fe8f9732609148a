/* The pacing thread. It starts with the first launch that is paced or timed, and nothing waits for it. */
#pragma once

void worker_start(void);
void worker_after_fork(void);
