/* Stream-ordered memory. Each device's pool grows in blocks, and gives spare ones back when a
 * thread waits. */
#include "memory.h"

#include <stdlib.h>

#define POOL_BLOCK (32 * MIB)
enum {
    POOL_ALIGNMENT = 512,
    PAGE_BYTES = 65536
};

static struct pool {
    uint64_t in_use;
    size_t count;
    struct block **blocks;
} pools[MAX_GPUS];

static void shrink(struct pool *pool, size_t count)
{
    while (pool->count > count)
        block_destroy(pool->blocks[--pool->count]);
}

static size_t blocks_for(uint64_t bytes)
{
    return round_up(bytes, POOL_BLOCK) / POOL_BLOCK;
}

void pool_trim(struct device *device)
{
    shrink(&pools[device->ordinal], blocks_for(pools[device->ordinal].in_use));
}

void pools_after_wait(struct device *device)
{
    pool_trim(device);
    managed_pools_after_wait();
}

static result grow(struct device *device, size_t count)
{
    struct pool *pool = &pools[device->ordinal];
    size_t before = pool->count;
    if (count <= before)
        return SUCCESS;
    struct block **blocks = realloc(pool->blocks, count * sizeof(struct block *));
    REQUIRE(blocks, ERROR_OUT_OF_MEMORY);
    for (pool->blocks = blocks; pool->count < count; pool->count++) {
        result outcome = block_allocate(NULL, device, POOL_BLOCK, ATTR_VMM, &blocks[pool->count]);
        if (outcome != SUCCESS) {
            shrink(pool, before);
            return outcome;
        }
    }
    return SUCCESS;
}

static void pool_free(struct range *range)
{
    pools[range->device->ordinal].in_use -= round_up(range->size, POOL_ALIGNMENT);
    release_addresses(range->address, round_up(range->size, PAGE_BYTES));
    forget_contents(range);
    range_remove(range);
}

result pool_allocate(struct device *device, uint64_t *address, size_t size)
{
    struct pool *pool = &pools[device->ordinal];
    /* A pool is bounded by the total seen at start-up, so it cannot follow a limit that is raised far. */
    REQUIRE(size <= 2 * device->total - pool->in_use, ERROR_OUT_OF_MEMORY);
    TRY(grow(device, blocks_for(pool->in_use + size)));
    *address = reserve_addresses(round_up(size, PAGE_BYTES), PAGE_BYTES, false);
    REQUIRE(*address, ERROR_OUT_OF_MEMORY);
    TRY(range_add((struct range){.address = *address, .size = size, .kind = RANGE_POOLED, .device = device}));
    pool->in_use += round_up(size, POOL_ALIGNMENT);
    return SUCCESS;
}

static result allocate(uint64_t *address, size_t size, struct stream *stream)
{
    ENTER();
    TRY(find_stream(stream, &stream));
    REQUIRE(address && size, ERROR_INVALID_VALUE);
    REQUIRE(!stream->capture, ERROR_NOT_SUPPORTED);
    return pool_allocate(stream->header.context->device, address, size);
}
STREAM_API(cuMemAllocAsync, (uint64_t * address, size_t size, struct stream *stream),
           allocate(address, size, stream))

result free_address(uint64_t address, const struct stream *stream)
{
    struct range *range = range_find(address, 1, false);
    REQUIRE(range && range->address == address && range->kind <= RANGE_POOLED, ERROR_INVALID_VALUE);
    if (range->pool)
        managed_pool_free(range, stream);
    else if (range->kind == RANGE_POOLED)
        pool_free(range);
    else
        range_remove(range);
    return SUCCESS;
}

static result release(uint64_t address, struct stream *stream)
{
    ENTER();
    TRY(find_stream(stream, &stream));
    REQUIRE(!stream->capture, ERROR_NOT_SUPPORTED);
    return free_address(address, stream);
}
STREAM_API(cuMemFreeAsync, (uint64_t address, struct stream *stream), release(address, stream))
