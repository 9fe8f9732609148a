/* What device memory holds. Only the granules that were written have host memory behind them. */
#include "memory.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

struct granule {
    struct granule *next;
    const void *owner; /* a block, or a range that has none */
    uint64_t index, backing;
};

static struct granule *granules;

static struct granule *find_granule(const void *owner, uint64_t index)
{
    struct granule *granule = granules;
    while (granule && (granule->owner != owner || granule->index != index))
        granule = granule->next;
    return granule;
}

static result add_granule(const void *owner, uint64_t index)
{
    uint64_t backing = reserve_addresses(GRANULE, GRANULE, true);
    REQUIRE(backing, ERROR_OUT_OF_MEMORY);
    struct granule *granule = malloc(sizeof *granule);
    if (!granule) {
        release_addresses(backing, GRANULE);
        return ERROR_OUT_OF_MEMORY;
    }
    *granule = (struct granule){granules, owner, index, backing};
    granules = granule;
    return SUCCESS;
}

void forget_contents(const void *owner)
{
    for (struct granule **link = &granules, *granule; (granule = *link);) {
        if (granule->owner != owner) {
            link = &granule->next;
            continue;
        }
        *link = granule->next;
        release_addresses(granule->backing, GRANULE);
        free(granule);
    }
}

/* Finds the host bytes behind `address`, and cuts *size to those that follow them without a break.
 * *bytes is NULL for memory that was never written. */
static result locate(uint64_t address, size_t *size, bool for_writing, char **bytes)
{
    const struct range *range = range_find(address, 1, false);
    REQUIRE(range && (range->kind == RANGE_MAPPING || *size <= range->address + range->size - address),
            ERROR_INVALID_VALUE);
    *bytes = to_pointer(address);
    if (range->kind == RANGE_MANAGED || range->kind == RANGE_HOST)
        return SUCCESS;
    const void *owner = range->block ? (const void *)range->block : range;
    uint64_t offset =
        address - (range->block && range->block->address ? range->block->address : range->address);
    if (*size > GRANULE - offset % GRANULE)
        *size = GRANULE - offset % GRANULE;
    if (for_writing && !find_granule(owner, offset / GRANULE))
        TRY(add_granule(owner, offset / GRANULE));
    const struct granule *granule = find_granule(owner, offset / GRANULE);
    *bytes = granule ? to_pointer(granule->backing + offset % GRANULE) : NULL;
    return SUCCESS;
}

/* Reads into `target` if there is one. Otherwise writes `source`, or without one `value`. */
static result transfer(uint64_t address, size_t size, char *target, const char *source, unsigned char value)
{
    ENTER();
    struct stream *stream;
    TRY(find_stream(LEGACY_STREAM, &stream));
    TRY(check_legacy_use(stream));
    if (target || source)
        TRY(wait_for_position(stream->header.context, stream_tail(stream)));
    for (size_t done = 0, part; done < size; done += part) {
        char *bytes;
        part = size - done;
        TRY(locate(address + done, &part, !target, &bytes));
        if (target && bytes)
            memcpy(target + done, bytes, part);
        else if (target)
            memset(target + done, 0, part);
        else if (source)
            memcpy(bytes, source + done, part);
        else
            memset(bytes, value, part);
    }
    return SUCCESS;
}
VARIANT(cuMemsetD8_v2, (uint64_t address, unsigned char value, size_t size),
        transfer(address, size, NULL, NULL, value))
VARIANT(cuMemcpyHtoD_v2, (uint64_t address, const void *source, size_t size),
        source ? transfer(address, size, NULL, source, 0) : ERROR_INVALID_VALUE)
VARIANT(cuMemcpyDtoH_v2, (void *target, uint64_t address, size_t size),
        target ? transfer(address, size, target, NULL, 0) : ERROR_INVALID_VALUE)

/* As in the real library, data passes between this buffer and the host copy by memcpy. The card's side is
 * DMA there and memmove here, so that a hook on memcpy sees the same calls. */
static char staging[GRANULE];
static char *saved;
static size_t saved_size;

result save_contents(void)
{
    size_t size = granules ? 0 : GRANULE;
    for (const struct granule *granule = granules; granule; granule = granule->next)
        size += GRANULE;
    char *copy = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    REQUIRE(copy != MAP_FAILED, ERROR_OUT_OF_MEMORY);
    saved = copy;
    saved_size = size;
    if (!granules)
        memcpy(copy, staging, GRANULE);
    for (struct granule *granule = granules; granule; granule = granule->next, copy += GRANULE) {
        memmove(staging, to_pointer(granule->backing), GRANULE);
        memcpy(copy, staging, GRANULE);
        release_addresses(granule->backing, GRANULE);
        granule->backing = 0;
    }
    return SUCCESS;
}

result load_contents(void)
{
    const char *copy = saved;
    if (!granules)
        memcpy(staging, copy, GRANULE);
    for (struct granule *granule = granules; granule; granule = granule->next, copy += GRANULE) {
        granule->backing = reserve_addresses(GRANULE, GRANULE, true);
        REQUIRE(granule->backing, ERROR_OUT_OF_MEMORY);
        memcpy(staging, copy, GRANULE);
        memmove(to_pointer(granule->backing), staging, GRANULE);
    }
    return SUCCESS;
}

void drop_saved_contents(void)
{
    munmap(saved, saved_size);
}
