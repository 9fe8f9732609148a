#include "quota/hierarchy.h"

#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "config/parse.h"
#include "hami/read.h"
#include "quota/apply_limits.h"
#include "quota/keeper_socket.h"
#include "quota/paths.h"
#include "quota/scheduler.h"
#include "util/math.h"

/* SYSTEM_QUOTAS if the path is none of them. Any user's ledger counts as USER_QUOTA: each process is in the
 * quota of its own user, which may have changed since the path was stored. */
static int system_kind_of(const struct system_quotas *system, const char *path)
{
    int kind = 0;
    while (kind < SYSTEM_QUOTAS && strcmp(path, system->paths[kind]) != 0)
        kind++;
    return kind == SYSTEM_QUOTAS && is_user_ledger_path(path) ? USER_QUOTA : kind;
}

bool hierarchy_parent(const struct system_quotas *system, const char *path, const char *stored_parent,
                      char parent[LEDGER_PATH])
{
    int kind = system_kind_of(system, path);
    if (kind == SYSTEM_QUOTAS && *stored_parent && system_kind_of(system, stored_parent) == SYSTEM_QUOTAS)
        return str_copy(parent, LEDGER_PATH, stored_parent);
    for (kind = kind == SYSTEM_QUOTAS ? 0 : kind + 1; kind < SYSTEM_QUOTAS; kind++)
        if (*system->paths[kind])
            return str_copy(parent, LEDGER_PATH, system->paths[kind]);
    return false;
}

/* Every user joins the scheduler's and the machine's quotas. A ledger that a variable names is for whoever
 * may write to its directory. */
static mode_t mode_for(enum quota_kind kind, const char *path)
{
    if (kind != PATH_QUOTA)
        return kind == SCHEDULER_QUOTA || kind == MACHINE_QUOTA ? 0666 : 0600;
    char directory[LEDGER_PATH];
    struct stat status;
    str_format(directory, sizeof directory, "%.*s", (int)(strrchr(path, '/') - path + 1), path);
    mode_t writers = stat(directory, &status) == 0 ? status.st_mode & (S_IWGRP | S_IWOTH) : 0;
    return 0600 | writers | writers << 1;
}

static bool other_users_may_write(const char *path)
{
    struct stat status;
    return !str_ends_with(path, "/" CDI_LEDGER) && stat(path, &status) == 0 &&
           status.st_mode & (S_IWGRP | S_IWOTH);
}

/* Opens a ledger that `run` has created. */
static bool open_linked(struct ledger *ledger, const char *path, struct error *error)
{
    keeper_request_access(path);
    return ledger_open(ledger, locate_ledger(path), NULL, error);
}

static bool open_ledger(struct ledger *ledger, enum quota_kind kind, const char *path,
                        const struct effective_config *config, struct error *error)
{
    if (kind != LINKED_QUOTA && !check_no_mig_uuid(config_limits(config, kind), error))
        return false;
    if ((kind == SCHEDULER_QUOTA && !scheduler_make_directory(&config->hami, error)) ||
        (kind == DEFAULT_QUOTA && !quota_make_directory(&config->environment, error)))
        return false;
    bool is_private = kind == USER_QUOTA || kind == DEFAULT_QUOTA;
    struct ledger_params params = {config_limits(config, kind), "", mode_for(kind, path), is_private};
    return kind == LINKED_QUOTA ? open_linked(ledger, path, error)
                                : ledger_open(ledger, locate_ledger(path), &params, error);
}

/* Opens a quota that the settings describe, and applies their limits to it. */
static bool join_quota(struct ledger *ledger, enum quota_kind kind, const char *path,
                       const struct effective_config *config, bool *was_idle, struct error *error)
{
    *was_idle = !ledger_is_in_use(path);
    if (open_ledger(ledger, kind, path, config, error)) {
        ledger->is_multi_user = kind == MACHINE_QUOTA && other_users_may_write(path);
        if (apply_limits(ledger, kind, config, *was_idle, error))
            return true;
        ledger_close(ledger);
    }
    struct stat status;
    if (kind == SCHEDULER_QUOTA)
        fail(error, "the scheduler's cache file cannot hold the quota: %s", error->text);
    else if (kind == USER_QUOTA && lstat(path, &status) == 0 && status.st_uid != geteuid())
        fail(error, "%s should be this user's ledger but belongs to user %u; ask root to remove it", path,
             (unsigned)status.st_uid);
    return false;
}

static const struct ledger *find_level(const struct hierarchy *hierarchy, uint64_t identity)
{
    for (int level = 0; level < hierarchy->depth; level++)
        if (hierarchy->levels[level].identity == identity)
            return &hierarchy->levels[level];
    return NULL;
}

/* Takes the ledger over. One that is a level already, under whatever path, is closed. */
static bool add_level(struct hierarchy *hierarchy, struct ledger *ledger, struct error *error)
{
    bool is_known = find_level(hierarchy, ledger->identity);
    if (!is_known && hierarchy->depth < LEVELS_MAX) {
        hierarchy->levels[hierarchy->depth++] = *ledger;
        *ledger = (struct ledger){0};
        return true;
    }
    ledger_close(ledger);
    return is_known || fail(error, "quotas are nested more than %d deep at %s", NESTING_MAX, ledger->path);
}

static bool add_own_levels(struct hierarchy *hierarchy, const struct system_quotas *system,
                           const struct effective_config *config, struct error *error)
{
    struct ledger ledger;
    char path[LEDGER_PATH];
    bool was_idle;
    if (!config_own_ledger(config, path, error))
        return false;
    int kind = system_kind_of(system, path);
    if (kind < SYSTEM_QUOTAS && strcmp(path, system->paths[kind]) == 0)
        return true;
    if (!join_quota(&ledger, config_own_kind(config), path, config, &was_idle, error) ||
        !add_level(hierarchy, &ledger, error))
        return false;
    /* A cycle adds no level, and so ends the loop. */
    for (int level = 0; level < hierarchy->depth; level++) {
        ledger_parent(&hierarchy->levels[level], path);
        if (hierarchy_parent(system, hierarchy->levels[level].path, path, path) &&
            system_kind_of(system, path) == SYSTEM_QUOTAS &&
            !(open_linked(&ledger, path, error) && add_level(hierarchy, &ledger, error)))
            return false;
    }
    return true;
}

/* Where the config file allows errors, one in an inner quota must not lift the file's own limits. */
static bool continues_without(const struct effective_config *config, const struct error *error)
{
    char path[LEDGER_PATH];
    if (!config_file_ledger(config, path) || !config_fails_open(config))
        return false;
    WARN_ONCE("%s. Only the other quotas apply", error->text);
    return true;
}

/* The outermost is opened first, so that each gets its own limits even if a variable names its file too. */
static bool add_levels(struct hierarchy *hierarchy, struct ledger ledgers[SYSTEM_QUOTAS],
                       const struct effective_config *config, struct error *error)
{
    struct system_quotas system;
    bool was_idle, has_system_quota = false;
    config_system_quotas(config, geteuid(), &system);
    remove_lifted_limits(&system, config);
    for (int kind = SYSTEM_QUOTAS - 1; kind >= 0; kind--) {
        bool is_scheduler = kind == SCHEDULER_QUOTA;
        bool is_ok = is_scheduler && !config->hami.is_valid
                         ? fail(error, "%s", config->hami.error.text)
                         : !*system.paths[kind] ||
                               join_quota(&ledgers[kind], kind, system.paths[kind], config,
                                          is_scheduler ? &hierarchy->hami_was_idle : &was_idle, error);
        if (!is_ok && !(is_scheduler && continues_without(config, error)))
            return false;
        has_system_quota |= ledger_is_open(&ledgers[kind]);
    }
    if ((!has_system_quota || config_names_a_quota(config)) &&
        !add_own_levels(hierarchy, &system, config, error)) {
        hierarchy_close(hierarchy);
        if (!continues_without(config, error))
            return false;
    }
    warn_of_scheduler(&ledgers[SCHEDULER_QUOTA], config);
    hierarchy->own_depth = hierarchy->depth;
    hierarchy->is_implicit = !has_system_quota && !config_names_a_quota(config);
    for (int kind = 0; kind < SYSTEM_QUOTAS; kind++) {
        uint64_t identity = ledgers[kind].identity;
        if (!ledger_is_open(&ledgers[kind]))
            continue;
        if (!add_level(hierarchy, &ledgers[kind], error))
            return false;
        if (kind == SCHEDULER_QUOTA)
            hierarchy->hami = find_level(hierarchy, identity);
    }
    return true;
}

bool hierarchy_open(struct hierarchy *hierarchy, const struct effective_config *config, struct error *error)
{
    memset(hierarchy, 0, sizeof *hierarchy);
    if (!config->file_is_valid)
        return fail(error, "%s", config->file_error.text);
    struct ledger ledgers[SYSTEM_QUOTAS] = {0};
    if (add_levels(hierarchy, ledgers, config, error))
        return true;
    for (int kind = 0; kind < SYSTEM_QUOTAS; kind++)
        ledger_close(&ledgers[kind]);
    hierarchy_close(hierarchy);
    return false;
}

void hierarchy_close(struct hierarchy *hierarchy)
{
    while (hierarchy->depth > 0)
        if (!(hierarchy->borrowed >> --hierarchy->depth & 1))
            ledger_close(&hierarchy->levels[hierarchy->depth]);
    hierarchy->hami = NULL;
}

static void borrow_level(struct hierarchy *next, const struct hierarchy *previous, int level)
{
    if (previous->hami == &previous->levels[level])
        next->hami = &next->levels[next->depth];
    next->borrowed |= 1U << next->depth;
    next->levels[next->depth++] = previous->levels[level];
}

bool hierarchy_open_for_user(struct hierarchy *next, const struct hierarchy *previous,
                             const struct effective_config *config, struct error *error)
{
    struct system_quotas system;
    struct ledger user = {0};
    bool was_idle;
    if (previous->is_implicit)
        return hierarchy_open(next, config, error);
    memset(next, 0, sizeof *next);
    if (!config->file_is_valid)
        return fail(error, "%s", config->file_error.text);
    config_system_quotas(config, geteuid(), &system);
    const char *path = system.paths[USER_QUOTA];
    if (*path && !join_quota(&user, USER_QUOTA, path, config, &was_idle, error))
        return false;

    int level = 0, inner_depth = previous->hami ? (int)(previous->hami - previous->levels) + 1 : 0;
    next->own_depth = previous->own_depth;
    for (; level < previous->own_depth || level < inner_depth; level++)
        borrow_level(next, previous, level);
    if (*path && !add_level(next, &user, error))
        return false;
    for (; level < previous->depth && next->depth < LEVELS_MAX; level++)
        if (!is_user_ledger_path(previous->levels[level].path))
            borrow_level(next, previous, level);
    if (next->depth > 0)
        return true;
    /* The previous user's quota was the only one, and this user has none. */
    return hierarchy_open(next, config, error);
}

bool hierarchy_open_around(struct hierarchy *enclosing, const struct effective_config *config,
                           const char *path, char stored_parent[LEDGER_PATH], struct error *error)
{
    /* Inside a quota of `run`, the limits in the variables are for the new one. */
    struct effective_config outer = *config;
    if (*outer.linked_ledger)
        outer.environment.limits = (struct limits){0};
    if (!hierarchy_open(enclosing, &outer, error))
        return false;
    const struct ledger *innermost = &enclosing->levels[0];
    if (strcmp(path, innermost->path) == 0) {
        ledger_parent(innermost, stored_parent);
        return true;
    }
    if (enclosing->own_depth >= NESTING_MAX)
        return fail(error, "quotas can be nested %d deep, and this would be one more", NESTING_MAX);
    /* Each process finds the config file's quotas by itself. The scheduler's is stored, since a process may
     * lose the variables that name it. */
    str_copy(stored_parent, LEDGER_PATH, enclosing->own_depth || enclosing->hami ? innermost->path : "");
    return true;
}

bool hierarchy_is_strict(const struct hierarchy *hierarchy)
{
    for (int level = 0; level < hierarchy->depth; level++) {
        struct limits limits;
        ledger_read_limits(&hierarchy->levels[level], &limits);
        if (limits_restrict_memory(&limits) && !limits_fail_open(&limits))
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

uint32_t hierarchy_priority(const struct hierarchy *hierarchy)
{
    uint32_t priority = 0;
    for (int level = 0; level < hierarchy->depth; level++)
        priority = priority_lower(priority, ledger_option(&hierarchy->levels[level], OPTION_PRIORITY));
    return priority;
}

uint64_t hierarchy_parent_limit(const struct hierarchy *hierarchy, int level, const struct gpu_id *gpu)
{
    uint64_t limits[LEVELS_MAX], tightest = gpu->size;
    hierarchy_limits(hierarchy, gpu, limits);
    while (++level < hierarchy->depth)
        tightest = min_u64(tightest, limits[level]);
    return tightest;
}

uint64_t hierarchy_scope(const struct hierarchy *hierarchy, int level)
{
    while (++level < hierarchy->depth) {
        const struct ledger *ledger = &hierarchy->levels[level];
        if (ledger_is_placed(ledger) || ledger_wants_reserve(ledger))
            return ledger->identity;
    }
    return 0;
}

int64_t hierarchy_idle_suspend(const struct hierarchy *hierarchy)
{
    int64_t shortest = 0;
    for (int level = 0; level < hierarchy->depth; level++) {
        int64_t time = ledger_idle_suspend(&hierarchy->levels[level]);
        shortest = time && (!shortest || time < shortest) ? time : shortest;
    }
    return shortest;
}
