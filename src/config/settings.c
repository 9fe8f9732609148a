#include "config/settings.h"

#include <string.h>
#include <strings.h>

#include "config/parse.h"

static bool set_memory(const struct setting *setting, const char *text, struct settings *to,
                       struct error *error)
{
    (void)setting;
    return parse_memory(text, &to->limits, error);
}

static bool set_compute(const struct setting *setting, const char *text, struct settings *to,
                        struct error *error)
{
    (void)setting;
    uint32_t earlier = to->limits.compute;
    if (!parse_share(text, &to->limits.compute, error))
        return false;
    return !earlier || earlier == to->limits.compute ||
           fail(error, "the share is already %s; give one", share_text(earlier).text);
}

static bool set_headroom(const struct setting *setting, const char *text, struct settings *to,
                         struct error *error)
{
    (void)setting;
    to->has_headroom = true;
    return parse_size(text, &to->limits.headroom, error);
}

static bool set_option(const struct setting *setting, const char *text, struct settings *to,
                       struct error *error)
{
    char copy[32];
    str_copy(copy, sizeof copy, text);
    const char *word = str_trim(copy);
    for (uint32_t i = 0; i < COUNT_OF(setting->words); i++)
        if (strcasecmp(word, setting->words[i]) == 0) {
            to->limits.options[setting->option] = i + 1;
            return true;
        }
    return fail(error, "it must be %s or %s", setting->words[0], setting->words[1]);
}

static bool set_ledger(const struct setting *setting, const char *text, struct settings *to,
                       struct error *error)
{
    (void)setting;
    return parse_path(text, to->ledger, error);
}

static bool set_dir(const struct setting *setting, const char *text, struct settings *to, struct error *error)
{
    (void)setting;
    return parse_path(text, to->dir, error);
}

const struct setting setting_table[] = {
    {"GPUQUOTA_MEMORY",
     {"memory", "[GPU=]SIZE",
      "the limit on each GPU, such as 4G, 512M, 1.5GiB or 25%; with GPU= (an NVML index, a UUID or its "
      "prefix), on that GPU"},
     .parse = set_memory},
    {"GPUQUOTA_COMPUTE",
     {"compute", "PERCENT", "the share of each GPU's time, from 1 to 100"},
     .parse = set_compute},
    {"GPUQUOTA_COMPUTE_POLICY",
     {"compute-policy", "cap|burst",
      "cap (the default) always holds the share; burst may use an idle GPU in full"},
     set_option,
     OPTION_COMPUTE_POLICY,
     {"cap", "burst"}},
    {"GPUQUOTA_MANAGED", {0}, set_option, OPTION_MANAGED, {"charge", "ignore"}},
    {"GPUQUOTA_MODE", {0}, set_option, OPTION_MODE, {"enforce", "warn"}},
    {"GPUQUOTA_HEADROOM", {0}, .parse = set_headroom},
    {"GPUQUOTA_ON_ERROR", {0}, set_option, OPTION_ON_ERROR, {"fail", "allow"}},
    {"GPUQUOTA_TIMING", {0}, set_option, OPTION_TIMING, {"off", "on"}},
    {"GPUQUOTA_LEDGER", {0}, .parse = set_ledger},
    {"GPUQUOTA_DIR", {0}, .parse = set_dir},
};
const size_t setting_count = COUNT_OF(setting_table);

const struct setting *setting_named(const char *name)
{
    for (size_t i = 0; i < setting_count; i++)
        if (strcmp(name, setting_table[i].name) == 0)
            return &setting_table[i];
    return NULL;
}

/* A common prefix weighs heavily: GPUQUOTA_MEM and GPUQUOTA_MEMORY_LIMIT both mean GPUQUOTA_MEMORY. */
static int name_distance(const char *name, const char *real)
{
    int common = 0;
    while (name[common] && name[common] == real[common])
        common++;
    return (int)str_distance(name, real) - 2 * common;
}

const struct setting *setting_nearest(const char *name)
{
    const struct setting *nearest = &setting_table[0];
    for (size_t i = 1; i < setting_count; i++)
        if (name_distance(name, setting_table[i].name) < name_distance(name, nearest->name))
            nearest = &setting_table[i];
    return nearest;
}

const char *option_word(enum quota_option option, uint32_t value)
{
    for (size_t i = 0; i < setting_count; i++)
        if (setting_table[i].parse == set_option && setting_table[i].option == option)
            return setting_table[i].words[value == 2];
    return value == OPTION_ON ? "on" : "off";
}

bool setting_apply(const struct setting *setting, const char *origin, const char *text,
                   struct settings *settings, struct error *error)
{
    return setting->parse(setting, text, settings, error) ||
           fail(error, "%s \"%.100s\": %s", origin, text, error->text);
}

void settings_default_modes_to(struct settings *settings, const struct settings *defaults)
{
    if (!settings->has_headroom && !settings->limits.headroom) {
        settings->limits.headroom = defaults->limits.headroom;
        settings->has_headroom = defaults->has_headroom;
    }
    for (int i = 0; i < OPTIONS_MAX; i++)
        if (!settings->limits.options[i])
            settings->limits.options[i] = defaults->limits.options[i];
}

void settings_default_to(struct settings *settings, const struct settings *defaults)
{
    struct limits *limits = &settings->limits;
    if (!limits_have_memory(limits)) {
        limits->memory = defaults->limits.memory;
        limits->gpu_limit_count = defaults->limits.gpu_limit_count;
        memcpy(limits->gpu_limits, defaults->limits.gpu_limits, sizeof limits->gpu_limits);
    }
    if (!limits->compute)
        limits->compute = defaults->limits.compute;
    settings_default_modes_to(settings, defaults);
    if (!*settings->dir)
        str_copy(settings->dir, sizeof settings->dir, defaults->dir);
}
