/* Every CUDA function that gpuquota stands in front of, declared once:
 *
 *     HOOK(name, (parameters), (arguments), when, policy, details...)
 *
 * When the condition holds, the hook evaluates policy(the plain call to the driver, details...); otherwise it
 * jumps straight on. hooks.c has the policies.
 * The exports, the lookup by name and the answers of cuGetProcAddress all derive from this table. */
#pragma once

// NOLINTBEGIN(bugprone-macro-parentheses): parameter lists
// clang-format off
#define LAUNCH_PARAMETERS \
    CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, \
    unsigned block_y, unsigned block_z, unsigned shared, CUstream stream, void **values
#define LAUNCH_ARGUMENTS function, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared, stream, values
#define LAUNCH_SHAPE launch_shape((unsigned[]){grid_x, grid_y, grid_z}, (unsigned[]){block_x, block_y, block_z})

/* Each of these comes twice: in the second form, stream 0 is the thread's own. */
#define STREAM_HOOKS(HOOK, form, stream_0) \
    HOOK(cuMemAllocAsync##form, (CUdeviceptr *address, size_t bytes, CUstream stream), \
         (address, bytes, stream), ALWAYS, AS_DATA, bytes) \
    HOOK(cuMemAllocFromPoolAsync##form, (CUdeviceptr *address, size_t bytes, void *pool, CUstream stream), \
         (address, bytes, pool, stream), ALWAYS, AS_DATA, bytes) \
    HOOK(cuMemFreeAsync##form, (CUdeviceptr address, CUstream stream), (address, stream), \
         IF_MANAGED, FREEING, address) \
    HOOK(cuLaunchKernel##form, (LAUNCH_PARAMETERS, void **extra), (LAUNCH_ARGUMENTS, extra), \
         IF_TIMED, PACED, function, LAUNCH_SHAPE, stream ? stream : (stream_0)) \
    HOOK(cuLaunchCooperativeKernel##form, (LAUNCH_PARAMETERS), (LAUNCH_ARGUMENTS), \
         IF_TIMED, PACED, function, LAUNCH_SHAPE, stream ? stream : (stream_0)) \
    HOOK(cuLaunchKernelEx##form, \
         (const CUlaunchConfig *config, CUfunction function, void **values, void **extra), \
         (config, function, values, extra), \
         IF_TIMED, PACED_BY_CONFIG, function, config, stream_0) \
    HOOK(cuStreamWaitEvent##form, (CUstream stream, CUevent event, unsigned flags), (stream, event, flags), \
         IF_TIMED, WAITING, stream ? stream : (stream_0)) \
    HOOK(cuGraphLaunch##form, (CUgraphExec graph, CUstream stream), (graph, stream), \
         IF_TIMED, PACED, graph, 0, stream ? stream : (stream_0))

#define CUDA_HOOKS(HOOK) \
    STREAM_HOOKS(HOOK, , CU_STREAM_LEGACY) \
    STREAM_HOOKS(HOOK, _ptsz, CU_STREAM_PER_THREAD) \
    HOOK(cuLaunch, (CUfunction function), (function), IF_TIMED, PACED, function, 0, CU_STREAM_LEGACY) \
    HOOK(cuLaunchGrid, (CUfunction function, int x, int y), (function, x, y), \
         IF_TIMED, PACED, function, (uint64_t)x * y, CU_STREAM_LEGACY) \
    HOOK(cuLaunchGridAsync, (CUfunction function, int x, int y, CUstream stream), (function, x, y, stream), \
         IF_TIMED, PACED, function, (uint64_t)x * y, stream ? stream : CU_STREAM_LEGACY) \
    \
    HOOK(cuMemAlloc_v2, (CUdeviceptr *address, size_t bytes), (address, bytes), ALWAYS, AS_DATA, bytes) \
    HOOK(cuMemAllocPitch_v2, \
         (CUdeviceptr *address, size_t *pitch, size_t width, size_t height, unsigned element), \
         (address, pitch, width, height, element), ALWAYS, AS_DATA, 0) \
    HOOK(cuMemCreate, (void *handle, size_t bytes, const void *properties, unsigned long long flags), \
         (handle, bytes, properties, flags), ALWAYS, AS_DATA, bytes) \
    HOOK(cuArrayCreate_v2, (void *array, const void *shape), (array, shape), ALWAYS, AS_DATA, 0) \
    HOOK(cuArray3DCreate_v2, (void *array, const void *shape), (array, shape), ALWAYS, AS_DATA, 0) \
    HOOK(cuMipmappedArrayCreate, (void *array, const void *shape, unsigned levels), (array, shape, levels), \
         ALWAYS, AS_DATA, 0) \
    HOOK(cuMemAllocManaged, (CUdeviceptr *address, size_t bytes, unsigned flags), (address, bytes, flags), \
         ALWAYS, LEFT_TO, managed_allocate, address, bytes, flags) \
    HOOK(cuMemFree_v2, (CUdeviceptr address), (address), IF_MANAGED, FREEING, address) \
    \
    HOOK(cuMemGetInfo_v2, (size_t *free_bytes, size_t *total), (free_bytes, total), \
         ALWAYS, QUERYING, total) \
    HOOK(cuDeviceTotalMem_v2, (size_t *total, CUdevice device), (total, device), \
         ALWAYS, show_device_total, total, device) \
    \
    HOOK(cuDevicePrimaryCtxRetain, (CUcontext *context, CUdevice device), (context, device), \
         ALWAYS, LEFT_TO, retain_primary, context, device) \
    HOOK(cuDevicePrimaryCtxRelease, (CUdevice device), (device), ALWAYS, LEFT_TO, end_primary, device) \
    HOOK(cuDevicePrimaryCtxRelease_v2, (CUdevice device), (device), ALWAYS, LEFT_TO, end_primary, device) \
    HOOK(cuDevicePrimaryCtxReset, (CUdevice device), (device), ALWAYS, LEFT_TO, end_primary, device) \
    HOOK(cuDevicePrimaryCtxReset_v2, (CUdevice device), (device), ALWAYS, LEFT_TO, end_primary, device) \
    HOOK(cuCtxDestroy, (CUcontext context), (context), ALWAYS, LEFT_TO, end_context, context) \
    HOOK(cuCtxDestroy_v2, (CUcontext context), (context), ALWAYS, LEFT_TO, end_context, context) \
    HOOK(cuCtxDetach, (CUcontext context), (context), ALWAYS, LEFT_TO, end_context, context) \
    HOOK(cuGreenCtxDestroy, (CUcontext context), (context), ALWAYS, LEFT_TO, end_green_context, context) \
    \
    HOOK(cuGetProcAddress, (const char *name, void **function, int version, uint64_t flags), \
         (name, function, version, flags), ALWAYS, swap_function, function) \
    HOOK(cuGetProcAddress_v2, \
         (const char *name, void **function, int version, uint64_t flags, void *status), \
         (name, function, version, flags, status), ALWAYS, swap_function, function)
// clang-format on
// NOLINTEND(bugprone-macro-parentheses)
