#include "cli/run/preload_link.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "ledger/ledger.h"
#include "quota/paths.h"

bool preload_link_check_directory(const char *directory, struct error *error)
{
    return !strpbrk(directory, " :$") ||
           fail(error,
                "LD_PRELOAD cannot name a file in %s; choose a GPUQUOTA_DIR without spaces, colons or $",
                directory);
}

bool preload_link_create(const struct preload_link *link, struct error *error)
{
    char temporary[LEDGER_PATH + 32];
    str_format(temporary, sizeof temporary, "%s.%d" TMP_SUFFIX, link->path, (int)getpid());
    unlink(temporary);
    return (symlink(link->library, temporary) == 0 && rename(temporary, link->path) == 0) ||
           fail(error, "cannot create the link %s: %s", link->path, strerror(errno));
}

void preload_link_repair(struct preload_link *link, const struct settings *settings)
{
    struct stat status;
    struct error error;
    if (lstat(link->path, &status) == 0 || errno != ENOENT)
        return;
    bool is_back = quota_make_directory(settings, &error) && preload_link_create(link, &error);
    if (link->has_warned)
        return;
    link->has_warned = true;
    if (is_back)
        log_msg(
            "warning: %s was deleted, and is back; a program that started in between is outside the quota",
            link->path);
    else
        log_msg("warning: new programs start outside the quota, whose link was deleted: %s", error.text);
}
