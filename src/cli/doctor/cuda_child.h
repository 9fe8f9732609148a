/* The CUDA program that doctor tests the library with: this same executable, started under another name. */
#pragma once
#include <sys/types.h>

#include "nvidia/cuda.h"
#include "util/error.h"

#define TEST_BLOCK (UINT64_C(8) << 20)

enum child_command {
    CHILD_DESCRIBE, /* gives CUDA_ERROR_INVALID_DEVICE for an ordinal past the last */
    CHILD_OPEN_CONTEXT,
    CHILD_ALLOCATE, /* one more block, of two at most; it needs no context */
    CHILD_FREE,     /* the blocks */
    CHILD_CLOSE_CONTEXT,
};

enum {
    CHILD_DIED = -1,
    CHILD_HAS_NO_CUDA = -2
};

struct child_reply {
    CUresult status; /* or one of the above */
    uint8_t uuid[16];
    size_t total;
};

struct cuda_child {
    pid_t pid;
    int channel, messages;
    char output[8192];
};

/* It gets this process's environment, and dies with this process. */
bool cuda_child_start(struct cuda_child *child, struct error *error);
struct child_reply cuda_child_call(const struct cuda_child *child, enum child_command command, int ordinal);
void cuda_child_stop(struct cuda_child *child);

/* The last line that it has written to stderr since the last call, or "". */
const char *cuda_child_last_message(struct cuda_child *child);
