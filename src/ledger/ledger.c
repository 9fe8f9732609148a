#include "ledger/ledger.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/file.h"

#define OPEN_FLAGS (O_RDWR | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY)

enum {
    OPEN_ATTEMPTS = 1000
}; /* a millisecond apart, while `run` swaps an ended quota for a new one */

static const struct ledger_layout layout = {
    .magic = {'g', 'p', 'u', 'q', 'u', 'o', 't', 'a'},
    .version = LEDGER_VERSION,
    .file_size = sizeof(struct ledger_file),
    .gpus_offset = offsetof(struct ledger_file, gpus),
    .members_offset = offsetof(struct ledger_file, members),
    .failures_offset = offsetof(struct ledger_file, failures),
    .rows_offset = offsetof(struct ledger_file, rows),
    .shares_offset = offsetof(struct ledger_file, shares),
};

#define HOST_ROOM ((off_t)2 << 20)
#define HOST_MAGIC 19920718

off_t ledger_start(const char *path)
{
    return text_ends_with(path, HOST_SUFFIX) ? HOST_ROOM : 0;
}

bool ledger_check(int fd, const char *path, struct error *error)
{
    struct stat status;
    struct ledger_layout found;
    if (fstat(fd, &status) != 0 || !S_ISREG(status.st_mode))
        return fail(error, "%s is not a regular file, so it cannot be a ledger", path);
    if (pread(fd, &found, sizeof found, ledger_start(path)) != sizeof found ||
        memcmp(found.magic, layout.magic, 8) != 0)
        return fail(error, "%s is not a gpuquota ledger; remove it or name another file", path);
    if (found.version != layout.version || found.required_features != 0)
        return fail(
            error,
            "the ledger %s has format %u (features %#x), but this gpuquota knows format %u; upgrade it", path,
            found.version, found.required_features, layout.version);
    found.features = 0;
    if (memcmp(&found, &layout, sizeof layout) != 0 ||
        (uint64_t)status.st_size < ledger_start(path) + layout.file_size)
        return fail(error, "the ledger %s is damaged or cut short; stop its jobs and remove it", path);
    return true;
}

static struct ledger_file *map_file(int fd, off_t start)
{
    void *mapping = mmap(NULL, sizeof(struct ledger_file), PROT_READ | PROT_WRITE, MAP_SHARED, fd, start);
    if (mapping == MAP_FAILED)
        return NULL;
    /* A core dump would read the holes, and so fill them. */
    madvise(mapping, sizeof(struct ledger_file), MADV_DONTDUMP);
    return mapping;
}

static bool allocate(int fd, size_t offset, size_t size)
{
    do
        errno = posix_fallocate(fd, (off_t)offset, (off_t)size);
    while (errno == EINTR);
    return errno == 0;
}

/* Processes that do this at once, in a file that is already there, write the same. The magic comes last. */
static bool write_ledger(int fd, off_t start, const struct ledger_plan *plan, enum terms_change change)
{
    struct rlimit file_size;
    if (getrlimit(RLIMIT_FSIZE, &file_size) == 0 && file_size.rlim_cur < start + layout.file_size) {
        errno = EFBIG; /* trying would raise SIGXFSZ */
        return false;
    }
    if (ftruncate(fd, start + (off_t)layout.file_size) != 0 || !allocate(fd, start, layout.rows_offset))
        return false;
    struct ledger fresh = {.file = map_file(fd, start)};
    if (!fresh.file)
        return false;
    struct ledger_header *header = &fresh.file->header;
    __sync_bool_compare_and_swap(&header->id, 0, random_u64());
    header->created_at = clock_ns(CLOCK_REALTIME);
    text_copy(header->parent, sizeof header->parent, plan->parent);
    ledger_change_terms(&fresh, plan->terms, change);
    memcpy((char *)header + sizeof layout.magic, (const char *)&layout + sizeof layout.magic,
           sizeof layout - sizeof layout.magic);
    atomic_thread_fence(memory_order_release);
    memcpy(header->layout.magic, layout.magic, sizeof layout.magic);
    ledger_close(&fresh);
    return true;
}

/* A cache that another library left behind may be mapped by the monitor, so it cannot be replaced. */
static bool lodge_in_host(int fd, const char *path, const struct ledger_plan *plan, struct error *error)
{
    off_t start = ledger_start(path);
    struct stat status;
    int32_t host_magic = 0;
    uint64_t own_magic = 0;
    bool has_room = start && fstat(fd, &status) == 0 && S_ISREG(status.st_mode) &&
                    (status.st_size <= start || status.st_size == start + (off_t)layout.file_size) &&
                    pread(fd, &host_magic, sizeof host_magic, 0) >= 0 &&
                    (!host_magic || host_magic == HOST_MAGIC) &&
                    pread(fd, &own_magic, sizeof own_magic, start) >= 0 && !own_magic;
    return !has_room || write_ledger(fd, start, plan, TERMS_FILL) ||
           fail(error, "cannot add the ledger to %s: %s", path, strerror(errno));
}

/* The file gets its name only when whole, so nobody ever sees half a ledger. */
static bool publish(const char *path, const struct ledger_plan *plan, int (*name)(const char *, const char *))
{
    char draft[LEDGER_PATH + 32];
    text_format(draft, sizeof draft, "%s.%016" PRIx64 ".draft", path, random_u64());
    int fd = open(draft, OPEN_FLAGS | O_CREAT | O_EXCL, 0600);
    if (fd < 0)
        return false;
    bool published = fchmod(fd, plan->mode) == 0 &&
                     write_ledger(fd, ledger_start(path), plan, TERMS_REPLACE) && name(draft, path) == 0;
    int saved_errno = errno;
    close(fd);
    unlink(draft);
    errno = saved_errno;
    return published;
}

static bool path_leads_to(const char *path, int fd)
{
    struct stat named, opened;
    return stat(path, &named) == 0 && fstat(fd, &opened) == 0 && named.st_dev == opened.st_dev &&
           named.st_ino == opened.st_ino;
}

static int open_or_create(const char *path, const struct ledger_plan *plan, struct error *error)
{
    int fd = open(path, OPEN_FLAGS);
    if (fd < 0 && errno == ENOENT && plan) {
        int reason = publish(path, plan, link) ? 0 : errno;
        /* Whatever went wrong, another process may have been quicker. */
        fd = open(path, OPEN_FLAGS);
        if (fd < 0 && reason && reason != EEXIST) {
            fail(error, "cannot create the ledger %s: %s", path, strerror(reason));
            return -1;
        }
    }
    if (fd < 0)
        fail(error, "cannot open the ledger %s: %s", path,
             errno == ELOOP ? "it is a symbolic link" : strerror(errno));
    return fd;
}

/* Holding the presence lock on the file that the path names keeps it from being replaced or removed. */
static int open_present(const char *path, const struct ledger_plan *plan, struct error *error)
{
    for (int attempt = 0; attempt < OPEN_ATTEMPTS; attempt++) {
        int fd = open_or_create(path, plan, error);
        if (fd < 0)
            return -1;
        int reason = file_lock_byte(fd, F_RDLCK, LOCK_PRESENCE) ? 0 : errno;
        if (!reason && path_leads_to(path, fd))
            return fd;
        close(fd);
        if (reason && reason != EAGAIN && reason != EACCES) {
            fail(error, "cannot lock the ledger %s: %s; it needs a local file system", path,
                 strerror(reason));
            return -1;
        }
        sleep_ns(MILLISECOND);
    }
    errno = EBUSY;
    fail(error, "the ledger %s stays locked by a process that is replacing it", path);
    return -1;
}

static bool check_owner(int fd, const char *path, struct error *error)
{
    struct stat status;
    if (fstat(fd, &status) != 0 || status.st_uid != geteuid())
        return fail(error, "the ledger %s belongs to another user; choose another name or GPUQUOTA_DIR",
                    path);
    return true;
}

bool ledger_open(struct ledger *ledger, const char *path, const struct ledger_plan *plan, struct error *error)
{
    *ledger = (struct ledger){0};
    if (!text_copy(ledger->path, sizeof ledger->path, path)) {
        errno = ENAMETOOLONG;
        return fail(error, "a ledger's path may have %d bytes; this one is longer: %s", LEDGER_PATH - 1,
                    path);
    }
    int fd = open_present(path, plan, error);
    if (fd < 0)
        return false;
    if ((!plan || lodge_in_host(fd, path, plan, error)) && ledger_check(fd, path, error) &&
        (!plan || !plan->is_private || check_owner(fd, path, error))) {
        ledger->identity = file_identity(fd);
        ledger->file =
            map_file(fd, ledger_start(path)); /* the mapping keeps the lock; no descriptor stays open */
        if (!ledger->file)
            fail(error, "cannot map the ledger %s: %s", path, strerror(errno));
    }
    close(fd);
    errno = EINVAL;
    return ledger->file != NULL;
}

void ledger_close(struct ledger *ledger)
{
    if (ledger->file)
        munmap(ledger->file, sizeof(struct ledger_file));
    ledger->file = NULL;
}

static int open_alone(const char *path)
{
    struct error ignored;
    int fd = open(path, OPEN_FLAGS);
    if (fd < 0 || (ledger_check(fd, path, &ignored) && check_owner(fd, path, &ignored) &&
                   file_lock_byte(fd, F_WRLCK, LOCK_PRESENCE) && path_leads_to(path, fd)))
        return fd;
    close(fd);
    return -1;
}

bool ledger_replace(const char *path, const struct ledger_plan *plan)
{
    int fd = open_alone(path);
    if (fd < 0)
        return false;
    bool replaced = publish(path, plan, rename);
    close(fd);
    return replaced;
}

bool ledger_remove(const char *path, const char *const *suffixes, size_t suffix_count)
{
    int fd = open_alone(path);
    if (fd < 0)
        return false;
    char companion[LEDGER_PATH + 32];
    for (size_t i = 0; i < suffix_count; i++)
        if (text_format(companion, sizeof companion, "%s%s", path, suffixes[i]))
            unlink(companion);
    bool removed = unlink(path) == 0;
    close(fd);
    return removed;
}

int ledger_reopen(const struct ledger *ledger)
{
    int fd = open(ledger->path, ledger->is_copy ? OPEN_FLAGS & ~O_ACCMODE : OPEN_FLAGS);
    if (fd >= 0 && file_identity(fd) != ledger->identity) {
        close(fd);
        errno = ENOENT;
        return -1;
    }
    return fd;
}

int ledger_add_gpu(struct ledger *ledger, const struct gpu_id *id)
{
    uint64_t key = hash_bytes(id, offsetof(struct gpu_id, index));
    for (int gpu = 0; gpu < LEDGER_GPUS; gpu++) {
        struct ledger_gpu *entry = &ledger->file->gpus[gpu];
        uint64_t seen = 0;
        if (!atomic_compare_exchange_strong(&entry->key, &seen, key) && seen != key)
            continue;
        /* Whoever claimed the entry may have died here, so everyone finishes the job. */
        if (!entry->is_named) {
            entry->id = *id;
            entry->is_named = 1;
        }
        return gpu;
    }
    return -1;
}

static bool prepare(struct ledger *ledger, _Atomic uint32_t *done, void *section, size_t size,
                    struct error *error)
{
    if (*done)
        return true;
    int fd = ledger_reopen(ledger);
    if (fd >= 0 &&
        allocate(fd, ledger_start(ledger->path) + (size_t)((char *)section - (char *)ledger->file), size))
        *done = 1;
    else
        fail(error, "cannot extend the ledger %s: %s", ledger->path, strerror(errno));
    if (fd >= 0)
        close(fd);
    return *done;
}

bool ledger_prepare_rows(struct ledger *ledger, int gpu, struct error *error)
{
    struct ledger_file *file = ledger->file;
    return prepare(ledger, &file->gpus[gpu].has_rows, file->rows[gpu], sizeof file->rows[gpu], error);
}

bool ledger_prepare_shares(struct ledger *ledger, int gpu, struct error *error)
{
    struct ledger_file *file = ledger->file;
    return prepare(ledger, &file->gpus[gpu].has_shares, file->shares[gpu], sizeof file->shares[gpu], error);
}
