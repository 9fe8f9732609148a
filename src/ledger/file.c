#include "ledger/internal.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "util/clock.h"
#include "util/file.h"
#include "util/filelock.h"

/* Opening starts again if the file is replaced meanwhile. Only a process that may not write to the directory,
 * and so cannot finish a replacement itself, ever has to pause. */
enum {
    QUICK_ATTEMPTS = 20,
    OPEN_ATTEMPTS = 80
};

const struct ledger_layout ledger_layout = {
    .magic = LEDGER_MAGIC,
    .version = LEDGER_VERSION,
    .file_size = sizeof(struct ledger_file),
    .gpus_offset = offsetof(struct ledger_file, gpus),
    .members_offset = offsetof(struct ledger_file, slots),
    .failures_offset = offsetof(struct ledger_file, failures),
    .rows_offset = offsetof(struct ledger_file, rows),
    .shares_offset = offsetof(struct ledger_file, shared_mem),
};

bool ledger_has_magic(int fd, off_t offset)
{
    char magic[sizeof ledger_layout.magic];
    return pread(fd, magic, sizeof magic, offset) == sizeof magic &&
           !memcmp(magic, LEDGER_MAGIC, sizeof magic);
}

bool ledger_is_intact(const struct ledger *ledger)
{
    return memcmp(ledger->file->header.layout.magic, LEDGER_MAGIC, sizeof ledger_layout.magic) == 0;
}

bool ledger_is_in_use(const char *path)
{
    int fd = open(path, LEDGER_OPEN_FLAGS & ~O_ACCMODE);
    if (fd < 0)
        return errno != ENOENT;
    bool is_in_use = file_range_is_locked(fd, LOCK_PRESENCE, 1);
    close(fd);
    return is_in_use;
}

bool ledger_check(int fd, struct ledger_location location, struct error *error)
{
    const char *path = location.path;
    struct stat status;
    struct ledger_layout found;
    if (fstat(fd, &status) != 0 || !S_ISREG(status.st_mode))
        return fail(error, "%s is not a regular file, so it cannot be a ledger", path);
    if (pread(fd, &found, sizeof found, location.offset) != sizeof found ||
        memcmp(found.magic, ledger_layout.magic, 8) != 0)
        return fail(error, "%s is not a gpuquota ledger; remove it or name another file", path);
    if (found.version != ledger_layout.version || found.required_features != 0)
        return fail(
            error,
            "the ledger %s has format %u (features %#x), but this gpuquota knows format %u; upgrade it", path,
            found.version, found.required_features, ledger_layout.version);
    found.features = 0;
    if (memcmp(&found, &ledger_layout, sizeof found) != 0 ||
        (uint64_t)status.st_size < location.offset + ledger_layout.file_size)
        return fail(error, "the ledger %s is damaged or cut short; stop its jobs and remove it", path);
    return true;
}

struct ledger_file *ledger_map(int fd, off_t start)
{
    void *mapping = mmap(NULL, sizeof(struct ledger_file), PROT_READ | PROT_WRITE, MAP_SHARED, fd, start);
    if (mapping == MAP_FAILED)
        return NULL;
    /* A core dump would read the holes, and so fill them. */
    madvise(mapping, sizeof(struct ledger_file), MADV_DONTDUMP);
    return mapping;
}

bool ledger_allocate(int fd, off_t offset, size_t size)
{
    /* Where the file system cannot allocate, libc writes instead, and refuses to with O_APPEND. */
    do
        errno = posix_fallocate(fd, offset, (off_t)size);
    while (errno == EINTR ||
           (errno == EBADF && fcntl(fd, F_GETFL) & O_APPEND && fcntl(fd, F_SETFL, O_NONBLOCK) == 0));
    return errno == 0;
}

static int open_or_create(struct ledger_location location, const struct ledger_params *plan,
                          struct error *error)
{
    const char *path = location.path;
    int fd = open(path, LEDGER_OPEN_FLAGS);
    /* A clean-up can remove the new file before it is opened. */
    for (int attempt = 0; fd < 0 && errno == ENOENT && plan && attempt < QUICK_ATTEMPTS; attempt++) {
        int reason = ledger_create(location, plan) ? 0 : errno;
        /* Whatever went wrong, another process may have been quicker. */
        fd = open(path, LEDGER_OPEN_FLAGS);
        if (fd < 0 && reason && reason != EEXIST) {
            fail(error, "cannot create the ledger %s: %s", path, errno_text(reason));
            return -1;
        }
    }
    if (fd < 0)
        fail(error, "cannot open the ledger %s: %s", path,
             errno == ELOOP ? "it is a symbolic link" : errno_text(errno));
    return fd;
}

static bool check_owner(int fd, const char *path, struct error *error)
{
    struct stat status;
    if (fstat(fd, &status) != 0 || status.st_uid != geteuid())
        return fail(error, "the ledger %s belongs to another user; choose another name or GPUQUOTA_DIR",
                    path);
    return true;
}

/* The presence lock keeps the file from being replaced or removed. */
static bool map_and_lock(struct ledger *ledger, int fd, struct ledger_location location,
                         const struct ledger_params *plan, struct error *error)
{
    const char *path = ledger->path;
    if ((plan && !ledger_embed(fd, location, plan, error)) || !ledger_check(fd, location, error) ||
        (plan && plan->is_private && !check_owner(fd, path, error)))
        return false;
    if (!file_lock_byte(fd, F_RDLCK, LOCK_PRESENCE))
        return fail(error, "cannot lock the ledger %s: %s", path,
                    errno == EAGAIN || errno == EACCES ? "another program has locked it"
                                                       : "it needs a local file system with locks");
    ledger->identity = file_identity(fd);
    ledger->file = ledger_map(fd, location.offset);
    return ledger->file || fail(error, "cannot map the ledger %s: %s", path, errno_text(errno));
}

bool ledger_open(struct ledger *ledger, struct ledger_location location, const struct ledger_params *plan,
                 struct error *error)
{
    const char *path = location.path;
    *ledger = (struct ledger){.offset = location.offset};
    if (!str_copy(ledger->path, sizeof ledger->path, path)) {
        errno = ENAMETOOLONG;
        return fail(error, "a ledger's path may have %d bytes; this one is longer: %s", LEDGER_PATH - 1,
                    path);
    }
    for (int attempt = 0; attempt < OPEN_ATTEMPTS; attempt++) {
        int fd = open_or_create(location, plan, error);
        if (fd < 0)
            return false;
        if (!map_and_lock(ledger, fd, location, plan, error)) {
            close(fd);
            errno = EINVAL;
            return false;
        }
        ledger->kept_fd = file_keep_locks(fd, ledger->file);
        if (ledger_advance_generation(ledger))
            return true;
        ledger_close(ledger);
        if (attempt >= QUICK_ATTEMPTS)
            sleep_ns(MILLISECOND);
    }
    errno = EBUSY;
    return fail(error, "the ledger %s is being replaced by a process that has stopped", path);
}

void ledger_close(struct ledger *ledger)
{
    if (ledger->file) {
        file_drop_locks(ledger->kept_fd, ledger->file);
        munmap(ledger->file, sizeof(struct ledger_file));
    }
    ledger->file = NULL;
}

bool ledger_guard(struct ledger *ledger)
{
    struct stat status;
    if (stat(ledger->path, &status) != 0 ||
        (uint64_t)status.st_size >= ledger->offset + ledger_layout.file_size ||
        path_identity(ledger->path) != ledger->identity || ledger->is_detached)
        return true;
    ledger->is_detached = mmap(ledger->file, sizeof *ledger->file, PROT_READ | PROT_WRITE,
                               MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED;
    return false;
}

const char *ledger_errno_text(void)
{
    return errno == ENOENT ? "it was deleted or moved while in use; restart its jobs" : errno_text(errno);
}

int ledger_reopen(const struct ledger *ledger)
{
    int fd = open(ledger->path, ledger->is_copy ? LEDGER_OPEN_FLAGS & ~O_ACCMODE : LEDGER_OPEN_FLAGS);
    if (fd >= 0 && file_identity(fd) != ledger->identity) {
        close(fd);
        errno = ENOENT;
        return -1;
    }
    return fd;
}
