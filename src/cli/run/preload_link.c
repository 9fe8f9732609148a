#include "cli/run/preload_link.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/run/preflight.h"
#include "ledger/ledger.h"
#include "quota/paths.h"
#include "util/file.h"

bool preload_link_check_directory(const char *directory, struct error *error)
{
    return !strpbrk(directory, " :$") ||
           fail(error,
                "LD_PRELOAD cannot name a file in %s; choose a GPUQUOTA_DIR without spaces, colons or $",
                directory);
}

bool preload_link_init(struct preload_link *link, const char *ledger_path, struct error *error)
{
    str_format(link->path, sizeof link->path, "%s" LINK_SUFFIX, ledger_path);
    if (!find_library(link->library, error))
        return false;
    link->library_fd = file_open(link->library, O_RDONLY, 0);
    return true;
}

static bool point_to(const struct preload_link *link, const char *target, struct error *error)
{
    char temporary[LEDGER_PATH + 32];
    str_format(temporary, sizeof temporary, "%s.%d" TMP_SUFFIX, link->path, (int)getpid());
    unlink(temporary);
    return (symlink(target, temporary) == 0 && rename(temporary, link->path) == 0) ||
           fail(error, "cannot create the link %s: %s", link->path, strerror(errno));
}

bool preload_link_create(struct preload_link *link, struct error *error)
{
    link->leads_to_fd = false;
    return point_to(link, link->library, error) &&
           (access(link->path, F_OK) == 0 || errno != ELOOP ||
            fail(error,
                 "the link %s cannot be followed, as on a mount with nosymfollow; choose another "
                 "GPUQUOTA_DIR",
                 link->path));
}

static bool point_to_fd(struct preload_link *link, struct error *error)
{
    char self[PATH_MAX], target[PATH_MAX + 32];
    if (link->library_fd < 0 || !realpath("/proc/self", self))
        return fail(error, "there is no other way to reach the library");
    str_format(target, sizeof target, "%s/fd/%d", self, link->library_fd);
    return link->leads_to_fd = point_to(link, target, error);
}

static bool is_missing(const char *path)
{
    return access(path, F_OK) != 0 && errno == ENOENT;
}

static const char *deleted_file(const struct preload_link *link)
{
    return is_missing(link->library) ? link->library : link->path;
}

void preload_link_repair(struct preload_link *link, const struct settings *settings)
{
    struct error error;
    if (link->leads_to_fd && !is_missing(link->library))
        preload_link_create(link, &error);
    if (!is_missing(link->path))
        return;
    const char *deleted = deleted_file(link);
    bool is_repaired = quota_make_directory(settings, &error) &&
                       (deleted == link->library ? point_to_fd : preload_link_create)(link, &error);
    if (link->has_warned)
        return;
    link->has_warned = true;
    if (!is_repaired)
        log_msg("warning: %s was deleted, so new programs start outside the quota: %s", deleted, error.text);
    else if (link->leads_to_fd)
        log_msg("warning: %s was deleted. This user's new programs now load the job's open copy; any other "
                "that has started since is outside the quota",
                deleted);
    else
        log_msg(
            "warning: %s was deleted, and is back; a program that started in between is outside the quota",
            deleted);
}

void preload_link_release(struct preload_link *link)
{
    struct error ignored;
    if (!link->has_warned && is_missing(link->path))
        log_msg("warning: %s was deleted; any program that started afterwards ran outside the quota",
                deleted_file(link));
    if (link->leads_to_fd)
        preload_link_create(link, &ignored);
}
