/* Looking calls up by name, and errors by number. */
#include "cuda.h"

#include <string.h>

/* CALL(name, suffix, first CUDA version), or STREAM_CALL for those with a _ptsz form. Later versions come
 * later. */
#define ENTRY_POINTS(CALL, STREAM_CALL)                 \
    CALL(cuInit, , 2000)                                \
    CALL(cuDriverGetVersion, , 2020)                    \
    CALL(cuGetErrorName, , 6000)                        \
    CALL(cuGetErrorString, , 6000)                      \
    CALL(cuGetProcAddress, , 11030)                     \
    CALL(cuGetProcAddress, _v2, 12000)                  \
    CALL(cuGetExportTable, , 3000)                      \
    CALL(cuCheckpointProcessLock, , 12080)              \
    CALL(cuCheckpointProcessCheckpoint, , 12080)        \
    CALL(cuCheckpointProcessRestore, , 12080)           \
    CALL(cuCheckpointProcessUnlock, , 12080)            \
    CALL(cuCheckpointProcessGetState, , 12080)          \
    CALL(cuDeviceGet, , 2000)                           \
    CALL(cuDeviceGetCount, , 2000)                      \
    CALL(cuDeviceGetName, , 2000)                       \
    CALL(cuDeviceGetUuid, , 9020)                       \
    CALL(cuDeviceGetUuid, _v2, 11040)                   \
    CALL(cuDeviceGetPCIBusId, , 4010)                   \
    CALL(cuDeviceGetByPCIBusId, , 4010)                 \
    CALL(cuDeviceGetAttribute, , 2000)                  \
    CALL(cuDeviceTotalMem, _v2, 3020)                   \
    CALL(cuDeviceCanAccessPeer, , 4000)                 \
    CALL(cuDevicePrimaryCtxRetain, , 7000)              \
    CALL(cuDevicePrimaryCtxRelease, , 7000)             \
    CALL(cuDevicePrimaryCtxRelease, _v2, 11000)         \
    CALL(cuDevicePrimaryCtxReset, , 7000)               \
    CALL(cuDevicePrimaryCtxReset, _v2, 11000)           \
    CALL(cuDevicePrimaryCtxGetState, , 7000)            \
    CALL(cuDevicePrimaryCtxSetFlags, _v2, 11000)        \
    CALL(cuCtxCreate, _v2, 3020)                        \
    CALL(cuCtxCreate, _v3, 11040)                       \
    CALL(cuCtxCreate, _v4, 12050)                       \
    CALL(cuCtxDestroy, , 2000)                          \
    CALL(cuCtxDestroy, _v2, 4000)                       \
    CALL(cuCtxPushCurrent, , 2000)                      \
    CALL(cuCtxPushCurrent, _v2, 4000)                   \
    CALL(cuCtxPopCurrent, , 2000)                       \
    CALL(cuCtxPopCurrent, _v2, 4000)                    \
    CALL(cuCtxSetCurrent, , 4000)                       \
    CALL(cuCtxGetCurrent, , 4000)                       \
    CALL(cuCtxGetDevice, , 2000)                        \
    CALL(cuCtxGetDevice, _v2, 13000)                    \
    CALL(cuCtxGetId, , 12000)                           \
    CALL(cuCtxSynchronize, , 2000)                      \
    CALL(cuCtxSynchronize, _v2, 13000)                  \
    CALL(cuCtxGetStreamPriorityRange, , 5050)           \
    CALL(cuCtxEnablePeerAccess, , 4000)                 \
    CALL(cuCtxDisablePeerAccess, , 4000)                \
    CALL(cuMemAlloc, _v2, 3020)                         \
    CALL(cuMemAllocPitch, _v2, 3020)                    \
    CALL(cuMemAllocManaged, , 6000)                     \
    CALL(cuMemFree, _v2, 3020)                          \
    CALL(cuMemAllocHost, _v2, 3020)                     \
    CALL(cuMemFreeHost, , 2000)                         \
    CALL(cuMemsetD8, _v2, 3020)                         \
    CALL(cuMemcpyHtoD, _v2, 3020)                       \
    CALL(cuMemcpyDtoH, _v2, 3020)                       \
    CALL(cuMemGetInfo, _v2, 3020)                       \
    CALL(cuMemGetAddressRange, _v2, 3020)               \
    CALL(cuPointerGetAttribute, , 4000)                 \
    STREAM_CALL(cuMemAllocAsync, , 11020)               \
    STREAM_CALL(cuMemAllocFromPoolAsync, , 11020)       \
    CALL(cuMemPoolCreate, , 11020)                      \
    CALL(cuMemPoolDestroy, , 11020)                     \
    CALL(cuMemPoolTrimTo, , 11020)                      \
    CALL(cuMemPoolGetAttribute, , 11020)                \
    CALL(cuMemPoolSetAttribute, , 11020)                \
    CALL(cuMemGetDefaultMemPool, , 13000)               \
    CALL(cuMemGetMemPool, , 13000)                      \
    CALL(cuMemSetMemPool, , 13000)                      \
    STREAM_CALL(cuMemFreeAsync, , 11020)                \
    CALL(cuMemGetAllocationGranularity, , 10020)        \
    CALL(cuMemCreate, , 10020)                          \
    CALL(cuMemRelease, , 10020)                         \
    CALL(cuMemAddressReserve, , 10020)                  \
    CALL(cuMemAddressFree, , 10020)                     \
    CALL(cuMemMap, , 10020)                             \
    CALL(cuMemUnmap, , 10020)                           \
    CALL(cuMemSetAccess, , 10020)                       \
    CALL(cuMemExportToShareableHandle, , 10020)         \
    CALL(cuMemImportFromShareableHandle, , 10020)       \
    CALL(cuIpcGetMemHandle, , 4010)                     \
    CALL(cuIpcOpenMemHandle, , 4010)                    \
    CALL(cuIpcOpenMemHandle, _v2, 11000)                \
    CALL(cuIpcCloseMemHandle, , 4010)                   \
    CALL(cuModuleLoadData, , 2000)                      \
    CALL(cuModuleLoadDataEx, , 2010)                    \
    CALL(cuModuleUnload, , 2000)                        \
    CALL(cuFuncGetName, , 12030)                        \
    CALL(cuModuleGetFunction, , 2000)                   \
    CALL(cuStreamCreate, , 2000)                        \
    CALL(cuStreamCreateWithPriority, , 5050)            \
    CALL(cuStreamDestroy, , 2000)                       \
    CALL(cuStreamDestroy, _v2, 4000)                    \
    STREAM_CALL(cuStreamGetCtx, , 9020)                 \
    STREAM_CALL(cuStreamGetFlags, , 5050)               \
    STREAM_CALL(cuStreamGetPriority, , 5050)            \
    STREAM_CALL(cuStreamQuery, , 2000)                  \
    STREAM_CALL(cuStreamSynchronize, , 2000)            \
    STREAM_CALL(cuStreamWaitEvent, , 3020)              \
    STREAM_CALL(cuStreamWaitValue32, _v2, 11070)        \
    STREAM_CALL(cuStreamWaitValue64, _v2, 11070)        \
    STREAM_CALL(cuStreamBatchMemOp, _v2, 11070)         \
    STREAM_CALL(cuWaitExternalSemaphoresAsync, , 10000) \
    CALL(cuCtxWaitEvent, , 12050)                       \
    STREAM_CALL(cuStreamBeginCapture, , 10000)          \
    STREAM_CALL(cuStreamBeginCapture, _v2, 10010)       \
    STREAM_CALL(cuStreamEndCapture, , 10000)            \
    STREAM_CALL(cuStreamIsCapturing, , 10000)           \
    STREAM_CALL(cuStreamGetCaptureInfo, , 10010)        \
    CALL(cuThreadExchangeStreamCaptureMode, , 10010)    \
    CALL(cuEventCreate, , 2000)                         \
    CALL(cuEventDestroy, , 2000)                        \
    CALL(cuEventDestroy, _v2, 4000)                     \
    STREAM_CALL(cuEventRecord, , 2000)                  \
    STREAM_CALL(cuEventRecordWithFlags, , 11010)        \
    CALL(cuEventQuery, , 2000)                          \
    CALL(cuEventSynchronize, , 2000)                    \
    CALL(cuEventElapsedTime, , 2000)                    \
    CALL(cuEventElapsedTime, _v2, 12080)                \
    STREAM_CALL(cuLaunchKernel, , 4000)                 \
    STREAM_CALL(cuLaunchKernelEx, , 11060)              \
    STREAM_CALL(cuLaunchCooperativeKernel, , 9000)      \
    CALL(cuLaunchCooperativeKernelMultiDevice, , 9000)  \
    CALL(cuGraphInstantiate, _v2, 11000)                \
    CALL(cuGraphInstantiateWithFlags, , 11040)          \
    CALL(cuGraphDestroy, , 10000)                       \
    CALL(cuGraphExecDestroy, , 10000)                   \
    STREAM_CALL(cuGraphLaunch, , 10000)

/* Only the addresses are wanted here, so each symbol is declared without its type. */
#define DECLARE(name, suffix, since) EXPORT extern void entry_##name##suffix(void) __asm__(#name #suffix);
#define DECLARE_BOTH(name, suffix, since) DECLARE(name, suffix, since) DECLARE(name, suffix##_ptsz, since)
ENTRY_POINTS(DECLARE, DECLARE_BOTH)

#define ROW(name, suffix, since) {#name, since, entry_##name##suffix, entry_##name##suffix},
#define STREAM_ROW(name, suffix, since) {#name, since, entry_##name##suffix, entry_##name##suffix##_ptsz},
static const struct entry {
    const char *name;
    int since;
    void (*legacy)(void), (*per_thread)(void);
} entries[] = {ENTRY_POINTS(ROW, STREAM_ROW)};

enum {
    FLAG_PER_THREAD_STREAM = 2
};
enum search {
    FOUND,
    NO_SUCH_NAME,
    VERSION_TOO_OLD
};

API(cuGetProcAddress_v2, const char *name, void (**function)(void), int version, uint64_t flags, int *search)
{
    const struct hardware *hardware = gpusim_hardware();
    REQUIRE(name && function && flags <= FLAG_PER_THREAD_STREAM, ERROR_INVALID_VALUE);
    REQUIRE(!hardware || version <= cuda_version(hardware->version), ERROR_INVALID_VALUE);
    enum search missing = NO_SUCH_NAME;
    *function = NULL;
    for (const struct entry *entry = entries; entry < entries + COUNT_OF(entries); entry++) {
        if (strcmp(entry->name, name) != 0)
            continue;
        missing = VERSION_TOO_OLD;
        if (entry->since <= version)
            *function = flags == FLAG_PER_THREAD_STREAM ? entry->per_thread : entry->legacy;
    }
    if (search)
        *search = *function ? FOUND : (int)missing;
    return SUCCESS;
}

API(cuGetProcAddress, const char *name, void (**function)(void), int version, uint64_t flags)
{
    TRY(cuGetProcAddress_v2(name, function, version, flags, NULL));
    return *function ? SUCCESS : ERROR_NOT_FOUND;
}

static result describe_error(int error, const char **text, bool by_name)
{
#define AS_ROW(name, number, description) {number, "CUDA_ERROR_" #name, description},
    static const struct {
        int number;
        const char *name, *description;
    } errors[] = {{SUCCESS, "CUDA_SUCCESS", "no error"}, CUDA_ERRORS(AS_ROW)};
    REQUIRE(text, ERROR_INVALID_VALUE);
    *text = NULL;
    for (size_t i = 0; i < COUNT_OF(errors); i++)
        if (errors[i].number == error)
            *text = by_name ? errors[i].name : errors[i].description;
    return *text ? SUCCESS : ERROR_INVALID_VALUE;
}
VARIANT(cuGetErrorName, (int error, const char **name), describe_error(error, name, true))
VARIANT(cuGetErrorString, (int error, const char **description), describe_error(error, description, false))
