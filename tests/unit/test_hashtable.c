/* The hash table behind the handles. Its cost is counted in nodes visited, not in time. */
#include "unit.h"
#include "util/hashtable.h"

enum {
    MANY = 100000
};

static struct hashtable_node nodes[MANY];

static void remove_node(void *node, void *table)
{
    hashtable_remove(table, node);
}

/* A lookup visits at most a node's chain. */
static double mean_chain(const struct hashtable *table, size_t count)
{
    size_t visits = 0;
    for (size_t i = 0; i < count; i++)
        for (const struct hashtable_node *node = &nodes[i]; node; node = node->next)
            visits++;
    return (double)visits / (double)table->count;
}

TEST(a_lookup_costs_the_same_among_a_hundred_thousand_as_among_ten)
{
    /* Handles count up within a client, and every client starts at the same one. */
    static const uint64_t steps[] = {1, 2, 256, UINT64_C(1) << 32};
    FOR_EACH (step, steps) {
        struct hashtable table = {0};
        for (size_t i = 0, next_check = 10; i < MANY; i++) {
            hashtable_insert(&table, &nodes[i], 0xC1D000175C000000 + i * *step);
            if (table.count == next_check) {
                assert_true(mean_chain(&table, table.count) < 4);
                next_check *= 10;
            }
        }
        hashtable_visit(&table, remove_node, &table);
        assert_int_equal(table.count, 0);
        hashtable_release(&table);
    }
}

TEST(it_finds_what_was_inserted_and_not_removed)
{
    struct hashtable table = {0};
    assert_null(hashtable_find(&table, 0));
    for (size_t i = 0; i < 1000; i++)
        hashtable_insert(&table, &nodes[i], i * i);
    for (size_t i = 0; i < 1000; i += 3)
        hashtable_remove(&table, &nodes[i]);
    for (size_t i = 0; i < 1000; i++)
        assert_ptr_equal(hashtable_find(&table, i * i), i % 3 ? &nodes[i] : NULL);
    hashtable_visit(&table, remove_node, &table);
    assert_null(hashtable_find(&table, 1));
    hashtable_release(&table);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_lookup_costs_the_same_among_a_hundred_thousand_as_among_ten),
        cmocka_unit_test(it_finds_what_was_inserted_and_not_removed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
