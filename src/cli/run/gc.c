#include "cli/run/gc.h"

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
#include "util/array.h"
#include "util/file.h"

enum {
    ENVIRONMENT_MAX = 1 << 20,
    TMP_SECONDS = 600
};

struct ended {
    char path[LEDGER_PATH];
    struct timespec at;
    bool is_prepared, is_named_by_a_process;
};

struct ended_list {
    size_t count;
    struct ended *items;
};

static void remove_quota(const char *path)
{
    static const char *const companions[] = {LINK_SUFFIX, PROFILE_SUFFIX};
    ledger_remove(locate_ledger(path), companions, COUNT_OF(companions));
}

void job_quota_close(struct job_quota *quota, bool has_survivors)
{
    const char *path = quota->ledger.path;
    bool was_deleted = ledger_was_deleted(&quota->ledger);
    bool saw_a_gpu = ledger_gpu_count(&quota->ledger) != 0 || ledger_has_uncounted(&quota->ledger);
    claim_release(&quota->claim, has_survivors);
    ledger_close(&quota->ledger);
    if (was_deleted) /* the path may be another quota's by now */
        return;
    utimensat(AT_FDCWD, path, NULL, AT_SYMLINK_NOFOLLOW); /* its age counts from now */
    if (!quota->name && !saw_a_gpu && !has_survivors)
        remove_quota(path);
}

void job_quota_discard(struct job_quota *quota)
{
    bool was_deleted = ledger_was_deleted(&quota->ledger);
    claim_release(&quota->claim, false);
    ledger_close(&quota->ledger);
    if (!was_deleted)
        remove_quota(quota->ledger.path);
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
    ended.is_prepared = status.st_mode & S_ISVTX;
    struct ended *added = ARRAY_PUSH(list->items, list->count);
    if (added)
        *added = ended;
}

static int newest_first(const void *left, const void *right)
{
    const struct timespec *a = &((const struct ended *)left)->at, *b = &((const struct ended *)right)->at;
    if (a->tv_sec != b->tv_sec)
        return a->tv_sec < b->tv_sec ? 1 : -1;
    return (a->tv_nsec < b->tv_nsec) - (a->tv_nsec > b->tv_nsec);
}

/* A job of an older release, or one whose keeper was killed, holds no lock until it opens a GPU. Its
 * environment usually still names the ledger. */
static bool mark_named(int32_t pid, void *context)
{
    static char text[ENVIRONMENT_MAX];
    struct ended_list *list = context;
    char path[32];
    str_format(path, sizeof path, "/proc/%d/environ", pid);
    ssize_t length = file_read(path, text, sizeof text);
    for (struct ended *ended = list->items; length > 0 && ended < list->items + list->count; ended++)
        ended->is_named_by_a_process |= memmem(text, length, ended->path, strlen(ended->path)) != NULL;
    return true;
}

void remove_old_quotas(const struct settings *settings)
{
    char directory[LEDGER_PATH];
    struct ended_list list = {0};
    node_dir_path(&ctx->config.environment, directory);
    node_dir_walk(directory, RECORD_SUFFIX, NULL, NULL);
    quota_directory(settings, directory);
    walk_ledgers(directory, &(struct walk){note_if_ended, &list, .flags = WALK_TMP});
    if (list.count == 0)
        return;
    qsort(list.items, list.count, sizeof *list.items, newest_first);
    size_t kept = 0, kept_prepared = 0, expired = 0;
    for (const struct ended *ended = list.items; ended < list.items + list.count; ended++)
        if (time(NULL) - ended->at.tv_sec >= KEPT_HOURS * 3600 ||
            (ended->is_prepared ? ++kept_prepared > PREPARED_KEPT_MAX : ++kept > KEPT_MAX))
            list.items[expired++] = *ended;
    list.count = expired;
    if (expired)
        proc_walk("/proc", mark_named, &list);
    for (size_t i = 0; i < expired; i++)
        if (!list.items[i].is_named_by_a_process)
            remove_quota(list.items[i].path);
    free(list.items);
}
