#include "quota/effective_config.h"

#include <unistd.h>

#include "config/embedded_defaults.h"
#include "config/env.h"
#include "config/file.h"
#include "hami/paths.h"
#include "quota/paths.h"

static bool sets_up_a_quota(const struct settings *settings)
{
    return terms_limit_anything(&settings->terms) || *settings->ledger;
}

static void take_baked_modes(struct settings *conf, const struct settings *baked)
{
    settings_default_modes_to(conf, baked);
    struct settings user = {.terms = conf->user};
    settings_default_modes_to(&user, conf);
    conf->user = user.terms;
}

void instructions_read(struct instructions *told)
{
    struct settings baked;
    struct error baked_error;
    told->conf_is_good = settings_from_conf(CONF_PATH, &told->conf, &told->conf_error);
    if (!settings_from_loaded_library(&baked, &baked_error) && told->conf_is_good)
        told->conf_is_good = fail(&told->conf_error, "%s", baked_error.text);
    take_baked_modes(&told->conf, &baked);

    environment_read_overrides();
    told->environment_is_good = settings_from_environment(&told->environment, &told->environment_error);
    if (!quota_of_loaded_library(told->linked_ledger))
        told->linked_ledger[0] = '\0';
    /* A config file without a quota of its own only supplies defaults. */
    if (!sets_up_a_quota(&told->conf))
        settings_default_to(&told->environment, &told->conf);
    else if (!*told->environment.dir)
        text_copy(told->environment.dir, LEDGER_PATH, told->conf.dir);
    settings_default_modes_to(&told->environment, &baked);
    pod_read(&told->scheduling);
    settings_default_modes_to(&told->scheduling.settings, &told->environment);
}

bool terms_tolerate_errors(const struct terms *terms)
{
    return terms->choices[CHOICE_ON_ERROR] == ON_ERROR_ALLOW || terms->choices[CHOICE_MODE] == MODE_WARN;
}

bool instructions_name_a_quota(const struct instructions *told)
{
    return *told->linked_ledger || !told->environment_is_good || sets_up_a_quota(&told->environment);
}

bool instructions_are_lenient(const struct instructions *told)
{
    bool has_user_quota = terms_limit_anything(&told->conf.user);
    if (has_user_quota && !terms_tolerate_errors(&told->conf.user))
        return false;
    if (!told->conf_is_good || sets_up_a_quota(&told->conf))
        return terms_tolerate_errors(&told->conf.terms);
    bool is_scheduled = !told->scheduling.is_good || *told->scheduling.settings.ledger;
    return (!is_scheduled && !instructions_name_a_quota(told)) ||
           terms_tolerate_errors(&told->environment.terms);
}

bool instructions_machine_ledger(const struct instructions *told, char path[LEDGER_PATH])
{
    if (*told->conf.ledger)
        return text_copy(path, LEDGER_PATH, told->conf.ledger);
    return sets_up_a_quota(&told->conf) && text_format(path, LEDGER_PATH, "%s/" MACHINE_LEDGER, quota_root());
}

bool instructions_user_ledger(const struct instructions *told, char path[LEDGER_PATH])
{
    return terms_limit_anything(&told->conf.user) &&
           text_format(path, LEDGER_PATH, "%s/" USER_LEDGER_PREFIX "%u" LEDGER_SUFFIX, quota_root(),
                       (unsigned)geteuid());
}

static bool scheduled_ledger(const struct instructions *told, char path[LEDGER_PATH])
{
    return *told->scheduling.settings.ledger &&
           text_copy(path, LEDGER_PATH, told->scheduling.settings.ledger);
}

bool instructions_conf_ledger(const struct instructions *told, char path[LEDGER_PATH])
{
    return instructions_machine_ledger(told, path) || instructions_user_ledger(told, path);
}

bool instructions_own_ledger(const struct instructions *told, char path[LEDGER_PATH], struct error *error)
{
    if (*told->linked_ledger)
        return text_copy(path, LEDGER_PATH, told->linked_ledger);
    if (!told->environment_is_good)
        return fail(error, "%s", told->environment_error.text);
    if (*told->environment.ledger)
        return text_copy(path, LEDGER_PATH, told->environment.ledger);
    if (!instructions_name_a_quota(told) &&
        (scheduled_ledger(told, path) || instructions_user_ledger(told, path) ||
         instructions_machine_ledger(told, path)))
        return true;
    return quota_path(&told->environment, DEFAULT_QUOTA, path, error);
}
