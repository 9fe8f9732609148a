#include "util/hashtable.h"

#include <stdlib.h>

static struct hashtable_node **bucket_of(struct hashtable *table, uint64_t key)
{
    if (!table->buckets)
        return &table->first_bucket;
    return &table->buckets[(key * UINT64_C(0x9E3779B97F4A7C15)) >> (64 - table->bits)];
}

static void link_node(void *node, void *table)
{
    struct hashtable_node *linked = node, **bucket = bucket_of(table, linked->key);
    linked->next = *bucket;
    *bucket = linked;
}

static void grow(struct hashtable *table)
{
    struct hashtable larger = {.bits = table->buckets ? table->bits + 1 : 5, .count = table->count};
    larger.buckets = calloc((size_t)1 << larger.bits, sizeof(void *));
    if (!larger.buckets)
        return;
    hashtable_visit(table, link_node, &larger);
    free(table->buckets);
    *table = larger;
}

void *hashtable_find(struct hashtable *table, uint64_t key)
{
    struct hashtable_node *node = *bucket_of(table, key);
    while (node && node->key != key)
        node = node->next;
    return node;
}

void hashtable_insert(struct hashtable *table, struct hashtable_node *node, uint64_t key)
{
    if (table->count >> table->bits)
        grow(table);
    node->key = key;
    link_node(node, table);
    table->count++;
}

void hashtable_remove(struct hashtable *table, struct hashtable_node *node)
{
    struct hashtable_node **link = bucket_of(table, node->key);
    while (*link != node)
        link = &(*link)->next;
    *link = node->next;
    table->count--;
}

void hashtable_visit(struct hashtable *table, void (*visit)(void *node, void *context), void *context)
{
    for (size_t i = 0; i < (size_t)1 << table->bits; i++) {
        struct hashtable_node *node = table->buckets ? table->buckets[i] : table->first_bucket;
        while (node) {
            struct hashtable_node *next = node->next;
            visit(node, context);
            node = next;
        }
    }
}

void hashtable_release(struct hashtable *table)
{
    free(table->buckets);
    *table = (struct hashtable){0};
}
