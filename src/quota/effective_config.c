#include "quota/effective_config.h"

#include <unistd.h>

#include "config/embedded_defaults.h"
#include "config/env.h"
#include "config/file.h"
#include "hami/paths.h"
#include "quota/paths.h"

static bool defines_a_quota(const struct settings *settings)
{
    return limits_have_any(&settings->limits) || *settings->ledger;
}

static void take_baked_modes(struct settings *file, const struct settings *baked)
{
    settings_default_modes_to(file, baked);
    struct settings user = {.limits = file->user};
    settings_default_modes_to(&user, file);
    file->user = user.limits;
}

void config_read(struct effective_config *config)
{
    struct settings baked;
    struct error baked_error;
    config->file_is_valid = settings_from_file(CONFIG_PATH, &config->file, &config->file_error);
    if (!settings_from_loaded_library(&baked, &baked_error) && config->file_is_valid)
        config->file_is_valid = fail(&config->file_error, "%s", baked_error.text);
    take_baked_modes(&config->file, &baked);

    environment_read_overrides();
    config->environment_is_valid = settings_from_environment(&config->environment, &config->environment_error);
    if (!quota_of_loaded_library(config->linked_ledger))
        config->linked_ledger[0] = '\0';
    /* A config file without a quota of its own only supplies defaults. */
    if (!defines_a_quota(&config->file))
        settings_default_to(&config->environment, &config->file);
    else if (!*config->environment.dir)
        str_copy(config->environment.dir, LEDGER_PATH, config->file.dir);
    settings_default_modes_to(&config->environment, &baked);
    hami_read(&config->hami);
    settings_default_modes_to(&config->hami.settings, &config->environment);
}

bool limits_fail_open(const struct limits *limits)
{
    return limits->options[OPTION_ON_ERROR] == ON_ERROR_ALLOW || limits->options[OPTION_MODE] == MODE_WARN;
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
    return (!is_scheduled && !config_names_a_quota(config)) || limits_fail_open(&config->environment.limits);
}

bool config_machine_ledger(const struct effective_config *config, char path[LEDGER_PATH])
{
    if (*config->file.ledger)
        return str_copy(path, LEDGER_PATH, config->file.ledger);
    return defines_a_quota(&config->file) &&
           str_format(path, LEDGER_PATH, "%s/" MACHINE_LEDGER, quota_root());
}

bool config_user_ledger(const struct effective_config *config, char path[LEDGER_PATH])
{
    return limits_have_any(&config->file.user) &&
           str_format(path, LEDGER_PATH, "%s/" USER_LEDGER_PREFIX "%u" LEDGER_SUFFIX, quota_root(),
                      (unsigned)geteuid());
}

static bool scheduled_ledger(const struct effective_config *config, char path[LEDGER_PATH])
{
    return *config->hami.settings.ledger && str_copy(path, LEDGER_PATH, config->hami.settings.ledger);
}

bool config_file_ledger(const struct effective_config *config, char path[LEDGER_PATH])
{
    return config_machine_ledger(config, path) || config_user_ledger(config, path);
}

bool config_own_ledger(const struct effective_config *config, char path[LEDGER_PATH], struct error *error)
{
    if (*config->linked_ledger)
        return str_copy(path, LEDGER_PATH, config->linked_ledger);
    if (!config->environment_is_valid)
        return fail(error, "%s", config->environment_error.text);
    if (*config->environment.ledger)
        return str_copy(path, LEDGER_PATH, config->environment.ledger);
    if (!config_names_a_quota(config) &&
        (scheduled_ledger(config, path) || config_user_ledger(config, path) ||
         config_machine_ledger(config, path)))
        return true;
    return quota_path(&config->environment, DEFAULT_QUOTA, path, error);
}
