#include "util/file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "util/clock.h"
#include "util/str.h"

#ifndef F_OFD_SETLK /* older than the kernel in glibc 2.17 */
#define F_OFD_SETLK 37
#endif

#define FIRST_NAME (UINT64_C(1) << 40)

enum {
    OVERLAY_FILE_SYSTEM = 0x794C7630,
    FUSE_FILE_SYSTEM = 0x65735546,
};

ssize_t file_read(const char *path, char *text, size_t size)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (fd < 0)
        return -1;
    size_t length = 0;
    ssize_t got = 1;
    while (length < size - 1 && (got = read(fd, text + length, size - 1 - length)) > 0)
        length += (size_t)got;
    int saved_errno = errno;
    close(fd);
    errno = saved_errno;
    text[length] = '\0';
    return got < 0 ? -1 : (ssize_t)length;
}

static uint64_t identity_of(const struct stat *status)
{
    uint64_t parts[] = {status->st_dev, status->st_ino};
    return hash_bytes(parts, sizeof parts);
}

uint64_t file_identity(int fd)
{
    struct stat status;
    return fstat(fd, &status) == 0 ? identity_of(&status) : 0;
}

uint64_t path_identity(const char *path)
{
    struct stat status;
    return stat(path, &status) == 0 ? identity_of(&status) : 0;
}

/* The program may close a kept descriptor and reuse its number. Its position shows that it is still ours. */
static off_t mark_of(const void *mapping)
{
    return (off_t)((uintptr_t)mapping >> 12);
}

int file_keep_locks(int fd, const void *mapping)
{
    struct statfs system;
    bool is_stacked = fstatfs(fd, &system) == 0 &&
                      (system.f_type == OVERLAY_FILE_SYSTEM || system.f_type == FUSE_FILE_SYSTEM);
    int kept = !is_stacked ? 0 : fd > STDERR_FILENO ? fd : fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    if (kept > 0)
        lseek(kept, mark_of(mapping), SEEK_SET);
    if (kept <= 0 || kept != fd)
        close(fd);
    return kept > 0 ? kept : 0;
}

void file_drop_locks(int kept_fd, const void *mapping)
{
    if (kept_fd && lseek(kept_fd, 0, SEEK_CUR) == mark_of(mapping))
        close(kept_fd);
}

bool file_lock_byte(int fd, short type, uint64_t offset)
{
    struct flock lock = {.l_type = type, .l_whence = SEEK_SET, .l_start = (off_t)offset, .l_len = 1};
    return fcntl(fd, F_OFD_SETLK, &lock) == 0;
}

bool file_range_is_locked(int fd, uint64_t offset, uint64_t length)
{
    /* F_GETLK asks on behalf of the process, so it also sees this description's own locks. */
    struct flock lock = {
        .l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = (off_t)offset, .l_len = (off_t)length};
    return fcntl(fd, F_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

static uint64_t lowest_name(int fd)
{
    char path[40], text[4096];
    str_format(path, sizeof path, "/proc/self/fdinfo/%d", fd);
    uint64_t lowest = 0;
    /* Lines such as "lock: 1: OFDLCK ADVISORY READ -1 00:05:97 START END", for this description alone. */
    for (char *line = file_read(path, text, sizeof text) > 0 ? text : NULL, *end;
         line && (end = strchr(line, '\n')); line = end + 1) {
        *end = '\0';
        const char *last = str_starts_with(line, "lock:") ? strrchr(line, ' ') : NULL;
        uint64_t offset = last ? strtoull(last, NULL, 10) : 0;
        if (offset / FIRST_NAME == 1 && (!lowest || offset < lowest))
            lowest = offset;
    }
    return lowest;
}

uint64_t file_description_name(int fd)
{
    uint64_t name = lowest_name(fd);
    return name || !file_lock_byte(fd, F_RDLCK, FIRST_NAME + random_u64() % FIRST_NAME) ? name
                                                                                        : lowest_name(fd);
}

/* Unique rather than secret: the kernel's start-up entropy, with what tells forked twins apart. */
uint64_t random_u64(void)
{
    static _Atomic uint64_t calls;
    uint64_t parts[5] = {atomic_fetch_add(&calls, 1), (uint64_t)getpid(),
                         (uint64_t)clock_ns(CLOCK_MONOTONIC)};
    const void *entropy = (const void *)getauxval(AT_RANDOM);
    if (entropy)
        memcpy(&parts[3], entropy, 16);
    uint64_t hash = hash_bytes(parts, sizeof parts);
    hash = (hash ^ hash >> 32) * UINT64_C(0x9E3779B97F4A7C15);
    return hash ^ hash >> 29;
}
