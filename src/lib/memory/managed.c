#include "lib/memory/managed.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>

#include "lib/memory/memory.h"
#include "lib/runtime/handles.h"
#include "util/math.h"

struct range {
    struct hashtable_node node; /* its address */
    uint64_t ticket;
    CUcontext context;
    struct allocation *block;
};

static struct hashtable ranges;
_Atomic size_t managed_range_count;
static uint64_t last_ticket;

/* These calls come by way of CUDA, and not through the ioctl hook, which takes the same care. A thread that
 * was cancelled at one of our open or read calls would leave the lock held. */
static _Thread_local int caller_errno __attribute__((tls_model("initial-exec")));
static _Thread_local int caller_cancel_state __attribute__((tls_model("initial-exec")));

static void enter(void)
{
    caller_errno = errno;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &caller_cancel_state);
    runtime_lock();
    guard_ledgers();
}

static void leave(void)
{
    runtime_unlock();
    pthread_setcancelstate(caller_cancel_state, NULL);
    errno = caller_errno;
}

static void drop_range(struct range *range)
{
    hashtable_remove(&ranges, &range->node);
    managed_range_count = ranges.count;
    allocation_release(range->block, range->block->account->fd);
    free(range);
}

static void add_range(CUdeviceptr address, CUcontext context, struct allocation *block)
{
    struct range *range = hashtable_find(&ranges, address);
    if (range)
        drop_range(range);
    if (!(range = malloc(sizeof *range)))
        return;
    *range = (struct range){.ticket = ++last_ticket, .context = context, .block = block};
    hashtable_insert(&ranges, &range->node, address);
    managed_range_count = ranges.count;
}

/* An inner quota cannot excuse itself from an outer one's limit. */
static bool is_ignored(const struct gpu *gpu)
{
    uint64_t level_limits[LEVELS_MAX];
    gpu_limits(gpu, level_limits);
    bool ignored = false;
    for (int level = 0; level < session.hierarchy.depth; level++) {
        if (ledger_option(&session.hierarchy.levels[level], OPTION_MANAGED) == MANAGED_IGNORE)
            ignored = true;
        else if (level_limits[level] != NO_LIMIT)
            return false;
    }
    return ignored;
}

static enum admission promise(struct allocation **block, const uint8_t uuid[16], size_t bytes)
{
    if (!runtime_start())
        return admit_uncounted(session.trouble.text);
    struct gpu *gpu;
    struct account *account = objects_find_user(uuid, &gpu);
    if (!account)
        return admit_uncounted(
            "managed memory was requested on a GPU that the library did not see being opened");
    if (is_ignored(gpu))
        return UNCOUNTED;
    return allocation_charge(block, account, gpu, account->fd, KIND_MANAGED, round_up(bytes, LEDGER_PAGE));
}

CUresult managed_allocate(CUresult (*allocate)(CUdeviceptr *, size_t, unsigned), CUdeviceptr *address,
                          size_t bytes, unsigned flags)
{
    CUcontext context;
    uint8_t uuid[16];
    bool is_valid = address && bytes && (flags == CU_MEM_ATTACH_GLOBAL || flags == CU_MEM_ATTACH_HOST);
    if (!is_valid || !cuda_current_gpu(&context, uuid))
        return allocate(address, bytes, flags); /* for the driver's own error */

    struct allocation *block = NULL;
    call_context.bytes = bytes;
    enter();
    enum admission admission = promise(&block, uuid, bytes);
    leave();
    call_context.bytes = 0;
    if (admission == REFUSED)
        return CUDA_ERROR_OUT_OF_MEMORY;
    CUresult result = allocate(address, bytes, flags);
    if (admission == ADMITTED) {
        enter();
        if (result == CUDA_SUCCESS && allocation_commit(block, block->account->fd, block->promised))
            add_range(*address, context, block);
        else
            allocation_release(block, block->account->fd);
        leave();
    }
    return result;
}

uint64_t managed_before_free(CUdeviceptr address)
{
    enter();
    const struct range *range = hashtable_find(&ranges, address);
    uint64_t ticket = range ? range->ticket : 0;
    leave();
    return ticket;
}

void managed_after_free(CUdeviceptr address, uint64_t ticket)
{
    enter();
    struct range *range = hashtable_find(&ranges, address);
    if (range && range->ticket == ticket)
        drop_range(range);
    leave();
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
    enter();
    hashtable_visit(&ranges, drop_if_in_context, context);
    leave();
}
