/* The pacing thread. It starts with the first launch that is paced or timed, and nothing waits for it. */
#pragma once

void ticker_start(void);
void ticker_after_fork(void);
