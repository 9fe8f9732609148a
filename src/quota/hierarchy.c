#include "quota/hierarchy.h"

#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "config/parse.h"
#include "hami/paths.h"
#include "quota/paths.h"
#include "util/file.h"
#include "util/math.h"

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
    if (ledger_change_terms(ledger, terms, change))
        return true;
    ledger_close(ledger);
    return fail(error, "the ledger %s has no room for more than %d limits for single GPUs", path,
                TERMS_RULES);
}

/* A process that was given no limit must not take away the one that the others have. */
static enum terms_change replace_if_limited(const struct terms *terms)
{
    return terms_limit_anything(terms) ? TERMS_REPLACE : TERMS_FILL;
}

static bool is_idle(const char *path)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY);
    if (fd < 0)
        return true;
    bool is_in_use = file_range_is_locked(fd, LOCK_PRESENCE, 1);
    close(fd);
    return !is_in_use;
}

/* One that is left from an earlier job keeps that job's limit, which its next user does not expect. */
static bool open_by_path(struct ledger *ledger, const char *path, const struct terms *terms,
                         struct error *error)
{
    bool was_idle = is_idle(path);
    struct terms kept;
    if (!open_with_terms(ledger, path, terms, TERMS_FILL, false, error))
        return false;
    ledger_read_terms(ledger, &kept);
    if (was_idle && terms->memory && kept.memory && kept.memory != terms->memory)
        say("warning: the ledger %s keeps its limit of %s; remove that file for %s to apply", path,
            amount_text(kept.memory).text, amount_text(terms->memory).text);
    return true;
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
        return open_by_path(ledger, path, &settings->terms, error);
    return quota_make_directory(settings, error) &&
           open_with_terms(ledger, path, &settings->terms, replace_if_limited(&settings->terms), true, error);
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

static bool is_a_users_ledger(const char *path)
{
    const char *root = quota_root();
    return text_starts_with(path, root) && text_starts_with(path + strlen(root), "/" USER_LEDGER_PREFIX);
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
        /* Each process adds its own user's quota, and it may have changed user since the link was made. */
        if (is_a_users_ledger(parent))
            continue;
        if (*parent && (!ledger_open(&ledger, parent, NULL, error) || !add_level(chain, &ledger, error)))
            return false;
    }
    return true;
}

static bool open_machine_quota(struct ledger *ledger, const struct instructions *told, struct error *error)
{
    char path[LEDGER_PATH];
    const struct terms *terms = &told->conf.terms;
    return !instructions_machine_ledger(told, path) ||
           open_with_terms(ledger, path, terms, replace_if_limited(terms), false, error);
}

static bool open_user_quota(struct ledger *ledger, const struct instructions *told, struct error *error)
{
    char path[LEDGER_PATH];
    struct stat status;
    if (!instructions_user_ledger(told, path))
        return true;
    if (!open_with_terms(ledger, path, &told->conf.user, TERMS_FILL, true, error)) {
        if (lstat(path, &status) == 0 && status.st_uid != geteuid())
            fail(error, "%s should be this user's ledger but belongs to user %u; ask root to remove it", path,
                 (unsigned)status.st_uid);
        return false;
    }
    /* The user owns the file and could `set` it, so every process puts the config file's terms back. */
    ledger->file->header.replaced_by = 0;
    return ledger_change_terms(ledger, &told->conf.user, TERMS_REPLACE) ||
           fail(error, "the ledger %s has no room for more limits for single GPUs; remove it", path);
}

/* The file outlives the container, for `explain`. One that nobody has open takes the new limits. */
static bool open_scheduled_quota(struct ledger *ledger, const struct instructions *told, bool *was_idle,
                                 struct error *error)
{
    const struct scheduling *scheduling = &told->scheduling;
    const struct settings *settings = &scheduling->settings;
    if (!scheduling->is_good)
        return fail(error, "%s", scheduling->error.text);
    if (!*settings->ledger)
        return true;
    *was_idle = is_idle(settings->ledger);
    enum terms_change change = *was_idle && scheduling->gives_limits ? TERMS_REPLACE : TERMS_FILL;
    struct error cause;
    return (pod_make_directory(scheduling, &cause) &&
            open_with_terms(ledger, settings->ledger, &settings->terms, change, false, &cause)) ||
           fail(error, "the scheduler's cache file cannot hold the quota: %s", cause.text);
}

/* The quotas that a process is in without asking. */
struct imposed {
    struct ledger scheduled, user, machine;
};

/* Where the config file lets errors pass, trouble with a quota inside must not lift the file's own. */
static bool goes_on_without(const struct imposed *imposed, const struct instructions *told,
                            const struct error *error)
{
    if ((!imposed->user.file && !imposed->machine.file) || !instructions_are_lenient(told))
        return false;
    say("warning: %s. Only the other quotas apply", error->text);
    return true;
}

static bool add_imposed(struct chain *chain, struct ledger *ledger, struct error *error)
{
    bool added = !ledger->file || add_level(chain, ledger, error);
    ledger->file = NULL;
    return added;
}

/* The outermost is opened first, so that each gets its proper terms whoever else names its file. */
static bool add_levels(struct chain *chain, struct imposed *imposed, const struct instructions *told,
                       struct error *error)
{
    if (!open_machine_quota(&imposed->machine, told, error) || !open_user_quota(&imposed->user, told, error))
        return false;
    if (!open_scheduled_quota(&imposed->scheduled, told, &chain->scheduled_was_idle, error) &&
        !goes_on_without(imposed, told, error))
        return false;
    bool has_imposed = imposed->machine.file || imposed->user.file || imposed->scheduled.file;
    if ((!has_imposed || instructions_name_a_quota(told)) && !add_own_levels(chain, told, error)) {
        chain_close(chain);
        if (!goes_on_without(imposed, told, error))
            return false;
    }
    return add_imposed(chain, &imposed->scheduled, error) && add_imposed(chain, &imposed->user, error) &&
           add_imposed(chain, &imposed->machine, error);
}

bool chain_open(struct chain *chain, const struct instructions *told, struct error *error)
{
    chain->depth = 0;
    chain->scheduled = NULL;
    if (!told->conf_is_good)
        return fail(error, "%s", told->conf_error.text);
    struct imposed imposed = {0};
    bool opened = add_levels(chain, &imposed, told, error);
    ledger_close(&imposed.scheduled);
    ledger_close(&imposed.user);
    ledger_close(&imposed.machine);
    if (!opened)
        chain_close(chain);
    for (int level = 0; level < chain->depth; level++)
        if (chain->levels[level].identity == imposed.scheduled.identity)
            chain->scheduled = &chain->levels[level];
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
        if (terms_limit_memory(&terms) && !terms_tolerate_errors(&terms))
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
