/* A growing array is a pointer and a count, both 0 at first. Its capacity is the next power of two. */
#pragma once
#include <stdlib.h>
#include <string.h>

/* Appends a zeroed item and returns its address, or NULL for lack of memory. The array may move. */
#define ARRAY_PUSH(items, count) \
    ((__typeof__(items))array_push(&(items), &(count), sizeof(__typeof__(*(items)))))

static inline void *array_push(void *items_address, size_t *count, size_t item_size)
{
    char *items;
    memcpy(&items, items_address, sizeof items);
    if ((*count & (*count - 1)) == 0) {
        items = realloc(items, (*count ? 2 * *count : 1) * item_size);
        if (!items)
            return NULL;
        memcpy(items_address, &items, sizeof items);
    }
    return memset(items + (*count)++ * item_size, 0, item_size);
}
