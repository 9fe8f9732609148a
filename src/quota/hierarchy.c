#include "quota/hierarchy.h"

#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "config/parse.h"
#include "hami/paths.h"
#include "hami/read.h"
#include "quota/paths.h"
#include "util/file.h"
#include "util/math.h"

/* A ledger that was named by its path is for whoever may write to its directory. */
static mode_t mode_for(const char *path)
{
    char directory[LEDGER_PATH];
    struct stat status;
    str_format(directory, sizeof directory, "%.*s", (int)(strrchr(path, '/') - path + 1), path);
    mode_t writers = stat(directory, &status) == 0 ? status.st_mode & (S_IWGRP | S_IWOTH) : 0;
    return 0600 | writers | writers << 1;
}

static bool open_with_terms(struct ledger *ledger, const char *path, const struct limits *limits,
                            enum limits_change change, bool is_private, struct error *error)
{
    struct ledger_params plan = {limits, "", is_private ? 0600 : mode_for(path), is_private};
    if (!ledger_open(ledger, locate_ledger(path), &plan, error))
        return false;
    if (ledger_change_limits(ledger, limits, change))
        return true;
    ledger_close(ledger);
    return fail(error, "the ledger %s has no room for more than %d limits for single GPUs", path,
                GPU_LIMITS_MAX);
}

/* A process that was given no limit must not take away the one that the others have. */
static enum limits_change replace_if_limited(const struct limits *limits)
{
    return limits_have_any(limits) ? LIMITS_REPLACE : LIMITS_FILL;
}

/* One that is left from an earlier job keeps that job's limit, which its next user does not expect. */
static bool open_by_path(struct ledger *ledger, const char *path, const struct limits *limits,
                         struct error *error)
{
    bool was_idle = !ledger_is_in_use(path);
    struct limits kept;
    if (!open_with_terms(ledger, path, limits, LIMITS_FILL, false, error))
        return false;
    ledger_read_limits(ledger, &kept);
    if (was_idle && limits->memory && kept.memory && kept.memory != limits->memory)
        log_msg("warning: the ledger %s keeps its limit of %s; remove that file for %s to apply", path,
                limit_value_text(kept.memory).text, limit_value_text(limits->memory).text);
    return true;
}

static bool open_innermost(struct ledger *ledger, const struct effective_config *config, struct error *error)
{
    char path[LEDGER_PATH];
    const struct settings *settings = &config->environment;
    if (!config_own_ledger(config, path, error))
        return false;
    if (*config->linked_ledger)
        return ledger_open(ledger, locate_ledger(path), NULL, error);
    if (*settings->ledger)
        return open_by_path(ledger, path, &settings->limits, error);
    return quota_make_directory(settings, error) &&
           open_with_terms(ledger, path, &settings->limits, replace_if_limited(&settings->limits), true,
                           error);
}

static bool is_in(const struct hierarchy *hierarchy, const struct ledger *ledger)
{
    for (int level = 0; level < hierarchy->depth; level++)
        if (hierarchy->levels[level].identity == ledger->identity)
            return true;
    return false;
}

static bool add_level(struct hierarchy *hierarchy, struct ledger *ledger, struct error *error)
{
    bool known = is_in(hierarchy, ledger);
    if (!known && hierarchy->depth < LEVELS_MAX) {
        hierarchy->levels[hierarchy->depth++] = *ledger;
        return true;
    }
    ledger_close(ledger);
    return known || fail(error, "quotas are nested more than %d deep at %s", NESTING_MAX, ledger->path);
}

static bool is_a_users_ledger(const char *path)
{
    const char *root = quota_root();
    return str_starts_with(path, root) && str_starts_with(path + strlen(root), "/" USER_LEDGER_PREFIX);
}

static bool add_own_levels(struct hierarchy *hierarchy, const struct effective_config *config,
                           struct error *error)
{
    struct ledger ledger;
    if (!open_innermost(&ledger, config, error) || !add_level(hierarchy, &ledger, error))
        return false;
    /* A link that leads back into the chain adds no level, and so ends the walk. */
    for (int level = 0; level < hierarchy->depth; level++) {
        char parent[LEDGER_PATH];
        ledger_parent(&hierarchy->levels[level], parent);
        /* Each process adds its own user's quota, and it may have changed user since the link was made. */
        if (is_a_users_ledger(parent))
            continue;
        if (*parent && (!ledger_open(&ledger, locate_ledger(parent), NULL, error) ||
                        !add_level(hierarchy, &ledger, error)))
            return false;
    }
    return true;
}

static bool open_machine_quota(struct ledger *ledger, const struct effective_config *config,
                               struct error *error)
{
    char path[LEDGER_PATH];
    const struct limits *limits = &config->file.limits;
    return !config_machine_ledger(config, path) ||
           open_with_terms(ledger, path, limits, replace_if_limited(limits), false, error);
}

static bool open_user_quota(struct ledger *ledger, const struct effective_config *config, struct error *error)
{
    char path[LEDGER_PATH];
    struct stat status;
    if (!config_user_ledger(config, path))
        return true;
    if (!open_with_terms(ledger, path, &config->file.user, LIMITS_FILL, true, error)) {
        if (lstat(path, &status) == 0 && status.st_uid != geteuid())
            fail(error, "%s should be this user's ledger but belongs to user %u; ask root to remove it", path,
                 (unsigned)status.st_uid);
        return false;
    }
    /* The user owns the file and could `set` it, so every process puts the config file's terms back. */
    return ledger_change_limits(ledger, &config->file.user, LIMITS_FORCE) ||
           fail(error, "the ledger %s has no room for more limits for single GPUs; remove it", path);
}

/* The file outlives the container, for `explain`. One that nobody has open takes the new limits. */
static bool open_scheduled_quota(struct ledger *ledger, const struct effective_config *config, bool *was_idle,
                                 struct error *error)
{
    const struct hami_env *hami = &config->hami;
    const struct settings *settings = &hami->settings;
    if (!hami->is_valid)
        return fail(error, "%s", hami->error.text);
    if (!*settings->ledger)
        return true;
    *was_idle = !ledger_is_in_use(settings->ledger);
    enum limits_change change = *was_idle && hami->gives_limits ? LIMITS_REPLACE : LIMITS_FILL;
    struct error cause;
    return (hami_make_directory(hami, &cause) &&
            open_with_terms(ledger, settings->ledger, &settings->limits, change, false, &cause)) ||
           fail(error, "the scheduler's cache file cannot hold the quota: %s", cause.text);
}

/* The quotas that a process is in without asking. */
struct imposed {
    struct ledger hami, user, machine;
};

/* Where the config file lets errors pass, trouble with a quota inside must not lift the file's own. */
static bool goes_on_without(const struct imposed *imposed, const struct effective_config *config,
                            const struct error *error)
{
    if ((!ledger_is_open(&imposed->user) && !ledger_is_open(&imposed->machine)) || !config_fails_open(config))
        return false;
    log_msg("warning: %s. Only the other quotas apply", error->text);
    return true;
}

static bool add_imposed(struct hierarchy *hierarchy, struct ledger *ledger, struct error *error)
{
    bool added = !ledger_is_open(ledger) || add_level(hierarchy, ledger, error);
    *ledger = (struct ledger){.identity = ledger->identity};
    return added;
}

/* The outermost is opened first, so that each gets its proper terms whoever else names its file. */
static bool add_levels(struct hierarchy *hierarchy, struct imposed *imposed,
                       const struct effective_config *config, struct error *error)
{
    if (!open_machine_quota(&imposed->machine, config, error) ||
        !open_user_quota(&imposed->user, config, error))
        return false;
    if (!open_scheduled_quota(&imposed->hami, config, &hierarchy->hami_was_idle, error) &&
        !goes_on_without(imposed, config, error))
        return false;
    bool has_imposed =
        ledger_is_open(&imposed->machine) || ledger_is_open(&imposed->user) || ledger_is_open(&imposed->hami);
    if ((!has_imposed || config_names_a_quota(config)) && !add_own_levels(hierarchy, config, error)) {
        hierarchy_close(hierarchy);
        if (!goes_on_without(imposed, config, error))
            return false;
    }
    return add_imposed(hierarchy, &imposed->hami, error) && add_imposed(hierarchy, &imposed->user, error) &&
           add_imposed(hierarchy, &imposed->machine, error);
}

bool hierarchy_open(struct hierarchy *hierarchy, const struct effective_config *config, struct error *error)
{
    hierarchy->depth = 0;
    hierarchy->hami = NULL;
    if (!config->file_is_valid)
        return fail(error, "%s", config->file_error.text);
    struct imposed imposed = {0};
    bool opened = add_levels(hierarchy, &imposed, config, error);
    ledger_close(&imposed.hami);
    ledger_close(&imposed.user);
    ledger_close(&imposed.machine);
    if (!opened)
        hierarchy_close(hierarchy);
    for (int level = 0; level < hierarchy->depth; level++)
        if (hierarchy->levels[level].identity == imposed.hami.identity)
            hierarchy->hami = &hierarchy->levels[level];
    return opened;
}

void hierarchy_close(struct hierarchy *hierarchy)
{
    while (hierarchy->depth > 0)
        ledger_close(&hierarchy->levels[--hierarchy->depth]);
}

bool hierarchy_is_strict(const struct hierarchy *hierarchy)
{
    for (int level = 0; level < hierarchy->depth; level++) {
        struct limits limits;
        ledger_read_limits(&hierarchy->levels[level], &limits);
        if (limits_have_memory(&limits) && !limits_fail_open(&limits))
            return true;
    }
    return false;
}

uint64_t hierarchy_limits(const struct hierarchy *hierarchy, const struct gpu_id *gpu,
                          uint64_t level_limits[LEVELS_MAX])
{
    uint64_t tightest = NO_LIMIT;
    for (int level = hierarchy->depth - 1; level >= 0; level--) {
        level_limits[level] = ledger_limit(&hierarchy->levels[level], gpu, min_u64(tightest, gpu->size));
        tightest = min_u64(tightest, level_limits[level]);
    }
    return tightest;
}
