/* Rewrites the driver's successful answers about memory and processes. */
#pragma once
#include <stddef.h>

#include "nvidia/rm_decode.h"

/* Every total becomes this one, and no free figure exceeds this one. */
void rm_rewrite_memory(const struct request *request, uint64_t total, uint64_t free_bytes);

struct listed_process {
    int32_t pid; /* as the caller would use it */
    bool computes, draws;
    uint64_t bytes;
};

/* For the three kinds of question about processes: the answer shows these and no others. */
void rm_rewrite_processes(const struct request *request, const struct listed_process *processes,
                          size_t count);
