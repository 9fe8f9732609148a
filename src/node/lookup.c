/* Finds the ledger that a command's NAME stands for. */
#include "node/lookup.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "node/proc.h"
#include "node/walk.h"

enum {
    PID_DIGITS_MAX = 9
};

struct candidates {
    struct quota_list list;
    struct error *error;
};

static void add_if_container_quota(const struct walk_entry *file, void *context)
{
    struct candidates *candidates = context;
    if (is_container_quota_file(file->name))
        quotas_add(&candidates->list, file->path, SNAPSHOT_NO_PIDS, candidates->error);
}

static bool find_in_directory(const char *directory, char path[LEDGER_PATH], struct error *error)
{
    struct candidates candidates = {.error = error};
    struct quota_list *list = &candidates.list;
    fail(error, "%s is no container's directory: it shows neither a cache file nor " CDI_LEDGER, directory);
    walk_ledgers(directory, &(struct walk){add_if_container_quota, .context = &candidates});
    if (list->count == 0) {
        quotas_free(list);
        return false;
    }
    quotas_sort(list);
    bool found = list->count > 1 && list->items[1].active
                     ? fail(error, "%s holds several active quotas; name one of the files", directory)
                     : str_copy(path, LEDGER_PATH, list->items[0].path);
    quotas_free(list);
    return found;
}

static bool find_by_path(const char *absolute, char path[LEDGER_PATH], struct error *error)
{
    struct stat status;
    if (stat(absolute, &status) == 0 && S_ISDIR(status.st_mode))
        return find_in_directory(absolute, path, error);
    return str_copy(path, LEDGER_PATH, absolute) || fail(error, "the ledger's path is too long");
}

static bool is_called(const char *path, const char *name)
{
    return strcmp(quota_name(path).text, name) == 0 || strcmp(quota_label(path).text, name) == 0;
}

/* The caller's own quota and the config file's may be outside the quota directory. */
static bool find_among_own(const char *name, char path[LEDGER_PATH], struct error *error)
{
    if (!lookup_includes(geteuid()))
        return fail(error, "%s has no quota named \"%s\" that this user can see",
                    user_text(ctx->lookup.user).text, name);
    if (!quota_path(&ctx->config.environment, name, path, error))
        return false;
    return access(path, F_OK) == 0 || (own_ledger(path) && is_called(path, name)) ||
           (config_file_ledger(&ctx->config, path) && is_called(path, name)) ||
           fail(error, NO_SUCH_QUOTA " \"%s\"; gpuquota status --all lists them", name);
}

static bool find_users_quota(uint32_t user, char path[LEDGER_PATH], struct error *error)
{
    struct short_text name = user_text(user);
    user_ledger_path(user, path);
    if (access(path, F_OK) != 0)
        return fail(error,
                    "%s has no quota from the config file, or has used no GPU since the machine started; "
                    "gpuquota status --user %s lists their quotas",
                    name.text, name.text);
    return access(path, R_OK) == 0 ||
           fail(error, "only %s and root can read or change the quota %s", name.text, quota_label(path).text);
}

static bool find_elsewhere(const char *name, char path[LEDGER_PATH], struct error *error)
{
    char absolute[PATH_MAX];
    struct listing listing;
    struct error ignored;
    uint32_t user;
    bool is_known = false;
    records_read_with_pids(&listing.records);
    scan_quotas(&listing.scan, &ctx->lookup.dirs);
    bool found = find_listed_name(&listing, name, path, &is_known, error);
    bool is_pid = str_is_number(name) && strlen(name) <= PID_DIGITS_MAX;
    if (!found && !is_known && realpath(name, absolute))
        found = find_by_path(absolute, path, error);
    else if (!found && !is_known && is_pid)
        found = find_quota_of_process(&listing, (int32_t)strtol(name, NULL, 10), path, error);
    else if (!found && !is_known && parse_user(name, &user, &ignored))
        found = find_users_quota(user, path, error);
    scan_free(&listing.scan);
    records_free(&listing.records);
    return found;
}

/* A PID or a path could lead to anybody's quota. */
static bool check_owner(const char *path, struct error *error)
{
    struct stat status;
    return stat(path, &status) != 0 || lookup_includes(status.st_uid) ||
           fail(error, "the quota %s is %s's, not %s's", quota_label(path).text,
                user_text(status.st_uid).text, user_text(ctx->lookup.user).text);
}

bool find_quota(const char *name, char path[LEDGER_PATH], struct error *error)
{
    if (!name && !ctx->lookup.has_user)
        return own_ledger(path) ||
               fail(error, "this shell is in no quota; name one (gpuquota status lists them)");
    bool found = !name          ? find_users_quota(ctx->lookup.user, path, error)
                 : *name == '/' ? find_by_path(name, path, error)
                                : find_among_own(name, path, error) || find_elsewhere(name, path, error);
    return found && check_owner(path, error);
}
