#include "hami/shared_region.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "util/file.h"

#define OPEN_FLAGS (O_RDWR | O_UNTRUSTED)

enum {
    MAJOR = 1,
    MINOR = 2,
};

static int open_or_create(const char *path, mode_t mode)
{
    int fd = file_open(path, OPEN_FLAGS | O_CREAT | O_EXCL, mode);
    if (fd < 0)
        return errno == EEXIST ? file_open(path, OPEN_FLAGS, 0) : -1;
    fchmod(fd, mode); /* whatever the umask */
    return fd;
}

/* A mistyped variable must not overwrite some other file. */
static bool is_a_cache_or_blank(int fd)
{
    struct stat status;
    int32_t magic = 0;
    return fstat(fd, &status) == 0 && S_ISREG(status.st_mode) && pread(fd, &magic, sizeof magic, 0) >= 0 &&
           (magic == HAMI_CACHE_MAGIC || magic == 0);
}

static struct shared_region *allocate_and_map(int fd)
{
    if (!file_allocate(fd, 0, sizeof(struct shared_region)))
        return NULL;
    void *mapping = mmap(NULL, sizeof(struct shared_region), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    return mapping == MAP_FAILED ? NULL : mapping;
}

/* Processes that start together all write the same, so none has to wait for another. */
static void initialise(struct shared_region *region, int32_t priority)
{
    region->major = MAJOR;
    region->minor = MINOR;
    sem_init(&region->semaphore, 1, 1); /* so that HAMi-core can take the file over again */
    region->utilization_switch = 1;
    region->recent_kernel = RECENTLY_LAUNCHED;
    region->priority = priority;
    region->magic = HAMI_CACHE_MAGIC;
}

struct shared_region *region_open(const char *path, mode_t mode, int32_t priority, struct error *error)
{
    struct shared_region *region = NULL;
    int fd = open_or_create(path, mode);
    if (fd >= 0 && !is_a_cache_or_blank(fd))
        fail(error, "%s is not a HAMi cache file", path);
    else if (fd < 0 || !(region = allocate_and_map(fd)))
        fail(error, "cannot use the cache file %s: %s", path, errno_text(errno));
    else if (region->magic != HAMI_CACHE_MAGIC || region->major != MAJOR)
        initialise(region, priority);
    file_close(fd);
    return region;
}
