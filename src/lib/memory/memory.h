/* The memory quota: follows a process's handles, charges and refunds them, and answers its questions.
 * This is all that the preload needs. These functions take the session lock themselves. */
#pragma once
#include "nvidia/rm_decode.h"

/* Carries out a decoded request, through the driver or in its place. */
void runtime_dispatch(struct request *request);

/* A memory query like this thread's last one, when nothing has changed since, gets the same answer without a
 * lock. In between the two, the caller passes it to the driver and notes the result. */
bool memory_can_repeat_answer(const struct request *request);
void memory_repeat_answer(const struct request *request);

void memory_after_fork(void);

/* What the CUDA call that this thread is in has told us, and what it should be told. */
struct call_context {
    bool is_data;   /* memory taken now is the program's, not the context's */
    uint64_t bytes; /* as the program asked for it; 0 if unknown */
    uint64_t total; /* set by a memory query: the total that it showed */
};

extern _Thread_local struct call_context call_context __attribute__((tls_model("initial-exec")));

/* The total that a GPU in use shows now, or 0 if it is not known. */
uint64_t memory_total(const uint8_t uuid[16]);
