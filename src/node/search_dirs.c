#include "node/search_dirs.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "util/file.h"

static bool resolve_directory(const char *flag, const char *directory, char path[PATH_MAX])
{
    int fd = realpath(directory, path) ? file_open(path, O_RDONLY | O_DIRECTORY, 0) : -1;
    if (fd < 0)
        log_msg("%s %s: %s", flag, directory, strerror(errno));
    file_close(fd);
    return fd >= 0;
}

bool search_dirs_add(struct search_dirs *dirs, const char *directory)
{
    char path[PATH_MAX];
    if (!resolve_directory("--dir", directory, path))
        return false;
    if (dirs->count < SEARCH_DIRS_MAX && str_copy(dirs->directories[dirs->count++], LEDGER_PATH, path))
        return true;
    log_msg("--dir takes up to %d directories, with paths of up to %d bytes", SEARCH_DIRS_MAX,
            LEDGER_PATH - 1);
    return false;
}

bool search_dirs_set_pod_logs(struct search_dirs *dirs, const char *directory)
{
    char path[PATH_MAX];
    dirs->pod_logs = directory;
    return resolve_directory("--pod-logs", directory, path);
}
