#include "cli/history/store.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "cli/explain/explain.h"
#include "config/env.h"
#include "util/array.h"
#include "util/clock.h"
#include "util/file.h"
#include "util/hash.h"

#define BELOW_STATE "/gpuquota/history"
#define STATE_BELOW_HOME "/.local/state"
#define ENTRY_SUFFIX ".json"

enum {
    TIME_DIGITS = 16,
    ENTRY_SIZE_MAX = 1 << 20,
    /* Listing the directory would take longer than all else that `run` does at its end. So only one run in so
     * many does it, and looks at the files only once there are this many too many. */
    PRUNING_ODDS = 16,
    PRUNING_SLACK = 50,
    TMP_SECONDS = 600,
};

/* A relative path is to be ignored, says the XDG Base Directory Specification. */
bool history_directory(char directory[LEDGER_PATH], struct error *error)
{
    const char *state = environment_get("XDG_STATE_HOME"), *home = environment_get("HOME");
    bool has_state = state && *state == '/';
    *directory = '\0';
    if (!has_state && !(home && *home == '/'))
        return fail(error, "neither XDG_STATE_HOME nor HOME is an absolute path");
    if (!has_state && access(home, X_OK) != 0)
        return fail(error, "the home directory %s: %s", home, strerror(errno));
    if (str_format(directory, LEDGER_PATH, "%s%s" BELOW_STATE, has_state ? state : home,
                   has_state ? "" : STATE_BELOW_HOME))
        return true;
    *directory = '\0';
    return fail(error, "the path in %s is too long", has_state ? "XDG_STATE_HOME" : "HOME");
}

/* Under sudo, root may have a user's HOME. Directories that it made there would lock that user out. */
static bool make_directories(char *path)
{
    struct stat status;
    char *end = path + strlen(path), *slash;
    while (stat(*path ? path : "/", &status) != 0) {
        if (errno != ENOENT || !(slash = strrchr(path, '/')))
            return false;
        *slash = '\0';
    }
    errno = EPERM;
    if (geteuid() == 0 && status.st_uid != 0)
        return false;
    while ((slash = path + strlen(path)) < end) {
        *slash = '/';
        if (mkdir(path, 0700) != 0 && errno != EEXIST)
            return false;
    }
    return true;
}

static bool is_private(const struct stat *status)
{
    return S_ISDIR(status->st_mode) && status->st_uid == geteuid() &&
           !(status->st_mode & (S_IWGRP | S_IWOTH));
}

static bool prepare(const char *directory, struct error *error)
{
    char path[LEDGER_PATH];
    struct stat status;
    str_copy(path, sizeof path, directory);
    if (stat(directory, &status) != 0 && !(make_directories(path) && stat(directory, &status) == 0))
        return fail(error, "cannot create %s: %s", directory, strerror(errno));
    if (!is_private(&status))
        return fail(error, "%s is not a directory of this user's alone", directory);
    return true;
}

bool history_is_writable(struct error *error)
{
    char directory[LEDGER_PATH];
    struct statvfs disk;
    if (!history_directory(directory, error) || !prepare(directory, error))
        return false;
    if (access(directory, W_OK) != 0)
        return fail(error, "cannot write to %s: %s", directory, strerror(errno));
    return statvfs(directory, &disk) != 0 || !disk.f_blocks || (geteuid() ? disk.f_bavail : disk.f_bfree) ||
           fail(error, "the file system of %s is full", directory);
}

struct short_text history_file_name(int64_t submitted_at, uint32_t random)
{
    struct short_text name;
    str_format(name.text, sizeof name.text, "%0*" PRIx64 "-%08" PRIx32 ENTRY_SUFFIX, TIME_DIGITS,
               (uint64_t)submitted_at, random);
    return name;
}

struct listing {
    size_t count;
    struct listed {
        char name[48];
        time_t written_at;
    } * items;
};

/* On the way it removes what killed writers have left. */
static struct listing list_entries(DIR *directory)
{
    struct listing listing = {0};
    struct stat status;
    for (const struct dirent *file; (file = readdir(directory));) {
        if (strspn(file->d_name, "0123456789abcdef") != TIME_DIGITS ||
            strlen(file->d_name) >= sizeof listing.items->name)
            continue;
        if (str_ends_with(file->d_name, TMP_SUFFIX) &&
            fstatat(dirfd(directory), file->d_name, &status, AT_SYMLINK_NOFOLLOW) == 0 &&
            time(NULL) - status.st_mtime > TMP_SECONDS)
            unlinkat(dirfd(directory), file->d_name, 0);
        struct listed *added =
            str_ends_with(file->d_name, ENTRY_SUFFIX) ? ARRAY_PUSH(listing.items, listing.count) : NULL;
        if (added)
            str_copy(added->name, sizeof added->name, file->d_name);
    }
    return listing;
}

static int last_submitted_first(const void *left, const void *right)
{
    return strcmp(((const struct listed *)right)->name, ((const struct listed *)left)->name);
}

static int last_written_first(const void *left, const void *right)
{
    time_t a = ((const struct listed *)left)->written_at, b = ((const struct listed *)right)->written_at;
    return a != b ? (a < b) - (a > b) : last_submitted_first(left, right);
}

/* By the time of writing, or a long run would be the first to go when it ends. */
static void prune(const char *path)
{
    DIR *directory = file_open_directory(path);
    if (!directory)
        return;
    struct listing listing = list_entries(directory);
    struct stat status;
    if (listing.count > HISTORY_KEPT + 2 * PRUNING_SLACK) {
        for (struct listed *file = listing.items; file < listing.items + listing.count; file++)
            file->written_at = fstatat(dirfd(directory), file->name, &status, AT_SYMLINK_NOFOLLOW) == 0
                                   ? status.st_mtime
                                   : 0;
        qsort(listing.items, listing.count, sizeof *listing.items, last_written_first);
        for (size_t i = HISTORY_KEPT + PRUNING_SLACK; i < listing.count; i++)
            unlinkat(dirfd(directory), listing.items[i].name, 0);
    }
    free(listing.items);
    closedir(directory);
}

void history_store(const char *directory, const char *name, const char *text, size_t size)
{
    char path[LEDGER_PATH + 64], temporary[sizeof path];
    struct error ignored;
    if (size > ENTRY_SIZE_MAX || !prepare(directory, &ignored))
        return;
    str_format(path, sizeof path, "%s/%s", directory, name);
    str_format(temporary, sizeof temporary, "%s/%.*s-%016" PRIx64 TMP_SUFFIX, directory, TIME_DIGITS, name,
               random_u64());
    int fd = file_open(temporary, O_WRONLY | O_CREAT | O_EXCL, 0600);
    bool is_written = fd >= 0 && write(fd, text, size) == (ssize_t)size;
    if (fd >= 0 && (close(fd) != 0 || !is_written || rename(temporary, path) != 0))
        unlink(temporary);
    if (random_u64() % PRUNING_ODDS == 0)
        prune(directory);
}

const char *run_text(const json_t *entry, const char *key)
{
    const char *text = json_string_value(json_object_get(json_object_get(entry, "run"), key));
    return text ? text : "";
}

double run_number(const json_t *entry, const char *key)
{
    const json_t *value = json_object_get(json_object_get(entry, "run"), key);
    return json_is_number(value) && json_number_value(value) >= 0 && json_number_value(value) < 0x1p60
               ? json_number_value(value)
               : NAN;
}

bool run_is_out_of_memory(const json_t *entry)
{
    return strcmp(run_text(entry, "outcome"), outcome_name(OUTCOME_OUT_OF_MEMORY)) == 0;
}

double run_last_seen(const json_t *entry)
{
    return run_number(entry, "submitted_at") + run_number(entry, "waiting_seconds") +
           run_number(entry, "elapsed_seconds");
}

struct process_id process_from_json(const json_t *object)
{
    return (struct process_id){(uint64_t)json_integer_value(json_object_get(object, "namespace")),
                               (uint64_t)json_integer_value(json_object_get(object, "start_ticks")),
                               (int32_t)json_integer_value(json_object_get(object, "pid")),
                               (uint32_t)json_integer_value(json_object_get(object, "uid"))};
}

void print_json_value(const json_t *value)
{
    json_dumpf(value, stdout, JSON_INDENT(2) | JSON_PRESERVE_ORDER | JSON_REAL_PRECISION(15));
    putchar('\n');
}

/* NULL if it is damaged or of another version. errno is ENOENT if it has just been pruned. */
static json_t *read_entry(DIR *directory, const char *name)
{
    static char text[ENTRY_SIZE_MAX];
    int fd = openat(dirfd(directory), name, O_RDONLY | O_CLOEXEC | O_UNTRUSTED);
    if (fd < 0)
        return NULL;
    ssize_t size = read(fd, text, sizeof text);
    close(fd);
    json_t *entry = size > 0 ? json_loadb(text, (size_t)size, 0, NULL) : NULL;
    if (json_integer_value(json_object_get(entry, "version")) == HISTORY_VERSION && *run_text(entry, "id") &&
        run_last_seen(entry) < 0x1p33)
        return entry;
    json_decref(entry);
    errno = EINVAL;
    return NULL;
}

static bool is_in_progress(const json_t *entry)
{
    struct process_id run = process_from_json(json_object_get(entry, "process"));
    return isnan(run_number(entry, "ended_at")) && is_still_running(&run);
}

bool history_walk(bool (*visit)(json_t *entry, void *context), void *context, struct error *error)
{
    char path[LEDGER_PATH];
    struct stat status;
    if (!history_directory(path, error))
        return false;
    DIR *directory = file_open_directory(path);
    if (!directory)
        return errno == ENOENT || fail(error, "cannot read %s: %s", path, strerror(errno));
    if (fstat(dirfd(directory), &status) != 0 || !is_private(&status)) {
        closedir(directory);
        return fail(error, "%s is not a directory of this user's alone", path);
    }
    struct listing listing = list_entries(directory);
    if (listing.count)
        qsort(listing.items, listing.count, sizeof *listing.items, last_submitted_first);
    size_t unreadable = 0;
    bool goes_on = true;
    for (size_t i = 0; goes_on && i < listing.count; i++) {
        json_t *entry = read_entry(directory, listing.items[i].name);
        unreadable += !entry && errno != ENOENT;
        goes_on = !entry || is_in_progress(entry) || visit(entry, context);
        json_decref(entry);
    }
    if (unreadable && goes_on)
        log_msg("warning: skipped %zu of the files in %s, as damaged or from a later release", unreadable,
                path);
    free(listing.items);
    closedir(directory);
    return true;
}
