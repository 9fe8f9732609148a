/* A CUDA program for doctor to try the library on: this same program, started again under another name. */
#pragma once
#include <sys/types.h>

#include "nvidia/cuda.h"
#include "util/error.h"

#define PROBE_BLOCK (UINT64_C(8) << 20)

enum probe_order {
    PROBE_DESCRIBE, /* fails for an ordinal past the last */
    PROBE_OPEN_CONTEXT,
    PROBE_TAKE,    /* one more block, of two at most; it needs no context */
    PROBE_RELEASE, /* the blocks */
    PROBE_CLOSE_CONTEXT,
};

enum {
    PROBE_IS_GONE = -1,
    PROBE_HAS_NO_CUDA = -2
};

struct probe_answer {
    CUresult status; /* or one of the above */
    uint8_t uuid[16];
    size_t total;
};

struct probe {
    pid_t pid;
    int channel, messages;
};

/* It gets this process's environment, and dies with this process. */
bool probe_start(struct probe *probe, struct error *error);
struct probe_answer probe_ask(const struct probe *probe, enum probe_order order, int ordinal);
void probe_stop(struct probe *probe);

/* The last line that it has written to stderr since the last call, or "". */
struct error probe_last_words(const struct probe *probe);
