#include "util/filelock.h"

#include <stdlib.h>
#include <string.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "util/file.h"
#include "util/hash.h"
#include "util/str.h"

#define FIRST_NAME (UINT64_C(1) << 40)

enum {
    OVERLAY_FILE_SYSTEM = 0x794C7630,
    FUSE_FILE_SYSTEM = 0x65735546,
};

/* The program may close a kept descriptor and reuse its number. Its file position shows that it is still
 * ours. */
static off_t mark_of(const void *mapping)
{
    return (off_t)((uintptr_t)mapping >> 12);
}

int file_keep_locks(int fd, const void *mapping)
{
    struct statfs system;
    bool is_stacked = fstatfs(fd, &system) == 0 &&
                      (system.f_type == OVERLAY_FILE_SYSTEM || system.f_type == FUSE_FILE_SYSTEM);
    if (is_stacked) {
        lseek(fd, mark_of(mapping), SEEK_SET);
        return fd;
    }
    close(fd);
    return 0;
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

int file_find_lock(int fd, uint64_t offset, uint64_t length, uint64_t *start)
{
    /* F_GETLK asks on behalf of the process, so it also sees this description's own locks. */
    struct flock lock = {
        .l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = (off_t)offset, .l_len = (off_t)length};
    if (fcntl(fd, F_GETLK, &lock) != 0)
        return -1;
    *start = (uint64_t)lock.l_start;
    return lock.l_type != F_UNLCK;
}

bool file_byte_is_locked_by_others(int fd, uint64_t offset)
{
    struct flock lock = {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = (off_t)offset, .l_len = 1};
    return fcntl(fd, F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

bool file_range_is_locked(int fd, uint64_t offset, uint64_t length)
{
    return file_find_lock(fd, offset, length, &offset) != 0;
}

/* Lines such as "lock: 1: OFDLCK ADVISORY READ -1 00:05:97 START END", for this description alone. */
static bool keep_lowest_name(char *line, void *context)
{
    uint64_t *lowest = context;
    const char *last = str_starts_with(line, "lock:") ? strrchr(line, ' ') : NULL;
    uint64_t offset = last ? strtoull(last, NULL, 10) : 0;
    if (offset / FIRST_NAME == 1 && (!*lowest || offset < *lowest))
        *lowest = offset;
    return false;
}

static uint64_t lowest_name(int fd)
{
    char path[40];
    uint64_t lowest = 0;
    str_format(path, sizeof path, "/proc/self/fdinfo/%d", fd);
    file_find_line(path, keep_lowest_name, &lowest);
    return lowest;
}

uint64_t file_description_name(int fd)
{
    uint64_t name = lowest_name(fd);
    return name || !file_lock_byte(fd, F_RDLCK, FIRST_NAME + random_u64() % FIRST_NAME) ? name
                                                                                        : lowest_name(fd);
}
