#include "memory.h"
#include "files.h"
#include "machine.h"

enum page {
    PAGE_DEFAULT,
    PAGE_SMALL,
    PAGE_BIG,
    PAGE_HUGE
};
#define PHYSICAL_UNIT (64 * KIB)
/* Ends a transaction that would raise the peak while the memory of the dead may still be counted. */
enum {
    STATUS_REAP_FIRST = 0x10000
};

static uint64_t footprint(const struct memory *memory)
{
    return round_up(memory->size, PHYSICAL_UNIT);
}

/* Adds (sign 1) or removes (sign -1) a handle's part in its process's figure. */
static void count_handle(struct txn *txn, uint32_t index, int sign)
{
    const struct object *handle = index ? object_at(txn, index) : NULL;
    if (!handle || handle->kind != KIND_MEMORY)
        return;
    const struct memory *memory = memory_at(txn, handle->memory);
    struct object *account = memory->is_video ? account_find(txn, handle->scope, memory->gpu) : NULL;
    enum bucket shared = memory->first_handle == index ? BYTES_SHARED_OWNED : BYTES_SHARED_DUPED;
    if (account)
        account->account.bytes[memory->handles == 1 ? BYTES_PRIVATE : shared] += sign * memory->size;
}

static void count_pages(struct txn *txn, const struct memory *memory, int sign)
{
    if (!memory->is_video)
        return;
    struct gpu *gpu = gpu_at(txn, memory->gpu);
    gpu->used += sign * footprint(memory);
    if (memory->instance)
        gpu->instance_used[memory->instance - 1] += sign * footprint(memory);
    else
        gpu->cgroup_charge += sign * memory->requested;
}

uint32_t memory_attach(struct txn *txn, uint32_t index, uint32_t memory_index)
{
    struct memory *memory = memory_at(txn, memory_index);
    struct object *handle = object_at(txn, index);
    if (handle->kind == KIND_MEMORY && memory->is_video && !account_ensure(txn, handle->scope, memory->gpu))
        return NV_INSUFFICIENT_RESOURCES;
    uint32_t owner = memory->first_handle;
    count_handle(txn, owner, -1);
    handle->memory = memory_index;
    handle->class_id = memory->is_video ? CLASS_VIDEO_MEMORY : CLASS_SYSTEM_MEMORY;
    memory->handles++;
    ring_append(txn, RING_PEERS, &memory->first_handle, index);
    count_handle(txn, owner, 1);
    count_handle(txn, index, 1);
    return NV_OK;
}

void memory_detach(struct txn *txn, uint32_t index)
{
    uint32_t memory_index = object_at(txn, index)->memory;
    struct memory *memory = memory_at(txn, memory_index);
    count_handle(txn, index, -1);
    if (memory->first_handle != index)
        count_handle(txn, memory->first_handle, -1);
    else if (memory->handles > 1)
        count_handle(txn, object_at(txn, index)->links[RING_PEERS].next, -1);
    ring_remove(txn, RING_PEERS, &memory->first_handle, index);
    memory->handles--;
    count_handle(txn, memory->first_handle, 1);
    if (memory->handles == 0) {
        count_pages(txn, memory, -1);
        pool_return(txn, POOL_MEMORY, memory_index);
    }
}

struct heap_view heap_view(struct txn *txn, uint32_t index)
{
    uint32_t client = client_of(txn, index), gpu = object_at(txn, index)->gpu;
    const struct object *account = account_find(txn, client, gpu);
    const struct card *card = card_of(gpu);
    const struct gpu *state = gpu_at(txn, gpu);
    uint32_t instance = account ? account->account.instance : 0;
    if (instance) {
        uint64_t size = card->mig_sizes[instance - 1];
        return (struct heap_view){gpu, instance, true, size, size, size - state->instance_used[instance - 1]};
    }
    bool permitted = !card->mig_count || object_at(txn, client)->client.monitors;
    return (struct heap_view){gpu, 0, permitted, card->size, card->heap_size, card->heap_size - state->used};
}

static bool can_hold_memory(const struct object *parent)
{
    return parent->kind == KIND_DEVICE || parent->kind == KIND_SUBDEVICE;
}

static uint32_t attach_copy(struct txn *txn, uint32_t index, uint32_t source)
{
    object_at(txn, index)->tag = object_at(txn, source)->tag;
    return memory_attach(txn, index, object_at(txn, source)->memory);
}

uint32_t memory_import(struct txn *txn, uint32_t source, uint32_t parent, uint32_t *handle)
{
    if (!can_hold_memory(object_at(txn, parent)))
        return NV_INVALID_OBJECT_PARENT;
    const struct memory *memory = memory_at(txn, object_at(txn, source)->memory);
    struct heap_view view = heap_view(txn, parent);
    if (memory->instance && (view.gpu != memory->gpu || view.instance != memory->instance))
        return NV_NOT_SUPPORTED;
    uint32_t index, status = add_child(txn, KIND_MEMORY, parent, handle, &index);
    return status == NV_OK ? attach_copy(txn, index, source) : status;
}

uint32_t memory_reference(struct txn *txn, uint32_t file, uint32_t slot, uint32_t source)
{
    uint32_t index = object_find(txn, file, slot);
    if (index)
        object_remove(txn, index);
    if (!source)
        return NV_OK;
    index = object_add(txn, KIND_REFERENCE, file, file, slot);
    return index ? attach_copy(txn, index, source) : NV_INSUFFICIENT_RESOURCES;
}

static void round_to_pages(struct memory_request *request)
{
    static const uint64_t huge_sizes[] = {2 * MIB, 2 * MIB, 512 * MIB, 256 * GIB};
    uint32_t page = request->attr >> ATTR_PAGE_SHIFT & 3;
    if (page == PAGE_DEFAULT && request->class_id != CLASS_VIDEO_MEMORY)
        page = PAGE_SMALL;
    else if (page == PAGE_DEFAULT)
        page = request->size >= 2 * MIB ? PAGE_HUGE : PAGE_BIG;
    uint64_t unit = page == PAGE_SMALL ? 4 * KIB : 64 * KIB;
    if (page == PAGE_HUGE)
        unit = huge_sizes[request->attr2 >> ATTR2_HUGE_SHIFT & 3];
    request->size = round_up(request->size, unit);
    request->attr |= page << ATTR_PAGE_SHIFT;
}

struct allocation {
    const struct memory_request *request;
    struct memory_request result;
    bool has_reaped, cannot_reap;
    uint32_t grants; /* the GPU's count before that pass */
};

static uint32_t take_pages(struct txn *txn, struct memory *memory, uint32_t parent,
                           struct allocation *allocation)
{
    struct heap_view view = heap_view(txn, parent);
    struct gpu *gpu = gpu_at(txn, view.gpu);
    uint64_t cgroup_limit = machine->hardware.cgroup_limit;
    if (card_of(view.gpu)->mig_count && !view.instance)
        return NV_INSUFFICIENT_PERMISSIONS;
    memory->instance = view.instance;
    count_pages(txn, memory, 1);
    if (cgroup_limit && !view.instance && gpu->cgroup_charge > cgroup_limit)
        return NV_OVER_CGROUP_LIMIT;
    if (footprint(memory) > view.free)
        return NV_NO_MEMORY;
    uint32_t grants = gpu->grants++;
    if (gpu->used <= gpu->peak)
        return NV_OK;
    gpu->peak = gpu->used;
    /* Memory granted since the pass may have replaced some that was closed since. */
    if (allocation->cannot_reap || (allocation->has_reaped && allocation->grants == grants))
        return NV_OK;
    allocation->has_reaped = false;
    allocation->grants = grants;
    return STATUS_REAP_FIRST;
}

/* The class that takes a GPU's memory, and that shows in each process's figure. */
static uint32_t gpu_memory_class(void)
{
    return machine->hardware.is_unified ? CLASS_SYSTEM_MEMORY : CLASS_VIDEO_MEMORY;
}

static uint32_t allocate(struct txn *txn, void *argument)
{
    struct allocation *allocation = argument;
    struct memory_request *result = &allocation->result;
    *result = *allocation->request;
    uint32_t parent, status = resolve(txn, result->caller, result->parent, &parent);
    if (status != NV_OK)
        return status;
    if (!can_hold_memory(object_at(txn, parent)))
        return NV_INVALID_OBJECT_PARENT;
    if (result->size == 0 || result->size > INT64_MAX)
        return result->size ? NV_NO_MEMORY : NV_INVALID_ARGUMENT;
    round_to_pages(result);
    uint32_t index;
    bool is_virtual = result->class_id == CLASS_VIRTUAL_MEMORY;
    status = add_child(txn, is_virtual ? KIND_OTHER : KIND_MEMORY, parent, &result->handle, &index);
    if (status != NV_OK || is_virtual)
        return status;
    uint32_t memory_index = pool_take(txn, POOL_MEMORY);
    if (!memory_index)
        return NV_INSUFFICIENT_RESOURCES;
    struct memory *memory = memory_at(txn, memory_index);
    *memory = (struct memory){.is_video = result->class_id == gpu_memory_class(),
                              .gpu = object_at(txn, parent)->gpu,
                              .size = result->size,
                              .requested = allocation->request->size};
    if (memory->is_video)
        status = take_pages(txn, memory, parent, allocation);
    return status == NV_OK ? memory_attach(txn, index, memory_index) : status;
}

void gpusim_fail_next(uint32_t allocations)
{
    machine->failures_due = allocations;
}

static bool take_failure(void)
{
    uint32_t due = machine->failures_due;
    while (due && !atomic_compare_exchange_weak(&machine->failures_due, &due, due - 1))
        continue;
    return due != 0;
}

uint32_t memory_allocate(struct memory_request *request)
{
    if (request->class_id == CLASS_VIDEO_MEMORY && machine->hardware.is_unified)
        return NV_NOT_SUPPORTED;
    if (request->class_id == gpu_memory_class() && take_failure())
        return NV_NO_MEMORY;
    struct allocation allocation = {.request = request};
    uint32_t status = transact(allocate, &allocation);
    for (bool was_full = false;; status = transact(allocate, &allocation)) {
        if (status == STATUS_REAP_FIRST) {
            allocation.cannot_reap = !reap_if_cheap();
            allocation.has_reaped = true;
        } else if (!was_full && (status == NV_NO_MEMORY || status == NV_OVER_CGROUP_LIMIT ||
                                 status == NV_INSUFFICIENT_RESOURCES)) {
            reap_closed_files();
            was_full = true;
        } else {
            break;
        }
    }
    if (status == NV_OK)
        *request = allocation.result;
    return status;
}
