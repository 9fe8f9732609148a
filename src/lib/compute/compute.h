/* The compute share: measures GPU time and paces launches. This is all that the preload needs.
 *
 *   launch.c    the gate, and when to put events around a batch of launches
 *   lane.c      a thread's batches on each stream
 *   meter.c     a context's events
 *   collect.c   finished events -> times
 *   timeline.c  event times -> GPU time that was ours
 *   costs.c     GPU time -> a guess for the next launch
 *   budget.c    GPU time -> the ledgers, by way of the controller in pace.c
 *   ticker.c    the thread that probes and collects */
#pragma once
#include "lib/runtime/runtime.h"
#include "nvidia/cuda.h"

/* A scheduler's monitor that has a say in the pacing. */
struct monitor_ops {
    bool (*is_capping)(void); /* false lifts the share */
    bool (*may_launch)(void); /* asked before every launch, which waits while it is false */
    void (*report)(const struct gpu_id *gpu, unsigned percent); /* this process's use, about once a second */
};

extern const struct monitor_ops *_Atomic compute_monitor;
void compute_set_monitor(const struct monitor_ops *monitor);

/* Asked at every launch, since a share can be set on a running quota. It points at the ledger's own word
 * where that settles the matter, and otherwise at a 1. */
extern const _Atomic uint32_t *_Atomic compute_enabled_flag;

static inline bool compute_may_be_on(void)
{
    return atomic_load_explicit(atomic_load_explicit(&compute_enabled_flag, memory_order_relaxed),
                                memory_order_relaxed);
}

bool compute_is_on(void);

/* Tells launches of one kernel apart by their size. A graph has the shape 0. */
static inline uint64_t launch_shape(const unsigned grid[3], const unsigned block[3])
{
    uint64_t blocks = (uint64_t)grid[0] * grid[1] * grid[2];
    return blocks << 11 | (block[0] * block[1] * block[2] & 0x7FF);
}

struct stream_state;

/* May sleep. The stream is never 0. NULL means that the launch is none of our business. */
struct stream_state *compute_before_launch(void *code, uint64_t shape, CUstream stream);
void compute_after_launch(struct stream_state *ss, bool was_queued);

/* The stream is about to wait for another, which is not GPU time. */
void compute_before_wait(CUstream stream);

/* Around a call that may destroy a context: in between, nothing of ours touches it. */
void compute_pause(CUcontext context);
void compute_resume(CUcontext context, bool is_gone);

extern const struct module compute_module;
