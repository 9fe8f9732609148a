#include "quota/node_dir.h"

#include <dirent.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "quota/paths.h"
#include "util/file.h"
#include "util/filelock.h"
#include "util/hash.h"

enum {
    ID_DIGITS = 16,
    LOCK_ALIVE = 0,
    TMP_SECONDS = 600,
    OWNERS_MAX = 256, /* further owners share the last count */
};

void node_dir_path(const struct settings *settings, char directory[LEDGER_PATH])
{
    str_copy(directory, LEDGER_PATH, *settings->node_dir ? settings->node_dir : quota_root());
}

void node_file_path(const char *directory, uint64_t id, const char *suffix, char path[NODE_PATH])
{
    str_format(path, NODE_PATH, "%s/" NODE_FILE_PREFIX "%016" PRIx64 "%s", directory, id, suffix);
}

/* A directory that GPUQUOTA_NODE_DIR names is made like /tmp if it is missing. */
static void start_file(const char *directory, char tmp[NODE_PATH])
{
    if (access(directory, F_OK) != 0 && mkdir(directory, 01777) == 0)
        chmod(directory, 01777);
    node_file_path(directory, random_u64(), TMP_SUFFIX, tmp);
}

/* Others get to read the file only now, when they can no longer take its lock first. */
static int finish_file(int fd, bool is_ready, const char *tmp, const char *path)
{
    if (is_ready && fchmod(fd, 0644) == 0 && rename(tmp, path) == 0)
        return fd;
    int reason = errno;
    unlink(tmp);
    file_close(fd);
    errno = reason;
    return -1;
}

int node_file_create(const char *directory, uint64_t id, const char *suffix, const void *contents,
                     size_t size, struct error *error)
{
    char tmp[NODE_PATH], path[NODE_PATH];
    start_file(directory, tmp);
    node_file_path(directory, id, suffix, path);
    int fd = file_open(tmp, O_RDWR | O_CREAT | O_EXCL, 0600);
    bool is_ready = fd >= 0 && file_lock_byte(fd, F_WRLCK, LOCK_ALIVE) &&
                    (!size || (file_allocate(fd, 0, size) && pwrite(fd, contents, size, 0) == (ssize_t)size));
    fd = finish_file(fd, is_ready, tmp, path);
    int reason = errno;
    if (fd < 0)
        fail(error, "cannot create a file in the node directory %s: %s", directory, errno_text(reason));
    errno = reason;
    return fd;
}

int node_fifo_create(const char *directory, uint64_t id, const char *suffix)
{
    char tmp[NODE_PATH], path[NODE_PATH];
    start_file(directory, tmp);
    node_file_path(directory, id, suffix, path);
    int fd = mkfifo(tmp, 0600) == 0 ? file_open(tmp, O_RDWR | O_UNTRUSTED, 0) : -1;
    return finish_file(fd, fd >= 0, tmp, path);
}

void node_file_remove(const char *directory, uint64_t id, const char *suffix)
{
    char path[NODE_PATH];
    node_file_path(directory, id, suffix, path);
    unlink(path);
}

bool node_file_was_deleted(int fd)
{
    struct stat status;
    return fstat(fd, &status) == 0 && status.st_nlink == 0;
}

/* Asking for a read lock finds only write locks, so a reader's lock cannot make a dead file look alive. */
bool node_file_is_alive(int fd)
{
    struct flock lock = {.l_type = F_RDLCK, .l_whence = SEEK_SET, .l_start = LOCK_ALIVE, .l_len = 1};
    return fcntl(fd, F_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

/* The name could be swapped for something else at any time, so the type is checked on the descriptor. */
static bool open_regular(const char *path, uint64_t id, struct node_file *file)
{
    struct stat status;
    int fd = file_open(path, O_RDONLY | O_UNTRUSTED, 0);
    if (fd < 0 || fstat(fd, &status) != 0 || !S_ISREG(status.st_mode)) {
        file_close(fd);
        return false;
    }
    *file = (struct node_file){fd, id, status.st_uid, status.st_size};
    return true;
}

bool node_file_open(const char *directory, uint64_t id, const char *suffix, struct node_file *file)
{
    char path[NODE_PATH];
    node_file_path(directory, id, suffix, path);
    if (!open_regular(path, id, file))
        return false;
    if (node_file_is_alive(file->fd))
        return true;
    close(file->fd);
    return false;
}

/* Returns the suffix, or NULL for another program's file. */
static const char *parse_name(const char *name, uint64_t *id)
{
    if (!str_starts_with(name, NODE_FILE_PREFIX))
        return NULL;
    name += strlen(NODE_FILE_PREFIX);
    *id = strtoull(name, NULL, 16);
    return strspn(name, "0123456789abcdef") == ID_DIGITS ? name + ID_DIGITS : NULL;
}

struct owner_counts {
    size_t count;
    struct {
        uid_t owner;
        unsigned files;
    } items[OWNERS_MAX];
};

/* Each owner has a budget, so that one user's flood does not hide the others' files. */
static bool is_within_budget(struct owner_counts *counts, uid_t owner)
{
    size_t i = 0;
    while (i < counts->count && i < OWNERS_MAX - 1 && counts->items[i].owner != owner)
        i++;
    if (i == counts->count)
        counts->items[counts->count++].owner = owner;
    return ++counts->items[i].files <= NODE_FILES_PER_USER_MAX;
}

/* An owner closes a file that it has replaced, and the name then belongs to the live successor. */
static void remove_dead(const char *directory, const char *path, const struct node_file *file)
{
    if ((geteuid() == file->owner || geteuid() == 0) && path_identity(path) == file_identity(file->fd)) {
        node_file_remove(directory, file->id, NODE_FIFO_SUFFIX);
        unlink(path);
    }
}

void node_dir_walk(const char *directory, const char *suffix,
                   bool (*visit)(const struct node_file *file, void *context), void *context)
{
    int fd = file_open(directory, O_RDONLY | O_DIRECTORY, 0);
    DIR *listing = fd >= 0 ? fdopendir(fd) : NULL;
    if (!listing) {
        file_close(fd);
        return;
    }
    struct owner_counts counts = {0};
    bool goes_on = true;
    struct dirent *entry;
    for (int entries = 0; goes_on && entries < NODE_ENTRIES_MAX && (entry = readdir(listing)); entries++) {
        uint64_t id;
        struct stat status;
        const char *found = parse_name(entry->d_name, &id);
        bool is_tmp = found && strcmp(found, TMP_SUFFIX) == 0;
        if (!found || (!is_tmp && strcmp(found, suffix) != 0) ||
            fstatat(fd, entry->d_name, &status, AT_SYMLINK_NOFOLLOW) != 0)
            continue;
        if (is_tmp && time(NULL) - status.st_mtime > TMP_SECONDS)
            unlinkat(fd, entry->d_name, 0);
        if (is_tmp || !S_ISREG(status.st_mode) || !is_within_budget(&counts, status.st_uid))
            continue;
        char path[NODE_PATH];
        struct node_file file;
        node_file_path(directory, id, suffix, path);
        if (!open_regular(path, id, &file))
            continue;
        if (node_file_is_alive(file.fd))
            goes_on = !visit || visit(&file, context);
        else
            remove_dead(directory, path, &file);
        close(file.fd);
    }
    closedir(listing);
}
