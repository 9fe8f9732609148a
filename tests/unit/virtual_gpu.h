/* A model of a GPU and of the host's clock, for testing the pacing code without real time.
 *
 * The linker sends clock_gettime, nanosleep, pthread_create, getenv and the table of CUDA functions here.
 * Threads and processes are real, but only the one that is earliest in virtual time runs, so every run is the
 * same. The streams of a context run in parallel, and busy contexts take time slices in turn. */
#pragma once
#include "nvidia/cuda.h"
#include "util/clock.h"

#define VIRTUAL_START (1000 * SECOND)
#define NCCL_KERNEL ((void *)0xCC1) /* the only function whose name is NCCL's */

enum {
    VIRTUAL_STREAMS = 24 /* in each context */
};

/* For the test's main thread, which lets time pass with virtual_sleep. Stopping kills the processes. */
void virtual_start(void);
void virtual_stop(void);

/* Forks a process with a context of its own, and returns the context's number. */
int virtual_spawn(void (*body)(const void *), const void *argument);

/* The host's clock, whatever the time namespace. */
int64_t virtual_now(void);
void virtual_sleep(int64_t duration);

/* Puts the calling process in a time namespace. */
void virtual_set_clock_offset(int64_t offset);

/* Starts or stops a context that is always busy and is not paced. */
void virtual_set_neighbour(bool is_busy);

/* How long the GPU has run the context's kernels. */
int64_t virtual_gpu_time(int context);

/* The most kernels that the context has had queued on one stream. */
unsigned virtual_deepest_queue(int context);

/* A hash of every CUDA call and sleep, with its time. A change that keeps it has kept every decision. */
uint64_t virtual_schedule_hash(void);

/* The driver's side of the calling process. Stream 0 is the legacy stream. */
CUcontext virtual_context(void);
CUstream virtual_stream(int number);
void virtual_launch(CUstream stream, int64_t duration);
void virtual_launch_collective(CUstream stream, int64_t duration); /* spins until all processes run theirs */
void virtual_block_stream(CUstream stream, int64_t duration);
void virtual_set_capturing(CUstream stream, bool is_capturing);
void virtual_set_slice(int64_t slice); /* 0 is the default */
void virtual_synchronize(void);
