/* Explicit memory pools. A managed pool is host memory that never moves to the card, with the reserved size
 * that the real library reports. A pinned pool stands for its device's one pool. */
#include "memory.h"

#include <stdlib.h>

#define POOL_GROWTH (32 * MIB)
enum {
    TYPE_PINNED = 1,
    TYPE_MANAGED = 2,
    LOCATION_DEVICE = 1,
    LOCATION_KINDS = 4,
    RELEASE_THRESHOLD = 4,
    RESERVED_CURRENT = 5,
    USED_CURRENT = 7,
};

struct location {
    int type, id;
};

struct pool_properties {
    int type, handle_types;
    struct location location;
};

/* Never freed, so that a destroyed one gives an error. */
struct memory_pool {
    struct memory_pool *next;
    struct pool_properties properties;
    uint64_t used, reserved, threshold;
    uint64_t freed; /* since the last wait; only the stream that freed it can use it again */
    const struct stream *freed_in;
    bool is_default, is_destroyed;
    struct memory_pool *current; /* of a default pool: what cuMemSetMemPool put in its place */
};

static struct memory_pool *pools;

static result check_pool(const struct memory_pool *handle)
{
    for (const struct memory_pool *pool = pools; pool; pool = pool->next)
        if (pool == handle && !pool->is_destroyed)
            return SUCCESS;
    return ERROR_INVALID_VALUE;
}

static result new_pool(struct memory_pool **pool, struct pool_properties properties)
{
    struct location at = properties.location;
    bool is_managed = properties.type == TYPE_MANAGED;
    REQUIRE(pool && (is_managed || (properties.type == TYPE_PINNED && at.type == LOCATION_DEVICE)),
            ERROR_INVALID_VALUE);
    REQUIRE(at.type >= 0 && at.type < LOCATION_KINDS, ERROR_INVALID_VALUE);
    REQUIRE(at.type != LOCATION_DEVICE || device_at(at.id), ERROR_INVALID_DEVICE);
    REQUIRE(!is_managed || (!properties.handle_types && session.version >= SERIES(580)), ERROR_INVALID_VALUE);
    REQUIRE((*pool = malloc(sizeof **pool)), ERROR_OUT_OF_MEMORY);
    **pool = (struct memory_pool){.next = pools, .properties = properties};
    pools = *pool;
    return SUCCESS;
}

API(cuMemPoolCreate, struct memory_pool **pool, const struct pool_properties *properties)
{
    ENTER();
    REQUIRE(properties, ERROR_INVALID_VALUE);
    return new_pool(pool, *properties);
}

API(cuMemPoolDestroy, struct memory_pool *pool)
{
    ENTER();
    TRY(check_pool(pool));
    REQUIRE(!pool->is_default, ERROR_INVALID_VALUE);
    pool->is_destroyed = true;
    return SUCCESS;
}

static bool is_at(const struct memory_pool *pool, const struct location *location, int type)
{
    const struct pool_properties *own = &pool->properties;
    return own->type == type && own->location.type == location->type &&
           (location->type != LOCATION_DEVICE || own->location.id == location->id);
}

static result default_pool(struct memory_pool **pool, const struct location *location, int type)
{
    REQUIRE(pool && location, ERROR_INVALID_VALUE);
    for (*pool = pools; *pool; *pool = (*pool)->next)
        if ((*pool)->is_default && is_at(*pool, location, type))
            return SUCCESS;
    TRY(new_pool(pool, (struct pool_properties){type, 0, *location}));
    (*pool)->is_default = true;
    return SUCCESS;
}

API(cuMemGetDefaultMemPool, struct memory_pool **pool, const struct location *location, int type)
{
    ENTER();
    return default_pool(pool, location, type);
}

API(cuMemGetMemPool, struct memory_pool **pool, const struct location *location, int type)
{
    ENTER();
    TRY(default_pool(pool, location, type));
    if (check_pool((*pool)->current) == SUCCESS)
        *pool = (*pool)->current;
    return SUCCESS;
}

API(cuMemSetMemPool, const struct location *location, int type, struct memory_pool *pool)
{
    ENTER();
    struct memory_pool *standard;
    TRY(check_pool(pool));
    TRY(default_pool(&standard, location, type));
    REQUIRE(is_at(pool, location, type), ERROR_INVALID_VALUE);
    standard->current = pool;
    return SUCCESS;
}

static result allocate(uint64_t *address, size_t size, struct memory_pool *pool, struct stream *stream)
{
    ENTER();
    TRY(check_pool(pool));
    TRY(find_stream(stream, &stream));
    REQUIRE(address && size, ERROR_INVALID_VALUE);
    REQUIRE(!stream->capture, ERROR_NOT_SUPPORTED);
    if (pool->properties.type == TYPE_PINNED)
        return pool_allocate(device_at(pool->properties.location.id), address, size);
    REQUIRE(size <= INT64_MAX, ERROR_OUT_OF_MEMORY);
    *address = reserve_addresses(round_up(size, GRANULE), GRANULE, true);
    REQUIRE(*address, ERROR_OUT_OF_MEMORY);
    TRY(range_add((struct range){.address = *address,
                                 .size = size,
                                 .kind = RANGE_MANAGED,
                                 .device = stream->header.context->device,
                                 .pool = pool}));
    pool->used += size;
    if (pool->freed_in == stream)
        pool->freed -= size < pool->freed ? size : pool->freed;
    uint64_t needed = round_up(pool->used + pool->freed, POOL_GROWTH);
    pool->reserved = needed > pool->reserved ? needed : pool->reserved;
    return SUCCESS;
}
STREAM_API(cuMemAllocFromPoolAsync,
           (uint64_t * address, size_t size, struct memory_pool *pool, struct stream *stream),
           allocate(address, size, pool, stream))

static void trim(struct memory_pool *pool, uint64_t keep)
{
    uint64_t needed = round_up(pool->used + pool->freed, POOL_GROWTH);
    keep = keep > needed ? keep : needed;
    pool->reserved = keep < pool->reserved ? keep : pool->reserved;
}

void managed_pools_after_wait(void)
{
    for (struct memory_pool *pool = pools; pool; pool = pool->next) {
        pool->freed = 0;
        trim(pool, pool->threshold / POOL_GROWTH * POOL_GROWTH);
    }
}

void managed_pool_free(struct range *range, const struct stream *stream)
{
    struct memory_pool *pool = range->pool;
    pool->used -= range->size;
    pool->freed += range->size;
    pool->freed_in = stream;
    release_addresses(range->address, round_up(range->size, GRANULE));
    range_remove(range);
    if (!stream)
        managed_pools_after_wait();
}

API(cuMemPoolTrimTo, struct memory_pool *pool, size_t keep)
{
    ENTER();
    TRY(check_pool(pool));
    TRY(check_unsafe_call());
    if (pool->properties.type == TYPE_PINNED)
        pool_trim(device_at(pool->properties.location.id));
    else if (keep < pool->reserved)
        trim(pool, round_up(keep, POOL_GROWTH));
    return SUCCESS;
}

API(cuMemPoolSetAttribute, struct memory_pool *pool, int attribute, const uint64_t *value)
{
    ENTER();
    TRY(check_pool(pool));
    REQUIRE(value, ERROR_INVALID_VALUE);
    REQUIRE(attribute == RELEASE_THRESHOLD && pool->properties.type == TYPE_MANAGED, ERROR_NOT_SUPPORTED);
    pool->threshold = *value;
    return SUCCESS;
}

API(cuMemPoolGetAttribute, struct memory_pool *pool, int attribute, uint64_t *value)
{
    ENTER();
    TRY(check_pool(pool));
    TRY(check_unsafe_call());
    REQUIRE(value, ERROR_INVALID_VALUE);
    REQUIRE(
        pool->properties.type == TYPE_MANAGED &&
            (attribute == RELEASE_THRESHOLD || attribute == RESERVED_CURRENT || attribute == USED_CURRENT),
        ERROR_NOT_SUPPORTED);
    *value = attribute == RELEASE_THRESHOLD ? pool->threshold
             : attribute == USED_CURRENT    ? pool->used
                                            : pool->reserved;
    return SUCCESS;
}
