#include "config/settings.h"

#include <string.h>
#include <strings.h>

#include "config/file.h"
#include "config/parse.h"

static bool set_memory(const struct setting *setting, const char *text, struct settings *to,
                       struct error *error)
{
    (void)setting;
    return parse_memory(text, &to->limits, error);
}

static bool set_reserve(const struct setting *setting, const char *text, struct settings *to,
                        struct error *error)
{
    (void)setting;
    struct limits amounts = reserve_as_limits(&to->limits.reserve);
    if (!parse_memory_or_none(text, &amounts, error))
        return false;
    reserve_from_limits(&to->limits.reserve, &amounts);
    return true;
}

static bool set_max_reserve(const struct setting *setting, const char *text, struct settings *to,
                            struct error *error)
{
    (void)setting;
    struct limits amounts = {0};
    if (!parse_memory_or_none(text, &amounts, error))
        return false;
    to->max_reserve = amounts.memory;
    return !amounts.gpu_limit_count || fail(error, "it is one size for every GPU, such as 20G or 25%%");
}

static bool set_total(const struct setting *setting, const char *text, struct settings *to,
                      struct error *error)
{
    (void)setting;
    uint64_t earlier = to->limits.total;
    if (!parse_total(text, &to->limits.total, error))
        return false;
    to->has_none |= to->limits.total == LIMIT_NONE;
    return !earlier || earlier == to->limits.total ||
           fail(error, "the total is already %s; give one", limit_value_text(earlier).text);
}

static bool set_allowed_gpus(const struct setting *setting, const char *text, struct settings *to,
                             struct error *error)
{
    (void)setting;
    struct allowed_gpus allowed;
    if (!parse_allowed_gpus(text, &allowed, error))
        return false;
    if (to->limits.allowed.is_given && memcmp(&to->limits.allowed, &allowed, sizeof allowed) != 0)
        return fail(error, "the allowed GPUs are already given; list them all in one line");
    to->limits.allowed = allowed;
    to->has_none |= allowed.is_given == ALLOWED_GPUS_ALL;
    return true;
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

/* The index of the text among the words, or -1. */
static int find_word(const char *text, const char *const *words, int count)
{
    char copy[32];
    str_copy(copy, sizeof copy, text);
    replace_typography(copy);
    const char *word = str_trim(copy);
    while (count-- > 0 && strcasecmp(word, words[count]) != 0) {
    }
    return count;
}

static bool set_option(const struct setting *setting, const char *text, struct settings *to,
                       struct error *error)
{
    int index = find_word(text, setting->words, COUNT_OF(setting->words));
    if (index < 0)
        return fail(error, "it must be %s or %s", setting->words[0], setting->words[1]);
    to->limits.options[setting->option] = index + 1;
    return true;
}

static const char *const priority_words[] = {"low", "normal", "high", "none"};

const char *priority_word(uint32_t stored)
{
    return priority_words[priority_or_normal(stored) - PRIORITY_LOW];
}

static bool set_priority(const struct setting *setting, const char *text, struct settings *to,
                         struct error *error)
{
    int index = find_word(text, priority_words, COUNT_OF(priority_words));
    if (index < 0)
        return fail(error, "it must be low, normal, high or none");
    to->limits.options[setting->option] = PRIORITY_LOW + index;
    return true;
}

static bool set_idle_suspend(const struct setting *setting, const char *text, struct settings *to,
                             struct error *error)
{
    (void)setting;
    if (find_word(text, (const char *const[]){"none"}, 1) == 0) {
        to->limits.idle_suspend = LIMIT_NONE;
        return to->has_none = true;
    }
    int64_t time;
    if (!parse_duration(text, &time, error))
        return false;
    to->limits.idle_suspend = (uint64_t)time;
    return time || fail(error, "it must be more than 0; to turn it off, write none");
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

static bool set_node_dir(const struct setting *setting, const char *text, struct settings *to,
                         struct error *error)
{
    (void)setting;
    return parse_path(text, to->node_dir, error);
}

static bool is_lockable(const struct setting *setting)
{
    return setting->parse == set_option || setting->parse == set_headroom;
}

static bool set_lock(const struct setting *setting, const char *text, struct settings *to,
                     struct error *error)
{
    (void)setting;
    char copy[256], *rest;
    if (!str_copy(copy, sizeof copy, text))
        return fail(error, "it is longer than %zu bytes", sizeof copy - 1);
    char *word = strtok_r(copy, ", \t'\"", &rest);
    if (!word)
        return fail(error, "it is empty; name settings, as in headroom, mode, or write all");
    for (; word; word = strtok_r(NULL, ", \t'\"", &rest)) {
        bool is_all = strcasecmp(word, "all") == 0;
        const struct setting *named = is_all ? NULL : setting_of_key(word, error);
        if (!is_all && !named)
            return false;
        if (named && named->parse == set_priority)
            return fail(error, "%s need not be locked: in " CONFIG_PATH " it is the highest that is allowed",
                        named->name);
        if (named && !is_lockable(named))
            return fail(error, "%s cannot be locked and need not be: it only makes a quota inside the others",
                        named->name);
        for (size_t i = 0; i < setting_count; i++)
            if (is_all ? is_lockable(&setting_table[i]) : named == &setting_table[i])
                to->locked |= 1U << i;
    }
    return true;
}

const struct setting setting_table[] = {
    {"GPUQUOTA_MEMORY",
     {"memory", "[GPU=]SIZE",
      "the limit on each GPU, such as 4G, 512M, 1.5GiB or 25%; with GPU= (an NVML index, a UUID or its "
      "prefix), on that GPU"},
     .parse = set_memory},
    {"GPUQUOTA_RESERVE",
     {"reserve", "[GPU=]SIZE",
      "memory that stays the job's even while it is not in use, or none; without --memory it is also the "
      "limit"},
     .parse = set_reserve},
    {"GPUQUOTA_COMPUTE",
     {"compute", "PERCENT", "the share of each GPU's time, from 1 to 100"},
     .parse = set_compute},
    {"GPUQUOTA_COMPUTE_POLICY",
     {"compute-policy", "cap|burst",
      "cap (the default) always holds the share; burst may use an idle GPU in full"},
     set_option,
     OPTION_COMPUTE_POLICY,
     {"cap", "burst"}},
    {"GPUQUOTA_PRIORITY",
     {"priority", "low|normal|high",
      "a low job gets out of the way of all others, and a high one goes before normal ones"},
     set_priority,
     .option = OPTION_PRIORITY},
    {"GPUQUOTA_IDLE_SUSPEND",
     {"idle-suspend", "DURATION",
      "after this long without GPU work, such as 10m, move the job to host memory until its next call; or "
      "none"},
     .parse = set_idle_suspend},
    {"GPUQUOTA_MANAGED", {0}, set_option, OPTION_MANAGED, {"charge", "ignore"}},
    {"GPUQUOTA_MODE", {0}, set_option, OPTION_MODE, {"enforce", "warn"}},
    {"GPUQUOTA_HEADROOM", {0}, .parse = set_headroom},
    {"GPUQUOTA_ON_ERROR", {0}, set_option, OPTION_ON_ERROR, {"fail", "allow"}},
    {"GPUQUOTA_TIMING", {0}, set_option, OPTION_TIMING, {"off", "on"}},
    {"GPUQUOTA_LEDGER", {0}, .parse = set_ledger},
    {"GPUQUOTA_DIR", {0}, .parse = set_dir},
    {"GPUQUOTA_NODE_DIR", {0}, .parse = set_node_dir},
    {"GPUQUOTA_MAX_RESERVE", {0}, .parse = set_max_reserve},
    {"GPUQUOTA_TOTAL_MEMORY", {0}, .parse = set_total},
    {"GPUQUOTA_ALLOWED_GPUS", {0}, .parse = set_allowed_gpus},
    {"GPUQUOTA_LOCK", {0}, .parse = set_lock},
};
const size_t setting_count = COUNT_OF(setting_table);
static_assert(COUNT_OF(setting_table) <= 32, "settings.locked has a bit for each row");

const struct setting *setting_named(const char *name)
{
    for (size_t i = 0; i < setting_count; i++)
        if (strcmp(name, setting_table[i].name) == 0)
            return &setting_table[i];
    return NULL;
}

/* The length of the words of `real` that the name has too, in any order. */
static int shared_words(const char *name, const char *real)
{
    int shared = 0;
    for (size_t length; *real; real += length + (real[length] == '_')) {
        length = strcspn(real, "_");
        shared += memmem(name, strlen(name), real, length) ? (int)length + 1 : 0;
    }
    return shared;
}

/* A common prefix weighs heavily: GPUQUOTA_MEM and GPUQUOTA_MEMORY_LIMIT both mean GPUQUOTA_MEMORY. So do
 * common words: GPUQUOTA_MEMORY_TOTAL means GPUQUOTA_TOTAL_MEMORY. */
static int name_distance(const char *name, const char *real)
{
    int common = 0, shared = shared_words(name, real);
    while (name[common] && name[common] == real[common])
        common++;
    return (int)str_distance(name, real) - 2 * (common > shared ? common : shared);
}

const struct setting *setting_nearest(const char *name)
{
    const struct setting *nearest = &setting_table[0];
    for (size_t i = 1; i < setting_count; i++)
        if (name_distance(name, setting_table[i].name) < name_distance(name, nearest->name))
            nearest = &setting_table[i];
    return nearest;
}

const struct setting *setting_of_key(const char *key, struct error *error)
{
    char name[64];
    bool has_prefix = strncasecmp(key, SETTING_PREFIX, strlen(SETTING_PREFIX)) == 0;
    str_format(name, sizeof name, "%s%s", has_prefix ? "" : SETTING_PREFIX, key);
    for (char *at = name; *at; at++)
        if (*at >= 'a' && *at <= 'z')
            *at += 'A' - 'a';
        else if (*at == '-')
            *at = '_';
    const struct setting *setting = setting_named(name);
    if (!setting)
        fail(error, "%s is not a setting; did you mean %s?", name, setting_nearest(name)->name);
    return setting;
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

bool setting_apply_none(const struct setting *setting, const char *text, struct settings *settings)
{
    if (strcasecmp(text, "none") != 0 && strcasecmp(text, "unlimited") != 0)
        return false;
    if (setting->parse == set_memory)
        settings->limits.memory = LIMIT_NONE;
    else if (setting->parse == set_compute)
        settings->limits.compute = SHARE_WHOLE;
    return setting->parse == set_memory || setting->parse == set_compute;
}

/* Returns whether a higher priority had been given. */
static bool lower_priority(uint32_t *priority, uint32_t highest)
{
    if (!highest || priority_or_normal(*priority) <= highest)
        return false;
    bool was_given = *priority;
    *priority = highest;
    return was_given;
}

uint32_t settings_apply_locks(struct settings *settings, const struct settings *locks)
{
    uint32_t overruled = 0;
    struct limits *limits = &settings->limits;
    for (size_t i = 0; i < setting_count; i++) {
        if (setting_table[i].parse == set_priority)
            overruled |= (uint32_t)lower_priority(&limits->options[OPTION_PRIORITY], locks->max_priority)
                         << i;
        if (!(locks->locked >> i & 1))
            continue;
        bool differs;
        if (setting_table[i].parse == set_headroom) {
            differs = settings->has_headroom && limits->headroom != locks->limits.headroom;
            limits->headroom = locks->limits.headroom;
            settings->has_headroom = true;
        } else {
            uint32_t *value = &limits->options[setting_table[i].option];
            uint32_t locked = locks->limits.options[setting_table[i].option];
            differs = *value && *value != (locked ? locked : 1);
            *value = locked;
        }
        overruled |= (uint32_t)differs << i;
    }
    return overruled;
}

static bool check_reserve_fits(const struct limits *reserved, const struct limits *limits,
                               const struct gpu_selector *selector, struct error *error)
{
    uint64_t amount = limits_find_gpu(reserved, selector), limit = limits_find_gpu(limits, selector);
    amount = amount ? amount : reserved->memory;
    limit = limit ? limit : limits->gpu_limit_count ? 0 : limits->memory;
    bool are_comparable = limit && !((amount | limit) & LIMIT_NONE) && !((amount ^ limit) & LIMIT_FRACTION);
    return !are_comparable || amount <= limit ||
           fail(error,
                "the reservation of %s is more than the memory limit of %s; raise the limit or reserve less",
                limit_value_text(amount).text, limit_value_text(limit).text);
}

bool settings_complete_reserve(struct settings *settings, struct error *error)
{
    struct limits *limits = &settings->limits, reserved = reserve_as_limits(&limits->reserve);
    reserved.memory &= ~LIMIT_NONE;
    if (!limits_have_memory(&reserved))
        return true;
    if (!limits_have_memory(limits) || settings->memory_is_implied) {
        limits_copy_memory(limits, &reserved);
        return settings->memory_is_implied = true;
    }
    for (uint32_t i = 0; i < reserved.gpu_limit_count; i++)
        if (!check_reserve_fits(&reserved, limits, &reserved.gpu_limits[i].gpu, error))
            return false;
    return check_reserve_fits(&reserved, limits, &(struct gpu_selector){.index = -1}, error);
}

struct short_text setting_mode_text(const struct setting *setting, const struct limits *limits)
{
    struct short_text result = size_text(limits->headroom);
    if (setting->parse == set_option)
        str_copy(result.text, sizeof result.text,
                 option_word(setting->option, limits->options[setting->option]));
    return result;
}

#define APPEND(summary, ...) str_append((summary).text, sizeof(summary).text, __VA_ARGS__)

struct limits_summary limits_summary(const struct limits *limits)
{
    struct limits_summary summary = {"memory"};
    if (limits->memory || !limits->gpu_limit_count)
        APPEND(summary, " %s", limit_value_text(limits->memory).text);
    for (uint32_t i = 0; i < limits->gpu_limit_count; i++)
        APPEND(summary, "%s %.12s=%s", i || limits->memory ? "," : "",
               selector_text(&limits->gpu_limits[i].gpu).text,
               limit_value_text(limits->gpu_limits[i].amount).text);
    if (limits->total)
        APPEND(summary, ", total %s", limit_value_text(limits->total).text);
    if (limits->allowed.is_given)
        APPEND(summary, ", GPUs %s", allowed_gpus_text(&limits->allowed).text);
    if (limits->reserve.amount & ~LIMIT_NONE)
        APPEND(summary, ", reserve %s", limit_value_text(limits->reserve.amount).text);
    if (limits->headroom)
        APPEND(summary, ", headroom %s", size_text(limits->headroom).text);
    if (limits->compute)
        APPEND(summary, ", compute %s", share_text(limits->compute).text);
    for (int index = 0; index < INDEXED_SHARES_MAX; index++)
        if (limits->compute_by_index[index])
            APPEND(summary, ", compute %d=%s", index, share_text(limits->compute_by_index[index]).text);
    if (limits->options[OPTION_PRIORITY])
        APPEND(summary, ", priority %s", priority_word(limits->options[OPTION_PRIORITY]));
    if (limits->idle_suspend & ~LIMIT_NONE)
        APPEND(summary, ", idle suspend %s", exact_duration_text(limits->idle_suspend).text);
    for (const struct setting *setting = setting_table; setting < setting_table + setting_count; setting++)
        if (setting->parse == set_option && setting->option < OPTION_TIMING &&
            limits->options[setting->option] == 2)
            APPEND(summary, ", %s=%s", setting->name, setting->words[1]);
    return summary;
}

void settings_default_modes_to(struct settings *settings, const struct settings *defaults)
{
    if (!settings->has_headroom && !settings->limits.headroom) {
        settings->limits.headroom = defaults->limits.headroom;
        settings->has_headroom = defaults->has_headroom;
    }
    for (int i = 0; i < OPTIONS_MAX; i++)
        if (!settings->limits.options[i] && i != OPTION_PRIORITY)
            settings->limits.options[i] = defaults->limits.options[i];
}

void settings_default_to(struct settings *settings, const struct settings *defaults)
{
    struct limits *limits = &settings->limits;
    if (!limits_give_reserve(limits))
        limits->reserve = defaults->limits.reserve;
    if (!defaults->memory_is_implied && !limits_have_memory(limits))
        limits_copy_memory(limits, &defaults->limits);
    if (!defaults->memory_is_implied && !limits->memory)
        limits->memory = defaults->limits.memory;
    if (!limits->compute)
        limits->compute = defaults->limits.compute;
    if (!limits->options[OPTION_PRIORITY])
        limits->options[OPTION_PRIORITY] = defaults->limits.options[OPTION_PRIORITY];
    if (!limits->idle_suspend)
        limits->idle_suspend = defaults->limits.idle_suspend;
    settings_default_modes_to(settings, defaults);
    if (!*settings->dir)
        str_copy(settings->dir, sizeof settings->dir, defaults->dir);
    if (!*settings->node_dir)
        str_copy(settings->node_dir, sizeof settings->node_dir, defaults->node_dir);
}
