/* Which shapes of memory use count as steady growth. */
#include "lib/memory/growth.h"
#include "unit.h"
#include "util/clock.h"

static struct growth growth;
static struct growth_sample now;

static int reset(__attribute__((unused)) void **state)
{
    growth = (struct growth){0};
    now = (struct growth_sample){.at = 1000 * SECOND};
    return 0;
}

/* A step of 0 stands for a mixture of sizes, 22 MiB on average. */
static void grow(int steps, uint64_t step, int64_t pause, bool launches)
{
    for (int i = 0; i < steps; i++) {
        now.at += pause;
        now.bytes += step ? step : (2 + i % 5 * 10) * MIB;
        now.launches += launches;
        growth_add(&growth, now);
    }
}

static uint64_t steady_bytes(void)
{
    int64_t duration;
    return growth_if_steady(&growth, now, &duration);
}

TEST(a_slow_leak_is_measured_without_the_model_that_was_loaded_before_it)
{
    int64_t duration = 0;
    grow(3000, 0, 10 * MILLISECOND, false);
    grow(500, 0, 60 * SECOND, true);
    assert_in_range(growth_if_steady(&growth, now, &duration), 10000 * MIB, 14000 * MIB);
    assert_in_range(duration, 450 * 60 * SECOND, 502 * 60 * SECOND);
}

TEST(a_leak_that_begins_after_a_day_of_steady_use_is_found)
{
    grow(200, 0, 10 * MILLISECOND, false);
    now.at += 86400 * SECOND;
    grow(100, 64 * MIB, 100 * MILLISECOND, true);
    assert_in_range(steady_bytes(), 6000 * MIB, 6400 * MIB);
}

TEST(loading_a_large_model_is_no_leak)
{
    grow(3000, 0, 100 * MILLISECOND, false);
    assert_int_equal(steady_bytes(), 0);
}

TEST(a_first_forward_pass_is_no_leak)
{
    grow(200, 0, 20 * MILLISECOND, true);
    assert_int_equal(steady_bytes(), 0);
}

TEST(a_quick_fill_is_no_leak)
{
    grow(200, 64 * MIB, MILLISECOND, false);
    assert_int_equal(steady_bytes(), 0);
}

TEST(growth_that_has_stopped_or_was_freed_is_no_leak)
{
    grow(100, 64 * MIB, SECOND, true);
    assert_int_not_equal(steady_bytes(), 0);
    now.at += 100 * SECOND;
    assert_int_equal(steady_bytes(), 0);
    now.at -= 100 * SECOND;
    now.bytes = GIB;
    assert_int_equal(steady_bytes(), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(a_slow_leak_is_measured_without_the_model_that_was_loaded_before_it, reset),
        cmocka_unit_test_setup(a_leak_that_begins_after_a_day_of_steady_use_is_found, reset),
        cmocka_unit_test_setup(loading_a_large_model_is_no_leak, reset),
        cmocka_unit_test_setup(a_first_forward_pass_is_no_leak, reset),
        cmocka_unit_test_setup(a_quick_fill_is_no_leak, reset),
        cmocka_unit_test_setup(growth_that_has_stopped_or_was_freed_is_no_leak, reset),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
