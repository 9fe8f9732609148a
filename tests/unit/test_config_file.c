/* The config file as people save it, and the table of settings. */
#include <stdlib.h>
#include <unistd.h>

#include "config/file_check.h"
#include "config/parse.h"
#include "unit.h"

static struct settings settings;
static struct error error;

static bool parse(const char *text)
{
    char copy[256];
    str_copy(copy, sizeof copy, text);
    return settings_from_text("the.conf", copy, strlen(copy), &settings, &error);
}

TEST(every_usual_way_of_writing_a_line_works)
{
    static const char *const texts[] = {
        "GPUQUOTA_MEMORY=4G", "memory = 4G\n", "\xEF\xBB\xBFGPUQUOTA_MEMORY=4G\r\n",
        "export GPUQUOTA_MEMORY=\"4 GiB\" # for training", "# a comment\r\r; another\rMEMORY='4G'\r"};
    FOR_EACH (text, texts) {
        assert_true(parse(*text));
        assert_int_equal(settings.limits.memory, 4 * GIB);
    }
    assert_true(parse("dir='/a #b'\nledger=/c#d"));
    assert_string_equal(settings.dir, "/a #b");
    assert_string_equal(settings.ledger, "/c#d");
}

TEST(a_bad_line_is_named_and_the_rest_still_read)
{
    static const char *const cases[][2] = {{"\r\n4G", "the.conf, line 2: \"4G\" is not a setting"},
                                           {"memroy=4G", "did you mean GPUQUOTA_MEMORY?"},
                                           {"managed=no", "charge or ignore"},
                                           {"ledger=here", "must start with /"},
                                           {"memory=1G\nmemory=2G", "line 2"},
                                           {"memory=4X\nnonsense\non_error=Allow", "line 1"}};
    FOR_EACH (row, cases) {
        assert_false(parse((*row)[0]));
        assert_contains(error.text, (*row)[1]);
    }
    assert_int_equal(settings.limits.options[OPTION_ON_ERROR], ON_ERROR_ALLOW);
}

TEST(a_file_may_be_missing_but_not_unreadable)
{
    char wide[] = "M\0E\0M\0";
    assert_true(settings_from_file("/no/such.conf", &settings, &error));
    assert_false(limits_have_any(&settings.limits));
    assert_false(settings_from_file("/", &settings, &error));
    assert_contains(error.text, "cannot read /");
    assert_false(settings_from_file("/dev/zero", &settings, &error));
    assert_contains(error.text, "larger than");
    assert_false(settings_from_text("the.conf", wide, sizeof wide - 1, &settings, &error));
    assert_contains(error.text, "UTF-16");
}

TEST(the_nearest_name_is_the_one_that_was_meant)
{
    static const char *const cases[][2] = {{"GPUQUOTA_MEM", "GPUQUOTA_MEMORY"},
                                           {"GPUQUOTA_MEMORY_LIMIT", "GPUQUOTA_MEMORY"},
                                           {"GPUQUOTA_MEMORY_TOTAL", "GPUQUOTA_TOTAL_MEMORY"},
                                           {"GPUQUOTA_GPUS", "GPUQUOTA_ALLOWED_GPUS"},
                                           {"GPUQUOTA_ONERROR", "GPUQUOTA_ON_ERROR"},
                                           {"GPUQUOTA_COMPUT", "GPUQUOTA_COMPUTE"}};
    FOR_EACH (row, cases)
        assert_string_equal(setting_nearest((*row)[0])->name, (*row)[1]);
}

TEST(only_modes_and_the_headroom_can_be_locked)
{
    static const char *const cases[][2] = {{"lock=memory", "cannot be locked"},
                                           {"lock=headrom", "did you mean GPUQUOTA_HEADROOM?"},
                                           {"lock=", "it is empty"},
                                           {"[users]\nlock=mode", "cannot be set for a user"}};
    FOR_EACH (row, cases) {
        assert_false(parse((*row)[0]));
        assert_contains(error.text, (*row)[1]);
    }
}

TEST(a_list_of_gpus_is_read_as_people_write_it)
{
    static const char *const cases[][2] = {{"allowed_gpus = 0, 1 2,5", "0-2,5"},
                                           {"Allowed-GPUs = \"3\u20134\", '3'", "3-4"},
                                           {"allowed_gpus = gpu-2EF8/1", "GPU-2ef8/1"},
                                           {"allowed_gpus = None", "none"},
                                           {"allowed_gpus = ALL", "all"}};
    FOR_EACH (row, cases) {
        assert_true(parse((*row)[0]));
        assert_string_equal(allowed_gpus_text(&settings.limits.allowed).text, (*row)[1]);
    }
}

TEST(a_bad_total_or_list_of_gpus_is_named)
{
    static const char *const cases[][2] = {{"allowed_gpus =", "it is empty"},
                                           {"allowed_gpus = 0;1", "\"0;1\" names no GPU"},
                                           {"allowed_gpus = 0123", "\"0123\" names no GPU"},
                                           {"allowed_gpus = 3-1", "rising ranges"},
                                           {"allowed_gpus = MIG-77c1", "GPU-2ef8/1"},
                                           {"allowed_gpus = 0-32", "at most 32"},
                                           {"allowed_gpus = 0\nallowed_gpus = 1", "in one line"},
                                           {"total_memory = 50%", "one size for all GPUs"},
                                           {"total_memory = 0=4G", "one size for all GPUs"},
                                           {"total_memory = 16", "no unit"},
                                           {"total_memory = 4G\ntotal_memory = 8G", "already 4 GiB"},
                                           {"[group]", "is not a section"}};
    FOR_EACH (row, cases) {
        assert_false(parse((*row)[0]));
        assert_contains(error.text, (*row)[1]);
    }
}

static void append_problem(const char *problem, void *text)
{
    str_format((char *)text + strlen(text), 512, "%s\n", problem);
}

static unsigned check_text(const char *text, char problems[4096])
{
    char path[] = "/tmp/gpuquota-test-XXXXXX";
    int fd = mkstemp(path);
    assert_int_equal(write(fd, text, strlen(text)), strlen(text));
    close(fd);
    *problems = '\0';
    unsigned count = config_file_check(path, append_problem, problems);
    unlink(path);
    return count;
}

TEST(the_check_covers_every_user)
{
    char problems[4096];
    assert_int_equal(check_text("[users]\nmemory=2G\n[user root, 61007]\nmemory=none\n", problems), 0);
    assert_int_equal(check_text("[user no-such-user, 61007]\nmemory=2G\n[user 61008]\nmemroy=3G\n"
                                "[user 61008 61007]\nmemory=4G\n",
                                problems),
                     3);
    assert_contains(problems, "line 1: there is no user \"no-such-user\"");
    assert_contains(problems, "line 4: GPUQUOTA_MEMROY is not a setting");
    assert_contains(problems,
                    "line 6, for user 61007: GPUQUOTA_MEMORY \"4G\": the limit for every GPU is already");
    assert_int_equal(config_file_check("/no/such.conf", append_problem, problems), 0);
    assert_int_equal(config_file_check("/", append_problem, problems), 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_usual_way_of_writing_a_line_works),
        cmocka_unit_test(a_bad_line_is_named_and_the_rest_still_read),
        cmocka_unit_test(a_file_may_be_missing_but_not_unreadable),
        cmocka_unit_test(the_nearest_name_is_the_one_that_was_meant),
        cmocka_unit_test(only_modes_and_the_headroom_can_be_locked),
        cmocka_unit_test(a_list_of_gpus_is_read_as_people_write_it),
        cmocka_unit_test(a_bad_total_or_list_of_gpus_is_named),
        cmocka_unit_test(the_check_covers_every_user),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
