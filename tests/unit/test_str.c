/* Text helpers and GPU names. */
#include "unit.h"
#include "util/gpu_id.h"
#include "util/hash.h"

TEST(sizes_have_three_digits)
{
    static const struct {
        uint64_t bytes;
        const char *text;
    } cases[] = {{0, "0 B"},
                 {1023, "1023 B"},
                 {KIB, "1 KiB"},
                 {518 * MIB, "518 MiB"},
                 {1536 * MIB, "1.5 GiB"},
                 {3594 * MIB, "3.51 GiB"},
                 {10 * GIB + 300 * MIB, "10.3 GiB"},
                 {100 * GIB, "100 GiB"},
                 {UINT64_MAX, "16 EiB"}};
    FOR_EACH (row, cases)
        assert_string_equal(size_text(row->bytes).text, row->text);
}

TEST(copies_are_terminated_and_tell_of_a_cut)
{
    char small[4];
    assert_true(str_copy(small, sizeof small, "abc"));
    assert_false(str_copy(small, sizeof small, "wxyz"));
    assert_string_equal(small, "wxy");
    assert_false(str_format(small, sizeof small, "%s", "1234"));
    assert_true(str_ends_with("a.so", ".so") && !str_ends_with("so", ".so"));
}

TEST(trimming_takes_spaces_and_matching_quotes)
{
    static const char *const cases[][2] = {
        {" 4G\r\n", "4G"}, {"' \"4 G\" '", "4 G"}, {"\"4G'", "\"4G'"}, {"\"", "\""}, {"''", ""}, {"", ""}};
    FOR_EACH (row, cases) {
        char copy[32];
        str_copy(copy, sizeof copy, (*row)[0]);
        assert_string_equal(str_trim(copy), (*row)[1]);
    }
}

TEST(sanitizing_keeps_only_printable_utf8)
{
    static const struct {
        const char *given;
        size_t kept;
    } cases[] = {{"a\xC3\xBC\xE2\x82\xAC\xF0\x9F\x99\x82", 10},
                 {"\x1B\n\x7F", 0},
                 {"\xC2\x9B", 0},         /* a C1 control */
                 {"\xE2\x80\xA8", 0},     /* a line separator */
                 {"\xC0\xAF", 0},         /* overlong */
                 {"\xED\xA0\x80", 0},     /* a surrogate */
                 {"\xF4\x90\x80\x80", 0}, /* beyond Unicode */
                 {"a\xE2\x82", 1},        /* cut short */
                 {"\x80\xFF", 0}};
    FOR_EACH (row, cases) {
        char copy[32];
        str_copy(copy, sizeof copy, row->given);
        str_sanitize(copy);
        assert_memory_equal(copy, row->given, row->kept);
        assert_int_equal(strspn(copy + row->kept, "?"), strlen(row->given) - row->kept);
    }
}

TEST(distance_counts_edits)
{
    char lengthy[200] = "";
    memset(lengthy, 'x', sizeof lengthy - 1);
    assert_int_equal(str_distance("kitten", "sitting"), 3);
    assert_int_equal(str_distance("", lengthy), 63);
}

TEST(the_hash_that_ledgers_store_is_fnv_1a)
{
    assert_int_equal(hash_bytes("foobar", 6), 0x85944171f73967e8);
}

TEST(uuids_go_to_text_and_back)
{
    static const char text[] = "GPU-2ef8d4a2-a4bf-0011-2233-445566778899";
    static const char *const bad[] = {"", "GPU-", "-2e", "2g", "2ef8d4a2a4bf001122334455667788990"};
    struct gpu_id id = {.index = -1, .instance = 3};
    assert_int_equal(uuid_parse(text, id.uuid), 32);
    assert_string_equal(uuid_text(id.uuid, 32).text, text);
    assert_string_equal(gpu_label(&id).text, "GPU-2ef8d4a2 instance 2");
    assert_int_equal(uuid_parse("gpu-2EF", id.uuid), 3);
    assert_string_equal(uuid_text(id.uuid, 4).text, "GPU-2ef0");
    FOR_EACH (row, bad)
        assert_int_equal(uuid_parse(*row, id.uuid), 0);
}

TEST(rounding_never_wraps)
{
    assert_int_equal(round_up(4325376, 2 * MIB), 6 * MIB);
    assert_int_equal(round_up(2 * MIB, 2 * MIB), 2 * MIB);
    assert_int_equal(round_up(UINT64_MAX, 2 * MIB), UINT64_MAX - 2 * MIB + 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sizes_have_three_digits),
        cmocka_unit_test(copies_are_terminated_and_tell_of_a_cut),
        cmocka_unit_test(trimming_takes_spaces_and_matching_quotes),
        cmocka_unit_test(sanitizing_keeps_only_printable_utf8),
        cmocka_unit_test(distance_counts_edits),
        cmocka_unit_test(the_hash_that_ledgers_store_is_fnv_1a),
        cmocka_unit_test(uuids_go_to_text_and_back),
        cmocka_unit_test(rounding_never_wraps),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
