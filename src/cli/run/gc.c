#include "cli/run/gc.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "hami/read.h"
#include "ledger/profile_format.h"
#include "node/walk.h"
#include "quota/paths.h"
#include "util/file.h"

enum {
    ENVIRONMENT_MAX = 1 << 20,
    TMP_SECONDS = 600
};

struct ended {
    char path[LEDGER_PATH];
    struct timespec at;
    bool is_named_by_a_process;
};

struct ended_list {
    size_t count;
    struct ended *items;
};

void remove_quota(const char *path)
{
    static const char *const companions[] = {LINK_SUFFIX, PROFILE_SUFFIX};
    ledger_remove(locate_ledger(path), companions, COUNT_OF(companions));
}

void remove_profile_log(const char *path)
{
    char log[LEDGER_PATH + sizeof PROFILE_SUFFIX];
    str_format(log, sizeof log, "%s" PROFILE_SUFFIX, path);
    if (access(log, F_OK) == 0 && !ledger_is_in_use(path))
        unlink(log);
}

static void note_if_ended(const struct walk_entry *file, void *context)
{
    struct ended_list *list = context;
    struct ended ended = {0};
    struct stat status, link_status;
    char link[LEDGER_PATH + sizeof LINK_SUFFIX];
    if (!str_copy(ended.path, sizeof ended.path, file->path) || lstat(ended.path, &status) != 0 ||
        status.st_uid != geteuid())
        return;
    if (str_ends_with(file->name, TMP_SUFFIX) && time(NULL) - status.st_mtime > TMP_SECONDS)
        ledger_remove_tmp(file->path);
    /* Only quotas that `run` made have a link. */
    str_format(link, sizeof link, "%s" LINK_SUFFIX, ended.path);
    if (lstat(link, &link_status) != 0 || ledger_is_in_use(ended.path))
        return;
    ended.at = status.st_mtim;
    struct ended *items = realloc(list->items, (list->count + 1) * sizeof *items);
    if (items) {
        list->items = items;
        items[list->count++] = ended;
    }
}

static int newest_first(const void *left, const void *right)
{
    const struct timespec *a = &((const struct ended *)left)->at, *b = &((const struct ended *)right)->at;
    if (a->tv_sec != b->tv_sec)
        return a->tv_sec < b->tv_sec ? 1 : -1;
    return (a->tv_nsec < b->tv_nsec) - (a->tv_nsec > b->tv_nsec);
}

/* A daemon that has not opened a GPU yet holds no lock, but its environment names the ledger. */
static void mark_named(struct ended *items, size_t count)
{
    DIR *proc = opendir("/proc");
    char *text = malloc(ENVIRONMENT_MAX), path[300];
    for (struct dirent *entry; proc && text && (entry = readdir(proc));) {
        str_format(path, sizeof path, "/proc/%s/environ", entry->d_name);
        ssize_t length = entry->d_name[0] <= '9' ? file_read(path, text, ENVIRONMENT_MAX) : 0;
        for (size_t i = 0; length > 0 && i < count; i++)
            items[i].is_named_by_a_process |=
                memmem(text, length, items[i].path, strlen(items[i].path)) != NULL;
    }
    free(text);
    if (proc)
        closedir(proc);
}

void remove_old_quotas(const struct settings *settings)
{
    char directory[LEDGER_PATH];
    struct ended_list list = {0};
    quota_directory(settings, directory);
    walk_ledgers(directory, &(struct walk){note_if_ended, &list, .flags = WALK_TMP});
    if (list.count == 0)
        return;
    qsort(list.items, list.count, sizeof *list.items, newest_first);
    size_t kept = 0;
    while (kept < list.count && kept < KEPT_MAX &&
           time(NULL) - list.items[kept].at.tv_sec < KEPT_HOURS * 3600)
        kept++;
    if (kept < list.count)
        mark_named(list.items + kept, list.count - kept);
    for (size_t i = kept; i < list.count; i++)
        if (!list.items[i].is_named_by_a_process)
            remove_quota(list.items[i].path);
    free(list.items);
}
