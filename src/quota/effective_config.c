#include "quota/effective_config.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "config/embedded_defaults.h"
#include "config/env.h"
#include "config/file.h"
#include "quota/container_start.h"
#include "quota/paths.h"
#include "quota/scheduler.h"
#include "util/hash.h"

#define OVERRIDES_PATH "/overrideEnv"

static bool defines_a_quota(const struct settings *settings)
{
    return limits_have_any(&settings->limits) || settings->limits.options[OPTION_PRIORITY] ||
           *settings->ledger;
}

/* Each setting is named once in a process. */
static void warn_of_locks(const struct effective_config *config, uint32_t overruled)
{
    static _Atomic uint32_t named;
    overruled &= ~atomic_fetch_or(&named, overruled);
    for (size_t i = 0; i < setting_count; i++)
        if (overruled >> i & 1 && setting_table[i].option == OPTION_PRIORITY)
            log_msg("warning: the priority is %s, the highest that " CONFIG_PATH " allows this user",
                    priority_word(config->file.max_priority));
        else if (overruled >> i & 1)
            log_msg("warning: %s is locked by %s, and stays %s", setting_table[i].name,
                    config->embedded.locked >> i & 1 ? "the library's defaults" : CONFIG_PATH,
                    setting_mode_text(&setting_table[i], &config->file.limits).text);
}

void config_apply_locks(const struct effective_config *config, struct settings *settings)
{
    warn_of_locks(config, settings_apply_locks(settings, &config->file));
}

uint32_t config_apply_embedded(struct settings *file, const struct settings *embedded)
{
    struct settings user = {.limits = file->user, .has_headroom = file->user.headroom};
    uint32_t overruled = settings_apply_locks(file, embedded) | settings_apply_locks(&user, embedded);
    file->locked |= embedded->locked;
    settings_default_modes_to(file, embedded);
    user.has_headroom = false;
    settings_default_modes_to(&user, file);
    file->user = user.limits;
    return overruled;
}

static void read_file_and_embedded_defaults(struct effective_config *config)
{
    struct error error;
    config->file_is_valid = settings_from_file(CONFIG_PATH, &config->file, &config->file_error);
    /* The file that the OCI hook writes describes one job, so its priority is that quota's own. */
    if (str_ends_with(config->file.ledger, "/" CDI_LEDGER)) {
        config->file.limits.options[OPTION_PRIORITY] = config->file.max_priority;
        config->file.max_priority = 0;
    }
    if (!settings_from_loaded_library(&config->embedded, &error) && config->file_is_valid)
        config->file_is_valid = fail(&config->file_error, "%s", error.text);
    warn_of_locks(config, config_apply_embedded(&config->file, &config->embedded));
}

static void ignore_file_settings(struct settings *variables)
{
    if (variables->max_reserve)
        WARN_ONCE("GPUQUOTA_MAX_RESERVE has no effect as a variable; put it in " CONFIG_PATH);
    if (variables->limits.total)
        WARN_ONCE("GPUQUOTA_TOTAL_MEMORY has no effect as a variable; put it in " CONFIG_PATH);
    if (variables->limits.allowed.is_given)
        WARN_ONCE("GPUQUOTA_ALLOWED_GPUS has no effect as a variable; put it in " CONFIG_PATH);
    variables->limits.total = 0;
    variables->limits.allowed = (struct allowed_gpus){0};
}

/* Applies the table in the header to the settings that some variables gave. */
static void resolve(const struct effective_config *config, struct settings *settings)
{
    if (!defines_a_quota(&config->file))
        settings_default_to(settings, &config->file);
    else if (!*settings->dir)
        str_copy(settings->dir, LEDGER_PATH, config->file.dir);
    if (!*settings->node_dir)
        str_copy(settings->node_dir, LEDGER_PATH, config->file.node_dir);
    settings_default_modes_to(settings, &config->embedded);
    settings_apply_locks(settings, &config->file);
    settings->limits.reserve.max = config->file.max_reserve;
}

/* The container's quota is what it was started with. A process that asks for less gets a quota inside it. */
static void compare_with_start(struct effective_config *config)
{
    const struct hami_env *own = &config->own_hami, *start = &config->hami;
    const struct limits *started = &start->settings.limits;
    struct limits wanted = hami_limits_over(own, started), *inner = &config->environment.limits;
    bool has_other_cache = *own->cache && strcmp(own->cache, start->cache) != 0;
    config->differs_from_start =
        has_other_cache || !limits_are_within(&wanted, started) || !limits_are_within(started, &wanted);
    memcpy(wanted.options, started->options, sizeof wanted.options);
    wanted.headroom = started->headroom;
    if (limits_are_within(started, &wanted) || config_names_a_quota(config))
        return;
    limits_copy_memory(inner, &wanted);
    limits_copy_compute(inner, &wanted);
    /* Processes share it if they name the same cache and limits. */
    uint64_t hash = hash_bytes(own->cache, strlen(own->cache)) ^ hash_bytes(inner, sizeof *inner);
    str_format(config->default_name, sizeof config->default_name, "hami-%08x", (unsigned)hash);
    config->differs_from_start = false;
}

static void read_scheduler(struct effective_config *config, const struct environment *environment)
{
    struct hami_env *hami = &config->hami, *own = &config->own_hami;
    struct environment start = {.overrides = environment->overrides};
    struct error error;
    uint64_t start_id;
    hami_env_read(environment, own);
    settings_default_modes_to(&own->settings, &config->environment);
    if (!container_start_read(&start.other, scheduler_is_likely(own), &start_id, &error))
        own->is_valid = fail(&own->error, "%s", error.text);
    *hami = *own;
    if (!start.other.text) {
        scheduler_find_ledger(hami);
        return;
    }
    struct settings modes;
    settings_from_environment(&start, &modes, &error); /* a bad value leaves the default */
    hami_env_read(&start, hami);
    variables_free(&start.other);
    resolve(config, &modes);
    settings_default_modes_to(&hami->settings, &modes);
    hami->start_id = start_id;
    if (hami->is_valid && !own->is_valid)
        hami->is_valid = fail(&hami->error, "%s", own->error.text);
    scheduler_find_ledger(hami);
    compare_with_start(config);
}

/* The config file's highest priority also holds for the one that HAMi's variable gives. */
static void cap_scheduler_priority(struct effective_config *config)
{
    uint32_t *priority = &config->hami.settings.limits.options[OPTION_PRIORITY];
    if (!*priority)
        return;
    struct settings asked = {.limits.options[OPTION_PRIORITY] = *priority};
    config_apply_locks(config, &asked);
    *priority = asked.limits.options[OPTION_PRIORITY];
}

/* A server and a trainer that have only variables must not end up with one priority. */
static void name_default_quota(struct effective_config *config)
{
    enum priority priority = priority_or_normal(config->environment.limits.options[OPTION_PRIORITY]);
    str_format(config->default_name, sizeof config->default_name,
               priority == PRIORITY_NORMAL ? DEFAULT_QUOTA_NAME : DEFAULT_QUOTA_NAME "-%s",
               priority_word(priority));
}

void config_read(struct effective_config *config)
{
    read_file_and_embedded_defaults(config);
    if (!quota_of_loaded_library(config->linked_ledger))
        config->linked_ledger[0] = '\0';

    struct environment environment = {0};
    int reason = variables_read(&environment.overrides, OVERRIDES_PATH, '\n') ? 0 : errno;
    config->environment_is_valid =
        settings_from_environment(&environment, &config->environment, &config->environment_error);
    if (config->environment.locked)
        WARN_ONCE("GPUQUOTA_LOCK has no effect as a variable; put it in " CONFIG_PATH ", or bake it");
    if (!*config->linked_ledger) /* else `run` has warned */
        config_apply_locks(config, &config->environment);
    ignore_file_settings(&config->environment);
    resolve(config, &config->environment);
    name_default_quota(config);
    config->differs_from_start = false;
    read_scheduler(config, &environment);
    cap_scheduler_priority(config);
    /* A reservation does not lower the limit that a pod was scheduled with. */
    struct limits *own = &config->environment.limits;
    if (limits_give_reserve(own) && !limits_have_memory(own) &&
        limits_have_memory(&config->hami.settings.limits))
        own->memory = LIMIT_FRACTION | LIMIT_WHOLE;
    if (config->environment_is_valid)
        config->environment_is_valid =
            settings_complete_reserve(&config->environment, &config->environment_error);
    variables_free(&environment.overrides);
    if (reason == EACCES || reason == EISDIR)
        WARN_ONCE("cannot read " OVERRIDES_PATH ": %s; any limits in it do not apply", errno_text(reason));
    else if (reason && reason != ENOENT)
        config->hami.is_valid =
            fail(&config->hami.error, "cannot read " OVERRIDES_PATH ": %s", errno_text(reason));
}

bool limits_fail_open(const struct limits *limits)
{
    return limits->options[OPTION_ON_ERROR] == ON_ERROR_ALLOW || limits->options[OPTION_MODE] == MODE_WARN;
}

/* Of the files that the OCI hook writes, only a pod's has locks. */
bool config_is_from_annotations(const struct effective_config *config)
{
    return config->file.locked && str_ends_with(config->file.ledger, "/" CDI_LEDGER);
}

bool config_names_a_quota(const struct effective_config *config)
{
    return *config->linked_ledger || !config->environment_is_valid || defines_a_quota(&config->environment);
}

bool config_fails_open(const struct effective_config *config)
{
    bool has_user_quota = limits_have_any(&config->file.user);
    if (has_user_quota && !limits_fail_open(&config->file.user))
        return false;
    if (!config->file_is_valid || defines_a_quota(&config->file))
        return limits_fail_open(&config->file.limits);
    bool is_scheduled = !config->hami.is_valid || *config->hami.settings.ledger;
    if (is_scheduled && !limits_fail_open(&config->hami.settings.limits))
        return false;
    return !config_names_a_quota(config) || limits_fail_open(&config->environment.limits);
}

void config_system_quotas(const struct effective_config *config, uid_t user, struct system_quotas *system)
{
    str_copy(system->paths[SCHEDULER_QUOTA], LEDGER_PATH, config->hami.settings.ledger);

    /* The config file was read for this process's user. Another user has a quota if their ledger exists. */
    char *path = system->paths[USER_QUOTA];
    struct stat status;
    user_ledger_path(user, path);
    if (user == geteuid() ? !limits_have_any(&config->file.user)
                          : lstat(path, &status) != 0 || status.st_uid != user)
        *path = '\0';

    path = system->paths[MACHINE_QUOTA];
    str_copy(path, LEDGER_PATH, config->file.ledger);
    if (!*path && defines_a_quota(&config->file))
        machine_ledger_path(path);
}

bool config_file_ledger(const struct effective_config *config, char path[LEDGER_PATH])
{
    struct system_quotas system;
    config_system_quotas(config, geteuid(), &system);
    str_copy(path, LEDGER_PATH, system.paths[*system.paths[MACHINE_QUOTA] ? MACHINE_QUOTA : USER_QUOTA]);
    return *path;
}

enum quota_kind config_own_kind(const struct effective_config *config)
{
    return *config->linked_ledger ? LINKED_QUOTA : *config->environment.ledger ? PATH_QUOTA : DEFAULT_QUOTA;
}

bool config_own_ledger(const struct effective_config *config, char path[LEDGER_PATH], struct error *error)
{
    if (*config->linked_ledger)
        return str_copy(path, LEDGER_PATH, config->linked_ledger);
    if (!config->environment_is_valid)
        return fail(error, "%s", config->environment_error.text);
    if (*config->environment.ledger)
        return str_copy(path, LEDGER_PATH, config->environment.ledger);
    struct system_quotas system;
    config_system_quotas(config, geteuid(), &system);
    for (int kind = 0; kind < SYSTEM_QUOTAS && !config_names_a_quota(config); kind++)
        if (*system.paths[kind])
            return str_copy(path, LEDGER_PATH, system.paths[kind]);
    return quota_path(&config->environment, config->default_name, path, error);
}

const struct limits *config_limits(const struct effective_config *config, enum quota_kind kind)
{
    return kind == SCHEDULER_QUOTA ? &config->hami.settings.limits
           : kind == USER_QUOTA    ? &config->file.user
           : kind == MACHINE_QUOTA ? &config->file.limits
                                   : &config->environment.limits;
}
