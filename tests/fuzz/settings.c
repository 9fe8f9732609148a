/* One text, read in every way: as a config file, as variables (a line each, HAMi's too), and as a value. */
#include <unistd.h>

#include "config/env.h"
#include "config/file.h"
#include "config/parse.h"
#include "hami/env.h"
#include "target.h"

enum {
    VARIABLES_MAX = 64
};

/* What was accepted can be shown, and what is shown is accepted. */
static void check_limit_value(uint64_t amount)
{
    struct limits again = {0};
    struct error error;
    EXPECT(!amount || amount == LIMIT_NONE || parse_memory(limit_value_text(amount).text, &again, &error));
}

static void check_selector(const struct gpu_selector *selector)
{
    char text[64];
    struct limits again = {0};
    struct error error;
    str_format(text, sizeof text, "%s=1G", selector_text(selector).text);
    EXPECT(parse_memory(text, &again, &error) && limits_find_gpu(&again, selector));
}

static void check_limits(const struct limits *limits)
{
    EXPECT(limits->gpu_limit_count <= GPU_LIMITS_MAX && limits->compute <= SHARE_WHOLE);
    EXPECT(limits->allowed.count <= GPU_LIMITS_MAX && *allowed_gpus_text(&limits->allowed).text);
    EXPECT(limits->headroom < LIMIT_FRACTION);
    EXPECT(limits_are_within(limits, limits) && *limits_summary(limits).text);
    for (int i = 0; i < OPTIONS_MAX; i++)
        EXPECT(limits->options[i] <= (i == OPTION_PRIORITY ? PRIORITY_NONE : 2));
    for (uint32_t i = 0; i < limits->gpu_limit_count; i++)
        EXPECT(limits->gpu_limits[i].amount && limits->gpu_limits[i].gpu.digits <= 32 &&
               *selector_text(&limits->gpu_limits[i].gpu).text);
}

static void check(bool is_valid, const struct settings *settings, const struct error *error)
{
    EXPECT(is_valid || *error->text);
    EXPECT(!*settings->ledger || *settings->ledger == '/');
    EXPECT(strnlen(settings->ledger, LEDGER_PATH) < LEDGER_PATH &&
           strnlen(settings->dir, LEDGER_PATH) < LEDGER_PATH);
    check_limits(&settings->limits);
    check_limits(&settings->user);
}

static void read_as_values(const char *text)
{
    for (const struct setting *setting = setting_table; setting < setting_table + setting_count; setting++) {
        struct settings settings = {0};
        struct error error = {""};
        bool is_valid = setting_apply(setting, setting->name, text, &settings, &error);
        check(is_valid, &settings, &error);
        if (is_valid && strcmp(setting->name, "GPUQUOTA_MEMORY") == 0)
            check_limit_value(settings.limits.memory);
        for (uint32_t i = 0; is_valid && i < settings.limits.gpu_limit_count; i++)
            check_selector(&settings.limits.gpu_limits[i].gpu);
    }
    int64_t duration;
    struct error error = {""};
    EXPECT(parse_duration(text, &duration, &error) ? duration >= 0 : *error.text != '\0');
    EXPECT(setting_nearest(text));
}

static void read_as_variables(char *text)
{
    char *entries[VARIABLES_MAX + 1] = {0}, **real = environ;
    for (int i = 0; text && i < VARIABLES_MAX; i++)
        entries[i] = strsep(&text, "\n");
    struct settings settings;
    struct hami_env hami;
    struct error error = {""};
    environ = entries;
    bool is_valid = settings_from_environment(&(struct environment){0}, &settings, &error);
    hami_env_read(&(struct environment){0}, &hami);
    environment_warn_of_unknown();
    int32_t rank = environment_rank();
    environ = real;
    check(is_valid, &settings, &error);
    check(hami.is_valid, &hami.settings, &hami.error);
    EXPECT(rank >= -1 && !strchr(hami.pod, '/') && !strchr(hami.container, '/'));
    EXPECT(hami.priority >= -INT16_MAX && hami.priority <= INT16_MAX);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char *text = malloc(size + 1);
    struct settings settings;
    struct error error = {""};
    EXPECT(text);
    take_bytes(&(struct input){data, size}, text, size + 1);
    read_as_values(text);
    check(settings_from_text("conf", text, size, &settings, &error), &settings, &error);
    take_bytes(&(struct input){data, size}, text, size + 1);
    read_as_variables(text);
    free(text);
    return 0;
}
