#include "node/walk.h"

#include <dirent.h>
#include <limits.h>
#include <string.h>
#include <sys/stat.h>

#include "hami/read.h"
#include "quota/paths.h"
#include "util/file.h"

static bool is_ledger(const struct walk_entry *entry, unsigned char type, unsigned flags)
{
    struct stat status;
    if (str_ends_with(entry->name, TMP_SUFFIX))
        return flags & WALK_TMP && strstr(entry->name, LEDGER_SUFFIX ".");
    return str_ends_with(entry->name, LEDGER_SUFFIX) ||
           (is_named_as_a_cache(entry->name) && type != DT_DIR) ||
           (flags & WALK_ANY_NAME && fstatat(entry->dir_fd, entry->name, &status, AT_SYMLINK_NOFOLLOW) == 0 &&
            S_ISREG(status.st_mode) &&
            (status.st_size == LEDGER_FILE_SIZE || status.st_size == LEDGER_EXTENDED_SIZE));
}

/* Closes the descriptor, which may be -1. */
static void walk_directory(int fd, const char *directory, int depth, const struct walk *walk)
{
    DIR *listing = fd >= 0 && strlen(directory) < LEDGER_PATH ? fdopendir(fd) : NULL;
    if (!listing) {
        file_close(fd);
        return;
    }
    if (walk->enter)
        walk->enter(fd, directory, depth, walk->context);
    char path[LEDGER_PATH + NAME_MAX + 1];
    for (struct dirent *item; (item = readdir(listing));) {
        struct walk_entry entry = {fd, depth, item->d_name, path};
        str_format(path, sizeof path, "%s/%s", directory, entry.name);
        enum walk_action action = walk->filter ? walk->filter(&entry, walk->context) : WALK_TAKE;
        if (action == WALK_LEAVE_DIRECTORY)
            break;
        if (action == WALK_SKIP || strcmp(entry.name, ".") == 0 || strcmp(entry.name, "..") == 0)
            continue;
        if (is_ledger(&entry, item->d_type, walk->flags))
            walk->visit(&entry, walk->context);
        else if (depth < walk->max_depth && (item->d_type == DT_DIR || item->d_type == DT_UNKNOWN))
            walk_directory(openat(fd, entry.name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC), path,
                           depth + 1, walk);
    }
    closedir(listing);
}

void walk_ledgers(const char *directory, const struct walk *walk)
{
    walk_directory(file_open(directory, O_RDONLY | O_DIRECTORY, 0), directory, 0, walk);
}
