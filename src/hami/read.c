#include "hami/read.h"

#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "hami/shared_region.h"

#define LEDGER_OFFSET ((off_t)2 << 20)

static_assert(sizeof(struct shared_region) <= LEDGER_OFFSET, "the ledger follows the shared region");

bool is_named_as_a_cache(const char *name)
{
    return str_ends_with(name, HAMI_CACHE_SUFFIX);
}

struct ledger_location locate_ledger(const char *path)
{
    return (struct ledger_location){path, is_named_as_a_cache(path) ? LEDGER_OFFSET : 0, HAMI_CACHE_MAGIC};
}

static int open_cache(int directory, const char *name)
{
    struct stat status;
    if (!is_named_as_a_cache(name) || fstatat(directory, name, &status, AT_SYMLINK_NOFOLLOW) != 0 ||
        !S_ISREG(status.st_mode))
        return -1;
    return openat(directory, name, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY);
}

bool cache_holds_ledger(int directory, const char *name)
{
    int fd = open_cache(directory, name);
    if (fd < 0)
        return false;
    bool holds_ledger = ledger_has_magic(fd, LEDGER_OFFSET);
    close(fd);
    return holds_ledger;
}

int64_t cache_last_launch(int directory, const char *name)
{
    int64_t at;
    int fd = open_cache(directory, name);
    if (fd < 0)
        return 0;
    bool is_read = pread(fd, &at, sizeof at, offsetof(struct shared_region, last_kernel_time)) == sizeof at;
    close(fd);
    return is_read && at > 0 ? at : 0;
}
