#include "quota/nested_sum.h"

#include <stdlib.h>

#include "quota/hierarchy.h"
#include "util/array.h"
#include "util/math.h"

struct nested_item {
    uint64_t quota, outer;
    struct reserved_bytes own, inner;
    struct nested_item *parent;
};

static struct nested_item *find(const struct nested_sum *sum, uint64_t quota)
{
    for (size_t i = 0; i < sum->count; i++)
        if (sum->items[i].quota == quota)
            return &sum->items[i];
    return NULL;
}

void nested_sum_add(struct nested_sum *sum, uint64_t quota, uint64_t outer, struct reserved_bytes bytes)
{
    struct nested_item *item = find(sum, quota);
    if (item || (item = ARRAY_PUSH(sum->items, sum->count)))
        *item = (struct nested_item){quota, outer, .own = bytes};
}

/* Forged records can form a cycle. */
static int depth_of(const struct nested_item *item)
{
    int depth = 0;
    while ((item = item->parent) && depth < LEVELS_MAX)
        depth++;
    return depth;
}

struct reserved_bytes nested_sum_total(struct nested_sum *sum)
{
    struct reserved_bytes total = {0};
    for (size_t i = 0; i < sum->count; i++) {
        sum->items[i].parent = sum->items[i].outer ? find(sum, sum->items[i].outer) : NULL;
        sum->items[i].inner = (struct reserved_bytes){0};
    }
    for (int depth = LEVELS_MAX - 1; depth >= 0; depth--)
        for (size_t i = 0; i < sum->count; i++) {
            const struct nested_item *item = &sum->items[i];
            if (depth_of(item) != depth)
                continue;
            struct reserved_bytes *around = item->parent ? &item->parent->inner : &total;
            around->reserved += max_u64(item->own.reserved, item->inner.reserved);
            around->held += max_u64(item->own.held, item->inner.held);
        }
    return total;
}

void nested_sum_free(struct nested_sum *sum)
{
    free(sum->items);
    *sum = (struct nested_sum){0};
}
