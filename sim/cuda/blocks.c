#include "memory.h"

#include <fcntl.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum {
    MEMORY_FLAGS = 0x1C101
};

static int uvm_fd;
static void *allocations, *reservations;
static size_t managed_ranges;

result open_uvm(void)
{
    uvm_fd = gpusim_open(NODE_UVM, O_RDWR | O_CLOEXEC);
    return uvm_fd < 0 ? ERROR_OPERATING_SYSTEM : SUCCESS;
}

void close_uvm(void)
{
    rm_close_fd(uvm_fd);
    uvm_fd = -1;
}

/* The highest fit is taken, so that neighbours merge and stay within the kernel's count of mappings. */
uint64_t reserve_addresses(uint64_t size, uint64_t alignment, bool host_accessible)
{
    void *mapped = mmap(NULL, size + alignment, host_accessible ? PROT_READ | PROT_WRITE : PROT_NONE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapped == MAP_FAILED)
        return 0;
    uint64_t start = (uintptr_t)mapped, address = (start + alignment) / alignment * alignment;
    release_addresses(start, address - start);
    release_addresses(address + size, start + alignment - address);
    return address;
}

void release_addresses(uint64_t address, uint64_t size)
{
    if (size)
        munmap(to_pointer(address), size);
}

result uvm_map(uint64_t address, uint64_t size, uint32_t handle)
{
    struct uvm_range range = {address, size, 0};
    struct uvm_map_tail tail = {session.fd, session.client, handle, 0};
    uint64_t request[UVM_MAP_MAX_SIZE / sizeof(uint64_t)] = {address, size};
    char *tail_at = (char *)request + uvm_map_size(session.version) - sizeof tail;
    memcpy(tail_at, &tail, sizeof tail);
    REQUIRE(rm_ioctl(uvm_fd, UVM_CREATE_RANGE, &range) == 0 && rm_ioctl(uvm_fd, UVM_MAP, request) == 0,
            ERROR_OPERATING_SYSTEM);
    memcpy(&tail, tail_at, sizeof tail);
    return from_status(tail.status);
}

void uvm_unmap(uint64_t address, uint64_t size)
{
    rm_ioctl(uvm_fd, UVM_FREE, &(struct uvm_range){address, session.version < SERIES(590) ? size : 0, 0});
}

/* The real library ignores the status too. */
void uvm_validate(uint64_t address, uint64_t size)
{
    rm_ioctl(uvm_fd, UVM_VALIDATE, &(struct uvm_range){address, size, 0});
}

result block_adopt(struct context *context, struct device *device, uint32_t handle, uint64_t size,
                   struct block **block)
{
    *block = new_object(TYPE_BLOCK, sizeof **block, context);
    if (!*block) {
        if (handle)
            free_handle(handle);
        return ERROR_OUT_OF_MEMORY;
    }
    (*block)->device = device;
    (*block)->handle = handle;
    (*block)->size = size;
    (*block)->users = 1;
    return SUCCESS;
}

/* The driver rounds *size up. */
static result request_memory(const struct device *device, uint32_t handle, uint32_t attr, uint64_t *size)
{
    struct memory_params params = {
        .owner = session.client, .flags = MEMORY_FLAGS, .attr = attr, .size = *size, .alignment = GRANULE};
    uint32_t status = rm_alloc(&session, device->rm.device, handle,
                               attr == ATTR_HOST || gpusim_hardware()->is_unified ? CLASS_SYSTEM_MEMORY
                                                                                  : CLASS_VIDEO_MEMORY,
                               &params);
    *size = params.size;
    if (status == NV_OK)
        return SUCCESS;
    return status == NV_OPERATING_SYSTEM ? ERROR_OPERATING_SYSTEM
           : status == NV_INVALID_CLIENT ? ERROR_UNKNOWN
                                         : ERROR_OUT_OF_MEMORY;
}

result block_allocate(struct context *context, struct device *device, uint64_t size, uint32_t attr,
                      struct block **block)
{
    uint32_t handle = take_handle();
    uint64_t granted = size;
    result outcome = request_memory(device, handle, attr, &granted);
    if (outcome != SUCCESS) {
        return_handle(handle);
        return outcome;
    }
    TRY(block_adopt(context, device, handle, granted, block));
    (*block)->requested = size;
    (*block)->attr = attr;
    return SUCCESS;
}

result block_suspend(void *object)
{
    const struct block *block = object;
    if (block->address && block->handle)
        uvm_unmap(block->address, block->size);
    for (const struct range *range = block->ranges; range; range = range->next)
        if (range->kind == RANGE_MAPPING)
            uvm_unmap(range->address, range->size);
    return SUCCESS;
}

result block_resume(void *object)
{
    struct block *block = object;
    if (!block->handle)
        return SUCCESS;
    TRY(request_memory(block->device, block->handle, block->attr, &(uint64_t){block->requested}));
    if (block->address)
        TRY(uvm_map(block->address, block->size, block->handle));
    for (const struct range *range = block->ranges; range; range = range->next)
        if (range->kind == RANGE_MAPPING)
            TRY(uvm_map(range->address, range->size, block->handle));
    return share_with_peers_again(block);
}

result block_map(struct block *block)
{
    block->address = reserve_addresses(block->size, GRANULE, !block->handle);
    result outcome = block->address ? SUCCESS : ERROR_OUT_OF_MEMORY;
    if (outcome == SUCCESS && block->handle)
        outcome = uvm_map(block->address, block->size, block->handle);
    if (outcome != SUCCESS)
        block_destroy(block);
    return outcome;
}

static int compare_ranges(const void *first, const void *second)
{
    const struct range *one = first, *other = second;
    if (one->address + one->size <= other->address)
        return -1;
    return other->address + other->size <= one->address;
}

static void **tree_of(enum range_kind kind)
{
    return kind == RANGE_RESERVED ? &reservations : &allocations;
}

static void forget_range(struct range *range)
{
    managed_ranges -= range->kind == RANGE_MANAGED;
    tdelete(range, tree_of(range->kind), compare_ranges);
    free(range);
}

void block_destroy(struct block *block)
{
    for (struct range *range = block->ranges, *next; range; range = next) {
        next = range->next;
        forget_range(range);
    }
    if (block->address && block->handle)
        uvm_unmap(block->address, block->size);
    if (block->address)
        release_addresses(block->address, block->size);
    for (int ordinal = 0; ordinal < MAX_GPUS; ordinal++)
        if (block->peer_handles[ordinal])
            free_handle(block->peer_handles[ordinal]);
    if (block->handle)
        free_handle(block->handle);
    if (block->header.context && block->header.context->small_block == block)
        block->header.context->small_block = NULL;
    forget_contents(block);
    recycle_object(block);
}

void block_release(struct block *block)
{
    if (block && --block->users == 0)
        block_destroy(block);
}

result range_add(struct range range)
{
    struct range *kept = malloc(sizeof *kept);
    if (kept)
        *kept = range;
    if (!kept || !tsearch(kept, tree_of(range.kind), compare_ranges)) {
        free(kept);
        block_release(range.block);
        return ERROR_OUT_OF_MEMORY;
    }
    managed_ranges += range.kind == RANGE_MANAGED;
    if (range.block) {
        kept->next = range.block->ranges;
        if (kept->next)
            kept->next->previous = kept;
        range.block->ranges = kept;
    }
    return SUCCESS;
}

struct range *range_find(uint64_t address, uint64_t size, bool reservation)
{
    struct range **found = tfind(&(struct range){.address = address, .size = size},
                                 reservation ? &reservations : &allocations, compare_ranges);
    return found ? *found : NULL;
}

void range_remove(struct range *range)
{
    struct block *block = range->block;
    if (range->next)
        range->next->previous = range->previous;
    if (block)
        *(range->previous ? &range->previous->next : &block->ranges) = range->next;
    forget_range(range);
    block_release(block);
}

bool has_managed_memory(void)
{
    return managed_ranges != 0;
}
