/* Which limit applies to a GPU, and who may change it. */
#include "config/parse.h"
#include "ledger/format.h"
#include "unit.h"

static struct ledger_file file;
static struct ledger ledger = {.file = &file};

static struct limits memory(const char *text)
{
    struct limits limits = {0};
    struct error error;
    assert_true(parse_memory(text, &limits, &error));
    return limits;
}

static void change(const char *text, enum limits_change how)
{
    struct limits limits = memory(text);
    assert_true(ledger_change_limits(&ledger, &limits, how));
}

static void start(const char *text)
{
    memset(&file.header, 0, sizeof file.header);
    change(text, LIMITS_REPLACE);
}

static uint64_t limit(int index, const char *uuid)
{
    struct gpu_id id = {.index = index};
    uuid_parse(uuid, id.uuid);
    return ledger_limit(&ledger, &id, 16 * GIB);
}

TEST(the_most_specific_selector_wins)
{
    start("GPU-abc=4G,GPU-a=3G,1=2G,1G");
    assert_int_equal(limit(1, "abcd"), 4 * GIB);
    assert_int_equal(limit(1, "abdd"), 3 * GIB);
    assert_int_equal(limit(1, "ffff"), 2 * GIB);
    assert_int_equal(limit(0, "ffff"), GIB);
    start("1=2G");
    assert_int_equal(limit(0, "ffff"), NO_LIMIT);
}

TEST(fractions_are_of_the_ceiling_and_headroom_comes_on_top)
{
    start("25%");
    assert_int_equal(limit(0, ""), 4 * GIB);
    assert_true(ledger_change_limits(&ledger, &(struct limits){.headroom = MIB + 1}, LIMITS_UPDATE));
    assert_int_equal(limit(0, ""), 4 * GIB + MIB);
}

TEST(filling_in_lifts_nothing)
{
    start("1G");
    struct limits lifted = memory("0=8G,8G");
    lifted.headroom = GIB;
    lifted.options[OPTION_MODE] = MODE_WARN;
    assert_true(ledger_change_limits(&ledger, &lifted, LIMITS_FILL));
    assert_int_equal(limit(0, ""), GIB);
    assert_int_equal(ledger_option(&ledger, OPTION_MODE), 0);
    memset(&file.header, 0, sizeof file.header);
    change("2G", LIMITS_FILL);
    assert_int_equal(limit(0, ""), 2 * GIB);
}

TEST(an_update_outlasts_the_same_limits_but_not_new_ones)
{
    start("0=1G,2G");
    change("1=3G", LIMITS_UPDATE);
    change("0=1G,2G", LIMITS_REPLACE);
    assert_int_equal(limit(0, ""), GIB);
    assert_int_equal(limit(1, ""), 3 * GIB);
    change("4G", LIMITS_UPDATE);
    assert_int_equal(limit(0, ""), 4 * GIB);
    change("2=5G", LIMITS_REPLACE);
    struct limits read, expected = memory("2=5G");
    ledger_read_limits(&ledger, &read);
    assert_int_equal(read.memory, 0);
    assert_int_equal(read.gpu_limit_count, 1);
    assert_memory_equal(read.gpu_limits, expected.gpu_limits, sizeof read.gpu_limits[0]);
}

TEST(a_full_table_of_gpu_limits_is_reported)
{
    start("1G");
    for (int gpu = 0; gpu <= GPU_LIMITS_MAX; gpu++) {
        struct limits limits = {.gpu_limit_count = 1, .gpu_limits = {{.gpu.index = gpu, .amount = GIB}}};
        assert_int_equal(ledger_change_limits(&ledger, &limits, LIMITS_UPDATE), gpu < GPU_LIMITS_MAX);
    }
}

TEST(limits_are_within_others_only_if_no_gpu_gains)
{
    static const struct {
        const char *inner, *outer;
        bool is_within;
    } cases[] = {{"1G", "2G", true},
                 {"2G", "1G", false},
                 {"0=1G", "2G", false},
                 {"2G", "0=2G", true},
                 {"1G,1=3G", "2G", false},
                 {"2G", "4G,1=1G", false},
                 {"10%", "20%", true},
                 {"10%", "8G", false},
                 {"1G", "90%", false},
                 {"0-1=1G", "1=2G", true},
                 {"4G,GPU-ab=1G", "GPU-a=2G", false}};
    FOR_EACH (row, cases) {
        struct limits inner = memory(row->inner), outer = memory(row->outer);
        assert_int_equal(limits_are_within(&inner, &outer), row->is_within);
    }
}

TEST(a_limit_by_index_stays_with_its_gpu_until_the_container_restarts)
{
    start("0=2G,1=8G");
    struct gpu_id id = {.uuid = {0xAB}, .index = 0};
    ledger_note_container_start(&ledger, 1);
    assert_int_equal(ledger_add_gpu(&ledger, &id), 0);
    id.index = 1;
    ledger_add_gpu(&ledger, &id);
    ledger_note_container_start(&ledger, 1);
    assert_int_equal(limit(1, "ab"), 2 * GIB);
    assert_int_equal(limit(5, "ab"), 2 * GIB);
    assert_int_equal(limit(1, "cd"), 8 * GIB);
    ledger_note_container_start(&ledger, 2);
    assert_int_equal(limit(1, "ab"), 8 * GIB);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_most_specific_selector_wins),
        cmocka_unit_test(fractions_are_of_the_ceiling_and_headroom_comes_on_top),
        cmocka_unit_test(filling_in_lifts_nothing),
        cmocka_unit_test(an_update_outlasts_the_same_limits_but_not_new_ones),
        cmocka_unit_test(a_full_table_of_gpu_limits_is_reported),
        cmocka_unit_test(limits_are_within_others_only_if_no_gpu_gains),
        cmocka_unit_test(a_limit_by_index_stays_with_its_gpu_until_the_container_restarts),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
