/* Adds up the reservations on one GPU. One inside another draws on it, and counts only for what exceeds it.
 */
#pragma once
#include <stddef.h>
#include <stdint.h>

struct reserved_bytes {
    uint64_t reserved, held;
};

/* Start it zeroed. */
struct nested_sum {
    struct nested_item *items;
    size_t count;
};

/* `quota` and `outer` are ledgers' identities. An `outer` that is never added, such as 0, encloses nothing. A
 * quota that is added again takes the later figures. */
void nested_sum_add(struct nested_sum *sum, uint64_t quota, uint64_t outer, struct reserved_bytes bytes);

struct reserved_bytes nested_sum_total(struct nested_sum *sum);
void nested_sum_free(struct nested_sum *sum);
