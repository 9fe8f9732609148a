/* Managed memory pools, from CUDA 13. As with other managed memory, no request to the kernel driver gives a
 * size. A pool is charged its reserved size, which includes the freed memory that it keeps. That size rises
 * at an allocation, and falls at a synchronisation or a trim. */
#include <stdlib.h>
#include <string.h>

#include "lib/memory/allocation.h"
#include "util/clock.h"
#include "util/math.h"

#define POOL_GROWTH (32 * MIB) /* libcuda's unit */

struct pool {
    struct pool *next;
    CUmemoryPool handle;
    int device;          /* where it prefers to be, or -1 */
    unsigned references; /* one for the handle, and one for each pointer and call that uses it */
    unsigned
        readers; /* threads that are asking libcuda about the handle, which must not be destroyed meanwhile */
    unsigned growing;    /* allocations in progress */
    uint64_t generation; /* rises with each allocation */
    bool is_destroyed;
    uint64_t used;
    struct allocation *charge; /* NULL until the first allocation, which decides the GPU */
};

_Atomic size_t managed_pool_count;

static struct pool *pools;

/* ---- Locked */

static struct pool *find_pool(CUmemoryPool handle)
{
    struct pool *pool = pools;
    while (pool && (pool->handle != handle || pool->is_destroyed))
        pool = pool->next;
    return pool;
}

static uint64_t charged(const struct pool *pool)
{
    return pool->charge ? pool->charge->bytes : 0;
}

/* A destroyed pool keeps all of its pages until its last pointer is freed. */
void pool_release(struct pool *pool, uint64_t bytes)
{
    pool->used -= bytes;
    if (--pool->references > 0)
        return;
    struct pool **link = &pools;
    while (*link != pool)
        link = &(*link)->next;
    *link = pool->next;
    managed_pool_count--;
    if (pool->charge)
        allocation_release(pool->charge, managed_fd(pool->charge));
    free(pool);
}

static void shrink_charge(struct pool *pool, uint64_t bytes)
{
    struct error unused;
    const struct account *account = pool->charge->account;
    int fd = managed_fd(pool->charge);
    struct allocation *part = bytes < charged(pool)
                                  ? allocation_new(account->client, account->gpu, fd, KIND_MANAGED, &unused)
                                  : NULL;
    if (!part)
        return;
    part->bytes = charged(pool) - bytes;
    pool->charge->bytes = bytes;
    allocation_release(part, fd);
}

/* Takes over the caller's reference to a committed allocation. */
static void grow_charge(struct pool *pool, struct allocation *more)
{
    if (!pool->charge) {
        pool->charge = more;
        return;
    }
    if (more->account != pool->charge->account)
        return; /* two first allocations raced on different GPUs; staying charged is the safe side */
    pool->charge->bytes += more->bytes;
    more->bytes = 0;
    allocation_release(more, managed_fd(more));
}

/* ---- Unlocked */

/* In any other mode, asking would invalidate every stream capture that is in progress. */
static bool read_reserved(CUmemoryPool handle, uint64_t *bytes)
{
    int mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    cuda()->cuThreadExchangeStreamCaptureMode(&mode);
    CUresult result = cuda()->cuMemPoolGetAttribute(handle, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, bytes);
    cuda()->cuThreadExchangeStreamCaptureMode(&mode);
    return result == CUDA_SUCCESS;
}

void pools_refund_released(void)
{
    struct caller_state caller = runtime_enter();
    runtime_lock();
    for (struct pool *pool = pools, *next; pool; pool = next) {
        next = pool->next;
        if (pool->is_destroyed || pool->growing || charged(pool) <= round_up(pool->used, POOL_GROWTH))
            continue;
        uint64_t generation = pool->generation, reserved;
        pool->readers++;
        runtime_unlock();
        bool is_known = read_reserved(pool->handle, &reserved);
        runtime_lock();
        pool->readers--;
        if (is_known && pool->generation == generation)
            shrink_charge(pool, round_up(max_u64(reserved, pool->used), LEDGER_PAGE));
        next = pool->next;
    }
    runtime_unlock();
    runtime_leave(caller);
}

CUresult pool_note(CUresult result, const CUmemoryPool *handle, const CUmemLocation *location, int type)
{
    if (result != CUDA_SUCCESS || type != CU_MEM_ALLOCATION_TYPE_MANAGED)
        return result;
    struct caller_state caller = runtime_enter();
    runtime_lock();
    struct pool *pool = find_pool(*handle);
    if (!pool && (pool = malloc(sizeof *pool))) {
        int device = location && location->type == CU_MEM_LOCATION_TYPE_DEVICE ? location->id : -1;
        *pool = (struct pool){.next = pools, .handle = *handle, .device = device, .references = 1};
        pools = pool;
        managed_pool_count++;
    }
    runtime_unlock();
    runtime_leave(caller);
    return pool ? result : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult pool_destroy(CUresult (*destroy)(CUmemoryPool), CUmemoryPool handle)
{
    struct caller_state caller = runtime_enter();
    runtime_lock();
    struct pool *pool = find_pool(handle);
    if (pool)
        pool->is_destroyed = true;
    while (pool && pool->readers) {
        runtime_unlock();
        sleep_ns(MICROSECOND);
        runtime_lock();
    }
    runtime_unlock();
    CUresult result = destroy(handle);
    runtime_lock();
    if (pool && result == CUDA_SUCCESS)
        pool_release(pool, 0);
    else if (pool)
        pool->is_destroyed = false; /* a default pool cannot be destroyed */
    runtime_unlock();
    runtime_leave(caller);
    return result;
}

/* A pool that prefers no GPU is charged to that of the stream, which may be used without a current context.
 */
static bool find_gpu(const struct pool *pool, CUstream stream, uint8_t uuid[16])
{
    CUcontext context;
    if (pool->device >= 0)
        return cuda()->cuDeviceGetUuid(uuid, pool->device) == CUDA_SUCCESS;
    if (cuda()->cuStreamGetCtx(stream, &context) != CUDA_SUCCESS ||
        cuda()->cuCtxPushCurrent_v2(context) != CUDA_SUCCESS)
        return false;
    bool is_found = cuda_current_gpu(&context, uuid);
    cuda()->cuCtxPopCurrent_v2(&context);
    return is_found;
}

/* Raises the pending charge in *more until it and the pool's own charge come to this size. */
static enum admission charge_up_to(struct pool *pool, struct allocation **more, const uint8_t uuid[16],
                                   uint64_t size)
{
    runtime_lock();
    uint64_t lacking = saturating_sub(size, charged(pool));
    runtime_unlock();
    return lacking ? managed_charge(more, uuid, lacking) : ADMITTED;
}

/* The pool grew by more than was charged beforehand, because its free memory was fragmented or still in use.
 */
static void undo_allocation(CUmemoryPool handle, CUdeviceptr address, CUstream stream)
{
    cuda()->cuMemFreeAsync(address, stream);
    cuda()->cuStreamSynchronize(stream);
    cuda()->cuMemPoolTrimTo(handle, 0);
}

/* The charge comes first, because libcuda fills a pool's new pages on the GPU at once. */
static CUresult charge_and_allocate(pool_allocator *allocate, CUdeviceptr *address, size_t bytes,
                                    struct pool *pool, CUstream stream, CUstream actual_stream,
                                    uint8_t uuid[16])
{
    struct allocation *more = NULL;
    runtime_lock();
    uint64_t expected = round_up(pool->used += bytes, POOL_GROWTH), reserved;
    pool->generation++;
    pool->growing++;
    if (pool->charge)
        memcpy(uuid, pool->charge->account->gpu->id.uuid, sizeof pool->charge->account->gpu->id.uuid);
    runtime_unlock();

    enum admission admission = charge_up_to(pool, &more, uuid, expected);
    CUresult result =
        admission == REFUSED ? CUDA_ERROR_OUT_OF_MEMORY : allocate(address, bytes, pool->handle, stream);
    if (result == CUDA_SUCCESS && admission == ADMITTED && read_reserved(pool->handle, &reserved) &&
        charge_up_to(pool, &more, uuid, reserved) == REFUSED) {
        undo_allocation(pool->handle, *address, actual_stream);
        result = CUDA_ERROR_OUT_OF_MEMORY;
    }
    bool has_grown = result == CUDA_SUCCESS && more && more->pending;
    if (has_grown)
        allocation_commit(more, more->pending);

    runtime_lock();
    pool->growing--;
    if (has_grown)
        grow_charge(pool, more);
    else if (more)
        allocation_release(more, managed_fd(more));
    if (result == CUDA_SUCCESS) {
        pool->references++;
        managed_add_pooled(*address, pool, bytes);
    } else {
        pool->used -= bytes;
    }
    runtime_unlock();
    if (result != CUDA_SUCCESS || more)
        pools_refund_released(); /* threads that grow a pool together may each have charged the same growth */
    return result;
}

CUresult pool_allocate(pool_allocator *allocate, CUdeviceptr *address, size_t bytes, CUmemoryPool handle,
                       CUstream stream, CUstream stream_0)
{
    struct caller_state caller = runtime_enter();
    runtime_lock();
    struct pool *pool = address && bytes ? find_pool(handle) : NULL;
    if (pool)
        pool->references++;
    runtime_unlock();

    /* A captured allocation becomes graph memory, which the ioctl hook counts. A bad stream gets libcuda's
     * error. */
    CUstream actual_stream = stream ? stream : stream_0;
    int capture = 0;
    uint8_t uuid[16];
    CUresult result;
    if (!pool || cuda()->cuStreamIsCapturing(actual_stream, &capture) != CUDA_SUCCESS || capture ||
        !find_gpu(pool, actual_stream, uuid))
        result = allocate(address, bytes, handle, stream);
    else if (bytes > INT64_MAX)
        result = CUDA_ERROR_OUT_OF_MEMORY;
    else
        result = charge_and_allocate(allocate, address, bytes, pool, stream, actual_stream, uuid);

    runtime_lock();
    if (pool)
        pool_release(pool, 0);
    runtime_unlock();
    runtime_leave(caller);
    return result;
}
