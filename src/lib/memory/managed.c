/* Managed memory. No request to the kernel driver gives its size, so it is counted at the CUDA calls. It is
 * charged in full, because any part of it may move to the GPU at any time. */
#include <stdlib.h>

#include "lib/memory/allocation.h"
#include "util/math.h"

struct range {
    struct hashtable_node node; /* its address */
    uint64_t ticket;            /* tells it from a later range at the same address */
    CUcontext context;
    struct allocation *allocation;
    struct pool *pool; /* in place of the last two, since a pool outlives its contexts */
    uint64_t pooled_bytes;
};

_Atomic size_t managed_range_count;

static struct hashtable ranges;
static uint64_t last_ticket;

static struct caller_state enter_and_lock(void)
{
    struct caller_state caller = runtime_enter();
    runtime_lock();
    return caller;
}

static void unlock_and_leave(struct caller_state caller)
{
    runtime_unlock();
    runtime_leave(caller);
}

static void drop_range(struct range *range)
{
    hashtable_remove(&ranges, &range->node);
    managed_range_count = ranges.count;
    if (range->pool)
        pool_release(range->pool, range->pooled_bytes);
    else
        allocation_release(range->allocation, managed_fd(range->allocation));
    free(range);
}

/* Without memory for the range, the allocation stays charged, which is the safe side. */
static void add_range(CUdeviceptr address, struct range new)
{
    struct range *range = hashtable_find(&ranges, address);
    if (range)
        drop_range(range);
    if (!(range = malloc(sizeof *range)))
        return;
    *range = new;
    range->ticket = ++last_ticket;
    hashtable_insert(&ranges, &range->node, address);
    managed_range_count = ranges.count;
}

void managed_add_pooled(CUdeviceptr address, struct pool *pool, uint64_t bytes)
{
    add_range(address, (struct range){.pool = pool, .pooled_bytes = bytes});
}

/* An inner quota cannot exempt itself from an outer one's limit. */
static bool is_ignored(struct hierarchy *hierarchy, const struct gpu *gpu)
{
    uint64_t limits[LEVELS_MAX];
    gpu_limits(hierarchy, gpu, limits);
    bool ignored = false;
    for (int level = 0; level < hierarchy->depth; level++) {
        if (ledger_option(&hierarchy->levels[level], OPTION_MANAGED) == MANAGED_IGNORE)
            ignored = true;
        else if (limits[level] != NO_LIMIT)
            return false;
    }
    return ignored;
}

enum admission managed_charge(struct allocation **allocation, const uint8_t uuid[16], uint64_t bytes)
{
    struct error error;
    struct hierarchy *hierarchy = runtime_start(-1, &error);
    if (!hierarchy)
        return admit_uncounted(error.text);
    struct gpu *gpu;
    runtime_lock();
    struct client *client = client_using_gpu(uuid, &gpu);
    bool ignored = client && is_ignored(hierarchy, gpu);
    if (!client)
        fail(&error, "managed memory was requested on a GPU that the library did not see being opened");
    else if (!ignored && !*allocation)
        *allocation = allocation_new(client, gpu, client->fd, KIND_MANAGED, &error);
    runtime_unlock();
    if (!*allocation)
        return ignored ? UNCOUNTED : admit_uncounted(error.text);
    return allocation_charge(*allocation, managed_fd(*allocation), round_up(bytes, LEDGER_PAGE));
}

CUresult managed_allocate(CUresult (*allocate)(CUdeviceptr *, size_t, unsigned), CUdeviceptr *address,
                          size_t bytes, unsigned flags)
{
    CUcontext context;
    uint8_t uuid[16];
    bool is_valid = address && bytes && (flags == CU_MEM_ATTACH_GLOBAL || flags == CU_MEM_ATTACH_HOST);
    if (!is_valid || !cuda_current_gpu(&context, uuid))
        return allocate(address, bytes, flags); /* for the driver's own error */

    struct allocation *allocation = NULL;
    struct caller_state caller = runtime_enter();
    struct call_context outer = call_context;
    call_context.bytes = bytes;
    enum admission admission = managed_charge(&allocation, uuid, bytes);
    call_context = outer;
    CUresult result = admission == REFUSED ? CUDA_ERROR_OUT_OF_MEMORY : allocate(address, bytes, flags);
    bool is_charged = allocation && admission == ADMITTED && result == CUDA_SUCCESS;
    if (is_charged)
        allocation_commit(allocation, allocation->pending);
    runtime_lock();
    if (is_charged)
        add_range(*address, (struct range){.context = context, .allocation = allocation});
    else if (allocation)
        allocation_release(allocation, managed_fd(allocation));
    unlock_and_leave(caller);
    return result;
}

uint64_t managed_before_free(CUdeviceptr address)
{
    struct caller_state caller = enter_and_lock();
    const struct range *range = hashtable_find(&ranges, address);
    uint64_t ticket = range ? range->ticket : 0;
    unlock_and_leave(caller);
    return ticket;
}

void managed_after_free(CUdeviceptr address, uint64_t ticket, bool is_synchronous)
{
    struct caller_state caller = enter_and_lock();
    struct range *range = hashtable_find(&ranges, address);
    if (range && range->ticket == ticket)
        drop_range(range);
    unlock_and_leave(caller);
    if (is_synchronous && pools_are_in_use())
        pools_refund_released();
}

static void drop_if_in_context(void *range, void *context)
{
    if (((struct range *)range)->context == context)
        drop_range(range);
}

void managed_context_is_gone(CUcontext context)
{
    if (!managed_range_count)
        return;
    struct caller_state caller = enter_and_lock();
    hashtable_visit(&ranges, drop_if_in_context, context);
    unlock_and_leave(caller);
}
