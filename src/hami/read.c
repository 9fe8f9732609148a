#include "hami/read.h"

#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "hami/shared_region.h"
#include "ledger/ledger.h"

bool is_named_as_a_cache(const char *name)
{
    return ledger_start(name) != 0;
}

static bool read_part(int folder, const char *name, void *part, size_t size, off_t offset)
{
    struct stat status;
    if (!is_named_as_a_cache(name) || fstatat(folder, name, &status, AT_SYMLINK_NOFOLLOW) != 0 ||
        !S_ISREG(status.st_mode))
        return false;
    int fd = openat(folder, name, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY);
    if (fd < 0)
        return false;
    bool is_read = pread(fd, part, size, offset) == (ssize_t)size;
    close(fd);
    return is_read;
}

bool cache_holds_ledger(int folder, const char *name)
{
    struct ledger_layout layout;
    return read_part(folder, name, layout.magic, sizeof layout.magic, ledger_start(name)) &&
           memcmp(layout.magic, LEDGER_MAGIC, sizeof layout.magic) == 0;
}

int64_t cache_last_launch(int folder, const char *name)
{
    int64_t at;
    return read_part(folder, name, &at, sizeof at, offsetof(struct cache, last_kernel_time)) && at > 0 ? at
                                                                                                       : 0;
}
