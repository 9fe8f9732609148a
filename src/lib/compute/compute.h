/* The compute share: times GPU work and paces launches. This is the module's only public header, and
 * docs/design.md explains the method.
 *
 *   launch.c        the path of a launch: run detection, sampling and batching
 *   throttle.c      where a launch sleeps
 *   stream_state.c  each thread's state for each stream
 *   event_timer.c   times a context's batches with CUDA events
 *   contention.c    removes overlap and neighbours' time slices from those times
 *   estimate.c      the expected duration of each kernel
 *   tokens.c        the process's cache of GPU time, booked from ledger/rate_limit.h
 *   tick.c          the background work: polling events and sending probes */
#pragma once
#include "lib/runtime/runtime.h"
#include "nvidia/cuda.h"

/* The callbacks by which HAMi's monitor takes part in pacing. */
struct monitor_ops {
    bool (*is_capping)(void);                                   /* false lifts the share */
    bool (*may_launch)(void);                                   /* launches sleep while it is false */
    void (*report)(const struct gpu_id *gpu, unsigned percent); /* this process's use, about once a second */
};

extern const struct monitor_ops *_Atomic compute_monitor;
void compute_set_monitor(const struct monitor_ops *monitor);

/* Read at every launch, because a share can be set on a running quota. It points at the ledger's timing flag
 * if that alone decides, and otherwise at a constant 1. */
extern const _Atomic uint32_t *_Atomic compute_enabled_flag;

static inline bool compute_may_be_on(void)
{
    return atomic_load_explicit(atomic_load_explicit(&compute_enabled_flag, memory_order_relaxed),
                                memory_order_relaxed);
}

bool compute_is_on(void);

/* For lib/priority. None of these calls CUDA or waits. */
void compute_require_timing(bool is_required); /* even if no quota asks for it */
bool compute_is_busy(const struct gpu *gpu);   /* timed work is queued there, or was launched a moment ago */
bool compute_sees_neighbour(const struct gpu *gpu);
void compute_set_ceiling(const struct gpu *gpu, uint32_t share); /* on the innermost share; 0 lifts it */

/* The time slice with which a share is reached beside the present neighbours, and the one that the contexts
 * have. 0 is the driver's default. */
int64_t compute_slice_for_share(const struct gpu *gpu);
void compute_note_slice(const struct gpu *gpu, int64_t slice);

/* Distinguishes launches of one kernel by their size. A graph has the shape 0. */
static inline uint64_t launch_shape(const unsigned grid[3], const unsigned block[3])
{
    uint64_t blocks = (uint64_t)grid[0] * grid[1] * grid[2];
    return blocks << 11 | (block[0] * block[1] * block[2] & 0x7FF);
}

struct stream_state;

/* May sleep. The stream is never 0. If this returns NULL, compute_after_launch must not be called. */
struct stream_state *compute_before_launch(void *code, uint64_t shape, CUstream stream);
void compute_after_launch(struct stream_state *ss, bool was_queued);

/* A stream, or every stream of some context, is about to wait. That is not GPU time. */
#define EVERY_STREAM NULL
void compute_before_wait(CUstream stream);

/* These enclose a call that may destroy a context. Between them, the module does not use the context. */
void compute_before_destroy(CUcontext context);
void compute_after_destroy(CUcontext context, bool is_gone);

extern const struct module compute_module;
