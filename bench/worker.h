/* What the benchmarks' workers share: the few calls of the CUDA driver that they use, and a clock.
 * Any failure ends the worker, with a line that names the call. */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef void *cuda_handle;

/* Member, symbol and parameters of each call. All return 0 or a CUDA error number. */
#define CUDA_CALLS(X)                                                                                     \
    X(init, "cuInit", (unsigned))                                                                         \
    X(device_name, "cuDeviceGetName", (char *, int, int))                                                 \
    X(retain_context, "cuDevicePrimaryCtxRetain", (cuda_handle *, int))                                   \
    X(set_context, "cuCtxSetCurrent", (cuda_handle))                                                      \
    X(load_module, "cuModuleLoadData", (cuda_handle *, const void *))                                     \
    X(get_function, "cuModuleGetFunction", (cuda_handle *, cuda_handle, const char *))                    \
    X(launch, "cuLaunchKernel",                                                                           \
      (cuda_handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, cuda_handle,    \
       void **, void **))                                                                                 \
    X(create_stream, "cuStreamCreate", (cuda_handle *, unsigned))                                         \
    X(wait_for_stream, "cuStreamSynchronize", (cuda_handle))                                              \
    X(allocate, "cuMemAlloc_v2", (uint64_t *, size_t))                                                    \
    X(release, "cuMemFree_v2", (uint64_t))                                                                \
    X(allocate_async, "cuMemAllocAsync", (uint64_t *, size_t, cuda_handle))                               \
    X(release_async, "cuMemFreeAsync", (uint64_t, cuda_handle))                                           \
    X(memory_info, "cuMemGetInfo_v2", (size_t *, size_t *))                                               \
    X(create_event, "cuEventCreate", (cuda_handle *, unsigned))                                           \
    X(record_event, "cuEventRecord", (cuda_handle, cuda_handle))                                          \
    X(wait_for_event, "cuEventSynchronize", (cuda_handle))                                                \
    X(time_between, "cuEventElapsedTime", (float *, cuda_handle, cuda_handle))                            \
    X(begin_capture, "cuStreamBeginCapture_v2", (cuda_handle, int))                                       \
    X(end_capture, "cuStreamEndCapture", (cuda_handle, cuda_handle *))                                    \
    X(instantiate_graph, "cuGraphInstantiateWithFlags", (cuda_handle *, cuda_handle, unsigned long long)) \
    X(launch_graph, "cuGraphLaunch", (cuda_handle, cuda_handle))

struct cuda_calls {
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define DECLARE(member, symbol, parameters) int(*member) parameters;
    CUDA_CALLS(DECLARE)
#undef DECLARE
};

extern struct cuda_calls cuda;

#define CUDA_ABSENT (-1)
#define CUDA(member, ...) check_cuda(cuda.member ? cuda.member(__VA_ARGS__) : CUDA_ABSENT, #member)

void check_cuda(int result, const char *call);
_Noreturn void fail(const char *cause);

/* Loads the driver and makes the first GPU's primary context current. */
void open_gpu(void);
cuda_handle create_stream(void);

/* The kernel "spin" does as many steps of dependent arithmetic as its one u64 parameter says. That is a
 * fixed amount of work: unlike a wait on the clock, it makes no progress while a neighbour has the GPU. */
cuda_handle load_spin_kernel(void);
void launch_spin(cuda_handle kernel, cuda_handle stream, uint64_t steps);

/* Seconds on CLOCK_MONOTONIC, which the scripts read too. */
double now(void);
