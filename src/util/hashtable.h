/* A hash table from 64-bit keys to nodes that the caller embeds as the first member of its own structs.
 * A zeroed table is empty. The caller locks. */
#pragma once
#include <stddef.h>
#include <stdint.h>

struct hashtable_node {
    struct hashtable_node *next;
    uint64_t key;
};

struct hashtable {
    struct hashtable_node **buckets; /* NULL while first_bucket is the only one */
    struct hashtable_node *first_bucket;
    unsigned bits;
    size_t count;
};

void *hashtable_find(struct hashtable *table, uint64_t key);

/* Cannot fail: without memory to grow, the chains get longer. The key must be absent. */
void hashtable_insert(struct hashtable *table, struct hashtable_node *node, uint64_t key);
void hashtable_remove(struct hashtable *table, struct hashtable_node *node);

/* The visitor may remove the node that it is given, and no other. */
void hashtable_visit(struct hashtable *table, void (*visit)(void *node, void *context), void *context);

/* Empties the table. The nodes are the caller's. */
void hashtable_release(struct hashtable *table);
