#include "cli/run/preload_link.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "ledger/ledger.h"
#include "quota/paths.h"

bool link_can_lie_in(const char *directory, struct error *error)
{
    return !strpbrk(directory, " :$") ||
           fail(error,
                "LD_PRELOAD cannot name a file in %s; choose a GPUQUOTA_DIR without spaces, colons or $",
                directory);
}

bool link_place(const struct link *link, struct error *error)
{
    char draft[LEDGER_PATH + 32];
    str_format(draft, sizeof draft, "%s.%d" TMP_SUFFIX, link->path, (int)getpid());
    unlink(draft);
    return (symlink(link->library, draft) == 0 && rename(draft, link->path) == 0) ||
           fail(error, "cannot create the link %s: %s", link->path, strerror(errno));
}

void link_keep(struct link *link, const struct settings *settings)
{
    struct stat status;
    struct error error;
    if (lstat(link->path, &status) == 0 || errno != ENOENT)
        return;
    bool is_back = quota_make_directory(settings, &error) && link_place(link, &error);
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
