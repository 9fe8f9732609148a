/* Plain, pitched, managed and pinned memory, and questions about memory. */
#include "memory.h"

enum {
    SMALL_ALIGNMENT = 512,
    ATTACH_GLOBAL = 1,
    ATTACH_HOST = 2
};
#define SMALL_SIZE_MAX MIB
#define REQUEST_SIZE_MAX (UINT64_C(1) << 46)

/* The real library frees what it can spare after a refusal, and asks once more. */
static result take_block(struct context *context, uint64_t size, struct block **block)
{
    if (block_allocate(context, context->device, size, ATTR_PLAIN, block) != SUCCESS) {
        pool_trim(context->device);
        TRY(block_allocate(context, context->device, size, ATTR_PLAIN, block));
    }
    TRY(block_map(*block));
    (*block)->is_the_programs = true;
    result outcome = share_with_peers(*block);
    if (outcome != SUCCESS)
        block_destroy(*block);
    return outcome;
}

static result allocate(uint64_t *address, uint64_t size)
{
    struct context *context;
    TRY(current_context(&context));
    REQUIRE(address && size, ERROR_INVALID_VALUE);
    TRY(check_unsafe_call());
    REQUIRE(size <= REQUEST_SIZE_MAX, ERROR_OUT_OF_MEMORY);
    bool is_small = size <= SMALL_SIZE_MAX;
    struct block *block = context->small_block;
    if (is_small && block && block->filled + size <= block->size)
        block->users++;
    else
        TRY(take_block(context, size < GRANULE ? GRANULE : size, &block));
    if (is_small)
        context->small_block = block;
    *address = block->address + block->filled;
    block->filled += round_up(size, SMALL_ALIGNMENT);
    return range_add(
        (struct range){.address = *address, .size = size, .device = block->device, .block = block});
}

API(cuMemAlloc_v2, uint64_t *address, size_t size)
{
    ENTER();
    return allocate(address, size);
}

API(cuMemAllocPitch_v2, uint64_t *address, size_t *pitch, size_t width, size_t height, unsigned element)
{
    ENTER();
    REQUIRE(pitch && (element == 4 || element == 8 || element == 16), ERROR_INVALID_VALUE);
    REQUIRE(width <= REQUEST_SIZE_MAX / (height ? height : 1), ERROR_OUT_OF_MEMORY);
    *pitch = round_up(width, SMALL_ALIGNMENT);
    return allocate(address, *pitch * height);
}

static result take_host_block(struct context *context, uint64_t size, struct block **block)
{
    TRY(check_unsafe_call());
    REQUIRE(size <= REQUEST_SIZE_MAX, ERROR_OUT_OF_MEMORY);
    TRY(block_adopt(context, context->device, 0, round_up(size, GRANULE), block));
    return block_map(*block);
}

/* Managed memory is host memory that never moves to the card. */
API(cuMemAllocManaged, uint64_t *address, size_t size, unsigned flags)
{
    ENTER();
    struct context *context;
    TRY(current_context(&context));
    REQUIRE(address && size && (flags == ATTACH_GLOBAL || flags == ATTACH_HOST), ERROR_INVALID_VALUE);
    struct block *block;
    TRY(take_host_block(context, size, &block));
    uvm_validate(block->address, block->size);
    *address = block->address;
    return range_add((struct range){*address, size, RANGE_MANAGED, block->device, block, NULL, NULL, NULL});
}

API(cuMemAllocHost_v2, void **pointer, size_t size)
{
    ENTER();
    struct context *context;
    TRY(current_context(&context));
    REQUIRE(pointer && size, ERROR_INVALID_VALUE);
    struct block *block;
    TRY(take_host_block(context, size, &block));
    *pointer = to_pointer(block->address);
    return range_add(
        (struct range){block->address, size, RANGE_HOST, block->device, block, NULL, NULL, NULL});
}

API(cuMemFreeHost, void *pointer)
{
    ENTER();
    TRY(check_unsafe_call());
    struct range *range = range_find((uintptr_t)pointer, 1, false);
    REQUIRE(range && range->address == (uintptr_t)pointer && range->kind == RANGE_HOST, ERROR_INVALID_VALUE);
    range_remove(range);
    return SUCCESS;
}

API(cuMemFree_v2, uint64_t address)
{
    ENTER();
    struct context *context;
    if (!address)
        return current_context(&context);
    TRY(check_unsafe_call());
    return free_address(address, NULL);
}

API(cuMemGetInfo_v2, size_t *free_bytes, size_t *total)
{
    ENTER_AS(FAILS);
    struct context *context;
    TRY(current_context(&context));
    uint64_t free_now, total_now;
    TRY(query_memory(context->device, &free_now, &total_now));
    if (free_bytes)
        *free_bytes = free_now;
    if (total)
        *total = context->device->total;
    return SUCCESS;
}

API(cuMemGetAddressRange_v2, uint64_t *base, size_t *size, uint64_t address)
{
    ENTER();
    const struct range *range = range_find(address, 1, false);
    REQUIRE(range, ERROR_NOT_FOUND);
    if (base)
        *base = range->address;
    if (size)
        *size = range->size;
    return SUCCESS;
}

API(cuPointerGetAttribute, void *value, int attribute, uint64_t address)
{
    enum {
        CONTEXT = 1,
        MEMORY_TYPE = 2,
        DEVICE_POINTER = 3,
        IS_MANAGED = 8,
        DEVICE_ORDINAL = 9,
        RANGE_START = 11,
        RANGE_SIZE = 12
    };
    enum {
        MEMORY_TYPE_HOST = 1,
        MEMORY_TYPE_DEVICE = 2
    };
    ENTER_AS(WORKS);
    const struct range *range = range_find(address, 1, false);
    REQUIRE(value && range, ERROR_INVALID_VALUE);
    switch (attribute) {
    case CONTEXT:
        *(struct context **)value = range->block ? range->block->header.context : NULL;
        break;
    case MEMORY_TYPE:
        *(unsigned *)value = range->kind == RANGE_HOST ? MEMORY_TYPE_HOST : MEMORY_TYPE_DEVICE;
        break;
    case IS_MANAGED:
        *(unsigned *)value = range->kind == RANGE_MANAGED;
        break;
    case DEVICE_ORDINAL:
        *(int *)value = range->device->ordinal;
        break;
    case DEVICE_POINTER:
        *(uint64_t *)value = address;
        break;
    case RANGE_START:
        *(uint64_t *)value = range->address;
        break;
    case RANGE_SIZE:
        *(size_t *)value = range->size;
        break;
    default:
        return ERROR_INVALID_VALUE;
    }
    return SUCCESS;
}
