#include "quota/chain.h"

#include <string.h>
#include <sys/stat.h>

#include "base/numbers.h"
#include "config/conf.h"
#include "config/environment.h"
#include "quota/names.h"

static bool sets_up_a_quota(const struct settings *settings)
{
    return terms_limit_anything(&settings->terms) || *settings->ledger;
}

void instructions_read(struct instructions *told)
{
    told->conf_is_good = settings_from_conf(CONF_PATH, &told->conf, &told->conf_error);
    told->environment_is_good = settings_from_environment(&told->environment, &told->environment_error);
    if (!quota_of_loaded_library(told->linked_ledger))
        told->linked_ledger[0] = '\0';
    /* A config file without a quota of its own only supplies defaults. */
    if (!sets_up_a_quota(&told->conf))
        settings_default_to(&told->environment, &told->conf);
    else if (!*told->environment.dir)
        text_copy(told->environment.dir, LEDGER_PATH, told->conf.dir);
}

static bool tolerates_errors(const struct terms *terms)
{
    return terms->choices[CHOICE_ON_ERROR] == ON_ERROR_ALLOW || terms->choices[CHOICE_MODE] == MODE_WARN;
}

static bool environment_names_a_quota(const struct instructions *told)
{
    return *told->linked_ledger || !told->environment_is_good || sets_up_a_quota(&told->environment);
}

bool instructions_are_lenient(const struct instructions *told)
{
    if (!told->conf_is_good || sets_up_a_quota(&told->conf))
        return tolerates_errors(&told->conf.terms);
    return !environment_names_a_quota(told) || tolerates_errors(&told->environment.terms);
}

bool instructions_conf_ledger(const struct instructions *told, char path[LEDGER_PATH])
{
    if (*told->conf.ledger)
        return text_copy(path, LEDGER_PATH, told->conf.ledger);
    return sets_up_a_quota(&told->conf) &&
           text_format(path, LEDGER_PATH, "%s/gpuquota-system" LEDGER_SUFFIX, quota_root());
}

bool instructions_own_ledger(const struct instructions *told, char path[LEDGER_PATH], struct error *error)
{
    if (*told->linked_ledger)
        return text_copy(path, LEDGER_PATH, told->linked_ledger);
    if (!told->environment_is_good)
        return fail(error, "%s", told->environment_error.text);
    if (*told->environment.ledger)
        return text_copy(path, LEDGER_PATH, told->environment.ledger);
    if (!environment_names_a_quota(told) && instructions_conf_ledger(told, path))
        return true;
    return quota_path(&told->environment, DEFAULT_QUOTA, path, error);
}

/* A ledger that was named by its path is for whoever may write to its directory. */
static mode_t mode_for(const char *path)
{
    char directory[LEDGER_PATH];
    struct stat status;
    text_format(directory, sizeof directory, "%.*s", (int)(strrchr(path, '/') - path + 1), path);
    mode_t writers = stat(directory, &status) == 0 ? status.st_mode & (S_IWGRP | S_IWOTH) : 0;
    return 0600 | writers | writers << 1;
}

static bool open_with_terms(struct ledger *ledger, const char *path, const struct terms *terms,
                            enum terms_change change, bool is_private, struct error *error)
{
    struct ledger_plan plan = {terms, "", is_private ? 0600 : mode_for(path), is_private};
    if (!ledger_open(ledger, path, &plan, error))
        return false;
    if (ledger_change_terms(ledger, terms, terms_limit_anything(terms) ? change : TERMS_FILL))
        return true;
    ledger_close(ledger);
    return fail(error, "the ledger %s has no room for more than %d limits for single GPUs", path,
                TERMS_RULES);
}

static bool open_innermost(struct ledger *ledger, const struct instructions *told, struct error *error)
{
    char path[LEDGER_PATH];
    const struct settings *settings = &told->environment;
    if (!instructions_own_ledger(told, path, error))
        return false;
    if (*told->linked_ledger)
        return ledger_open(ledger, path, NULL, error);
    if (*settings->ledger)
        return open_with_terms(ledger, path, &settings->terms, TERMS_FILL, false, error);
    return quota_make_directory(settings, error) &&
           open_with_terms(ledger, path, &settings->terms, TERMS_REPLACE, true, error);
}

static bool is_in(const struct chain *chain, const struct ledger *ledger)
{
    for (int level = 0; level < chain->depth; level++)
        if (chain->levels[level].identity == ledger->identity)
            return true;
    return false;
}

static bool add_level(struct chain *chain, struct ledger *ledger, struct error *error)
{
    bool known = is_in(chain, ledger);
    if (!known && chain->depth < CHAIN_LEVELS) {
        chain->levels[chain->depth++] = *ledger;
        return true;
    }
    ledger_close(ledger);
    return known || fail(error, "quotas are nested more than %d deep at %s", NESTING_MOST, ledger->path);
}

static bool add_own_levels(struct chain *chain, const struct instructions *told, struct error *error)
{
    struct ledger ledger;
    if (!open_innermost(&ledger, told, error) || !add_level(chain, &ledger, error))
        return false;
    /* A link that leads back into the chain adds no level, and so ends the walk. */
    for (int level = 0; level < chain->depth; level++) {
        char parent[LEDGER_PATH];
        text_copy(parent, sizeof parent, chain->levels[level].file->header.parent);
        if (*parent && (!ledger_open(&ledger, parent, NULL, error) || !add_level(chain, &ledger, error)))
            return false;
    }
    return true;
}

bool chain_open(struct chain *chain, const struct instructions *told, struct error *error)
{
    chain->depth = 0;
    if (!told->conf_is_good)
        return fail(error, "%s", told->conf_error.text);

    /* The config file's quota is opened first, so that it gets the file's terms whoever else names it. */
    char path[LEDGER_PATH];
    struct ledger outermost = {0};
    bool has_conf = instructions_conf_ledger(told, path);
    if (has_conf && !open_with_terms(&outermost, path, &told->conf.terms, TERMS_REPLACE, false, error))
        return false;
    bool opened = (has_conf && !environment_names_a_quota(told)) || add_own_levels(chain, told, error);
    if (opened && has_conf)
        opened = add_level(chain, &outermost, error);
    else
        ledger_close(&outermost);
    if (!opened)
        chain_close(chain);
    return opened;
}

void chain_close(struct chain *chain)
{
    while (chain->depth > 0)
        ledger_close(&chain->levels[--chain->depth]);
}

bool chain_is_strict(const struct chain *chain)
{
    for (int level = 0; level < chain->depth; level++) {
        struct terms terms;
        ledger_read_terms(&chain->levels[level], &terms);
        if (terms_limit_memory(&terms) && !tolerates_errors(&terms))
            return true;
    }
    return false;
}

uint64_t chain_limits(const struct chain *chain, const struct gpu_id *gpu, uint64_t limits[CHAIN_LEVELS])
{
    uint64_t tightest = NO_LIMIT;
    for (int level = chain->depth - 1; level >= 0; level--) {
        limits[level] = ledger_limit(&chain->levels[level], gpu, min_u64(tightest, gpu->size));
        tightest = min_u64(tightest, limits[level]);
    }
    return tightest;
}
