/* A hash table from 64-bit keys to nodes that the caller embeds as the first member of its own structs.
 * A zeroed table is empty. The caller locks. */
#pragma once
#include <stddef.h>
#include <stdint.h>

struct table_node {
    struct table_node *next;
    uint64_t key;
};

struct table {
    struct table_node **buckets; /* NULL while first_bucket is the only one */
    struct table_node *first_bucket;
    unsigned bits;
    size_t count;
};

void *table_find(struct table *table, uint64_t key);

/* Cannot fail: without memory to grow, the chains get longer. The key must be absent. */
void table_insert(struct table *table, struct table_node *node, uint64_t key);
void table_remove(struct table *table, struct table_node *node);

/* The visitor may remove the node that it is given, and no other. */
void table_visit(struct table *table, void (*visit)(void *node, void *context), void *context);

/* Frees the buckets of an empty table. */
void table_release(struct table *table);
