/* Sizes and shares as people type them. */
#include "config/parse.h"
#include "unit.h"

static struct error error;

TEST(sizes_are_powers_of_1024)
{
    static const struct {
        const char *text;
        uint64_t amount;
    } cases[] = {{"4G", 4 * GIB},
                 {"4g", 4 * GIB},
                 {"4Gi", 4 * GIB},
                 {"4GB", 4 * GIB},
                 {"4 GiB", 4 * GIB},
                 {"4096m", 4 * GIB},
                 {" \"4G\" ", 4 * GIB},
                 {"1.5G", 1536 * MIB},
                 {".5G", 512 * MIB},
                 {"2048K", 2 * MIB},
                 {"1048576B", MIB},
                 {"16T", 16384 * GIB},
                 {"25%", LIMIT_FRACTION | 250000},
                 {"12.5 %", LIMIT_FRACTION | 125000}};
    FOR_EACH (row, cases) {
        struct limits limits = {0}, again = {0};
        assert_true(parse_memory(row->text, &limits, &error));
        assert_int_equal(limits.memory, row->amount);
        assert_true(parse_memory(limit_value_text(limits.memory).text, &again, &error));
        assert_int_equal(again.memory, row->amount);
    }
}

TEST(durations_are_spelled_as_for_timeout_and_systemd)
{
    static const struct {
        const char *text;
        int64_t milliseconds; /* -1 for an error */
    } cases[] = {{"90", 90000},     {"90s", 90000},    {"0.5s", 500},      {".5", 500},
                 {"10m", 600000},   {"10min", 600000}, {"1h30m", 5400000}, {" 1h 30 min ", 5400000},
                 {"7d", 604800000}, {"250ms", 250},    {"0", 0},           {"", -1},
                 {"-1", -1},        {"1h30", -1},      {"1 2s", -1},       {"1,5h", -1},
                 {"1.2.3s", -1},    {"5M", -1},        {"h", -1},          {"99999999999d", -1}};
    FOR_EACH (row, cases) {
        int64_t duration = 0;
        assert_int_equal(parse_duration(row->text, &duration, &error) ? duration / 1000000 : -1,
                         row->milliseconds);
    }
}

TEST(what_is_ambiguous_or_absurd_is_refused_with_its_cause)
{
    static const char *const cases[][2] = {{"-1", "negative"},
                                           {"4,5G", "comma"},
                                           {"4,096M", "comma"},
                                           {"4X", "not a unit"},
                                           {"1e9", "not a unit"},
                                           {"1.2.3G", "not a unit"},
                                           {"", "empty"},
                                           {"' '", "empty"},
                                           {"4096", "no unit"},
                                           {"G", "not a number"},
                                           {"0G", "zero"},
                                           {"4K", "less than 1 MiB"},
                                           {"17T", "too large"},
                                           {"16.001T", "too large"},
                                           {"18446744073709551617B", "too large"},
                                           {"101%", "100%"},
                                           {"0.001%", "0.01%"},
                                           {"1G,2G", "already 1 GiB"},
                                           {"0=1G,0=2G", "GPU 0 already"},
                                           {"x=1G", "names no GPU"},
                                           {"=1G", "names no GPU"},
                                           {"0=", "empty"}};
    FOR_EACH (row, cases) {
        struct limits limits = {0};
        assert_false(parse_memory((*row)[0], &limits, &error));
        assert_contains(error.text, (*row)[1]);
    }
}

TEST(a_list_gives_limits_for_single_gpus)
{
    struct limits limits = {0};
    assert_true(parse_memory("1=2G, GPU-2ef8 = 50%, 4G, 1=2G", &limits, &error));
    assert_int_equal(limits.memory, 4 * GIB);
    assert_int_equal(limits.gpu_limit_count, 2);
    assert_string_equal(selector_text(&limits.gpu_limits[0].gpu).text, "1");
    assert_int_equal(limits.gpu_limits[0].amount, 2 * GIB);
    assert_string_equal(selector_text(&limits.gpu_limits[1].gpu).text, "GPU-2ef8");
    assert_string_equal(limit_value_text(limits.gpu_limits[1].amount).text, "50%");
}

TEST(limits_on_length_and_number_are_stated)
{
    struct limits limits = {0};
    char text[4000] = "";
    for (int gpu = 0; gpu <= GPU_LIMITS_MAX; gpu++) {
        str_format(text, sizeof text, "%d=1G", gpu);
        assert_int_equal(parse_memory(text, &limits, &error), gpu < GPU_LIMITS_MAX);
    }
    assert_contains(error.text, "at most 32");
    memset(text, '1', sizeof text - 1);
    assert_false(parse_memory(text, &limits, &error));
    assert_contains(error.text, "longer than");
}

TEST(shares_are_percentages_from_1_to_100)
{
    static const struct {
        const char *text;
        uint32_t share;
    } cases[] = {{"25", 2500}, {"25%", 2500}, {"1", 100}, {"100", 10000}, {"33.33", 3333},
                 {"0.25", 0},  {"101", 0},    {"-5", 0},  {"25G", 0},     {"", 0}};
    FOR_EACH (row, cases) {
        uint32_t share = 0;
        assert_int_equal(parse_share(row->text, &share, &error), row->share != 0);
        assert_int_equal(share, row->share);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sizes_are_powers_of_1024),
        cmocka_unit_test(durations_are_spelled_as_for_timeout_and_systemd),
        cmocka_unit_test(what_is_ambiguous_or_absurd_is_refused_with_its_cause),
        cmocka_unit_test(a_list_gives_limits_for_single_gpus),
        cmocka_unit_test(limits_on_length_and_number_are_stated),
        cmocka_unit_test(shares_are_percentages_from_1_to_100),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
