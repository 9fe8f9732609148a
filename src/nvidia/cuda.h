/* The part of the CUDA driver API that gpuquota uses, declared here so that no toolkit is needed. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define CUDA_LIBRARY "libcuda.so.1"

/* The oldest driver that can checkpoint a process, and the CUDA version that it reports. */
#ifdef __aarch64__
#define OLDEST_CHECKPOINT_DRIVER 595
#define OLDEST_CHECKPOINT_CUDA 13020
#else
#define OLDEST_CHECKPOINT_DRIVER 570
#define OLDEST_CHECKPOINT_CUDA 12080
#endif

typedef int CUresult;
typedef int CUdevice;
typedef unsigned long long CUdeviceptr;
typedef void *CUcontext, *CUstream, *CUevent, *CUfunction, *CUgraphExec, *CUmemoryPool;

enum {
    CUDA_SUCCESS = 0,
    CUDA_ERROR_OUT_OF_MEMORY = 2,
    CUDA_ERROR_NOT_INITIALIZED = 3,
    CUDA_ERROR_INVALID_DEVICE = 101,
    CUDA_ERROR_NOT_READY = 600,
    CUDA_ERROR_NOT_SUPPORTED = 801,

    CU_MEM_ATTACH_GLOBAL = 1,
    CU_MEM_ATTACH_HOST = 2,
    CU_MEM_ALLOCATION_TYPE_MANAGED = 2,
    CU_MEM_LOCATION_TYPE_DEVICE = 1,
    CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT = 5,
    CU_STREAM_NON_BLOCKING = 1,
    CU_STREAM_CAPTURE_MODE_RELAXED = 2,
};

#define CU_STREAM_LEGACY ((CUstream)1)
#define CU_STREAM_PER_THREAD ((CUstream)2)

typedef struct {
    unsigned grid[3], block[3], shared_bytes;
    CUstream stream;
    void *attributes;
    unsigned attribute_count;
} CUlaunchConfig;

typedef struct {
    CUfunction function;
    unsigned grid[3], block[3], shared_bytes;
    CUstream stream;
    void **values;
} CUDA_LAUNCH_PARAMS;

typedef struct {
    int type, requested_handle_types, location_type, location_id;
    uint64_t unused[2];
} CUmemAllocationProp;

typedef struct {
    int type, id;
} CUmemLocation;

/* Only cuCheckpointProcessLock has the timeout. For the others, all of it is zeros. */
typedef struct {
    unsigned timeout_ms, reserved0;
    uint64_t reserved1[7];
} CUcheckpointArgs;

/* Only its start. */
typedef struct {
    int type, handle_types;
    CUmemLocation location;
} CUmemPoolProps;

#define CUDA_FUNCTIONS(F)                                                                           \
    F(cuInit, (unsigned))                                                                           \
    F(cuDriverGetVersion, (int *))                                                                  \
    F(cuDeviceGetCount, (int *))                                                                    \
    F(cuDeviceGetAttribute, (int *, int, CUdevice))                                                 \
    F(cuDeviceGetName, (char *, int, CUdevice))                                                     \
    F(cuCheckpointProcessLock, (int, CUcheckpointArgs *))                                           \
    F(cuCheckpointProcessCheckpoint, (int, CUcheckpointArgs *))                                     \
    F(cuCheckpointProcessRestore, (int, CUcheckpointArgs *))                                        \
    F(cuCheckpointProcessUnlock, (int, CUcheckpointArgs *))                                         \
    F(cuDeviceGet, (CUdevice *, int))                                                               \
    F(cuDeviceGetUuid_v2, (uint8_t *, CUdevice))                                                    \
    F(cuDeviceTotalMem_v2, (size_t *, CUdevice))                                                    \
    F(cuDevicePrimaryCtxRetain, (CUcontext *, CUdevice))                                            \
    F(cuDevicePrimaryCtxRelease_v2, (CUdevice))                                                     \
    F(cuMemAlloc_v2, (CUdeviceptr *, size_t))                                                       \
    F(cuMemFree_v2, (CUdeviceptr))                                                                  \
    F(cuMemCreate, (unsigned long long *, size_t, const CUmemAllocationProp *, unsigned long long)) \
    F(cuMemRelease, (unsigned long long))                                                           \
    F(cuMemGetInfo_v2, (size_t *, size_t *))                                                        \
    F(cuMemFreeAsync, (CUdeviceptr, CUstream))                                                      \
    F(cuMemPoolGetAttribute, (CUmemoryPool, int, void *))                                           \
    F(cuMemPoolTrimTo, (CUmemoryPool, size_t))                                                      \
    F(cuCtxGetCurrent, (CUcontext *))                                                               \
    F(cuCtxSetCurrent, (CUcontext))                                                                 \
    F(cuCtxPushCurrent_v2, (CUcontext))                                                             \
    F(cuCtxPopCurrent_v2, (CUcontext *))                                                            \
    F(cuStreamGetCtx, (CUstream, CUcontext *))                                                      \
    F(cuCtxGetDevice, (CUdevice *))                                                                 \
    F(cuDeviceGetUuid, (uint8_t *, CUdevice))                                                       \
    F(cuDevicePrimaryCtxGetState, (CUdevice, unsigned *, int *))                                    \
    F(cuStreamCreateWithPriority, (CUstream *, unsigned, int))                                      \
    F(cuStreamSynchronize, (CUstream))                                                              \
    F(cuStreamQuery, (CUstream))                                                                    \
    F(cuStreamIsCapturing, (CUstream, int *))                                                       \
    F(cuThreadExchangeStreamCaptureMode, (int *))                                                   \
    F(cuEventCreate, (CUevent *, unsigned))                                                         \
    F(cuEventRecord, (CUevent, CUstream))                                                           \
    F(cuEventQuery, (CUevent))                                                                      \
    F(cuEventElapsedTime, (float *, CUevent, CUevent))                                              \
    F(cuFuncGetName, (const char **, CUfunction))                                                   \
    F(cuKernelGetName, (const char **, CUfunction))

/* libcuda's own functions, without our hooks. A missing one returns CUDA_ERROR_NOT_INITIALIZED. */
struct cuda {
#define F(name, parameters) CUresult(*name) parameters; // NOLINT(bugprone-macro-parentheses)
    CUDA_FUNCTIONS(F)
#undef F
};

/* For use inside a call that the program made to CUDA: it never loads the library. */
const struct cuda *cuda(void);

/* For the CLI: loads libcuda, after which cuda() can be used. If it fails, dlerror() says why. */
bool cuda_load(void);

/* The handle of libcuda, or NULL if the program has not loaded it. */
void *cuda_library(void);

/* NULL if the program has not loaded libcuda, or it has no such function. */
void *cuda_symbol(const char *name);

/* The next dlsym in the lookup order. The library sets it before anything else here is called. */
extern void *(*cuda_dlsym)(void *handle, const char *name);

/* False if the thread has no context. Under MIG this is the whole GPU's UUID. */
bool cuda_current_gpu(CUcontext *context, uint8_t uuid[16]);
