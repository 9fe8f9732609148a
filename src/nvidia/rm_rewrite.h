/* Rewrites the driver's successful answers about memory and processes. */
#pragma once
#include <stddef.h>

#include "nvidia/rm_decode.h"

/* Adds `held` to every free figure in the answer, and then caps those and every total. Returns the free bytes
 * that it then shows, or 0. */
uint64_t rm_rewrite_memory(const struct request *request, uint64_t total, uint64_t free_bytes, uint64_t held);

struct listed_process {
    int32_t pid; /* in the caller's PID namespace */
    bool computes, draws;
    uint64_t bytes;
};

/* Makes the answer to a process list, memory or utilisation query show only these processes. */
void rm_rewrite_processes(const struct request *request, const struct listed_process *processes,
                          size_t count);
