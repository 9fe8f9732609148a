/* Opens, checks and maps a ledger's file. */
#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "ledger/internal.h"
#include "util/clock.h"
#include "util/filelock.h"
#include "util/hash.h"

/* Opening starts again if the file is replaced meanwhile. A process has to pause only if it may not write to
 * the directory, and so cannot complete the replacement itself. */
enum {
    QUICK_ATTEMPTS = 20,
    OPEN_ATTEMPTS = 80
};

const struct ledger_layout ledger_layout = {
    .magic = LEDGER_MAGIC,
    .version = LEDGER_VERSION,
    .file_size = LEDGER_FILE_SIZE,
    .gpus_offset = offsetof(struct ledger_file, gpus),
    .slots_offset = offsetof(struct ledger_file, slots),
    .failures_offset = offsetof(struct ledger_file, failures),
    .rows_offset = offsetof(struct ledger_file, rows),
    .shared_mem_offset = offsetof(struct ledger_file, shared_mem),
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
    int fd = file_open(path, O_RDONLY | O_UNTRUSTED, 0);
    bool is_in_use = fd < 0 ? errno != ENOENT : file_range_is_locked(fd, LOCK_PRESENCE, 1);
    file_close(fd);
    return is_in_use;
}

bool ledger_check(int fd, struct ledger_location location, struct error *error)
{
    const char *path = location.path;
    struct stat status;
    struct ledger_layout found;
    uint64_t extension = 0;
    errno = EINVAL;
    if (fstat(fd, &status) != 0 || !S_ISREG(status.st_mode))
        return fail(error, "%s is not a regular file, so it cannot be a ledger", path);
    if (pread(fd, &found, sizeof found, location.offset) != sizeof found ||
        memcmp(found.magic, LEDGER_MAGIC, sizeof found.magic) != 0)
        return fail(error, "%s is not a gpuquota ledger; remove it or name another file", path);
    if (found.version != LEDGER_VERSION || found.required_features != 0)
        return fail(
            error,
            "the ledger %s has format %u (features %#x), but this gpuquota knows format %u; upgrade it", path,
            found.version, found.required_features, ledger_layout.version);
    found.features = 0;
    /* The size is read last, because the file grows before its header says so. */
    if (memcmp(&found, &ledger_layout, sizeof found) != 0 ||
        pread(fd, &extension, sizeof extension,
              location.offset + (off_t)offsetof(struct ledger_header, extension)) < 0 ||
        fstat(fd, &status) != 0 ||
        status.st_size - location.offset <
            (extension == EXTENSION_MAGIC ? LEDGER_EXTENDED_SIZE : LEDGER_FILE_SIZE))
        return fail(error, "the ledger %s is damaged or cut short; stop its jobs and remove it", path);
    return true;
}

struct ledger_file *ledger_map(int fd, off_t offset)
{
    void *mapping = mmap(NULL, sizeof(struct ledger_file), PROT_READ | PROT_WRITE, MAP_SHARED, fd, offset);
    if (mapping == MAP_FAILED)
        return NULL;
    /* A core dump would read the holes, and so fill them. */
    madvise(mapping, sizeof(struct ledger_file), MADV_DONTDUMP);
    return mapping;
}

static int open_or_create(struct ledger_location location, const struct ledger_params *params,
                          struct error *error)
{
    const char *path = location.path;
    int fd = file_open(path, LEDGER_OPEN_FLAGS, 0);
    /* A clean-up can remove the new file before it is opened. */
    for (int attempt = 0; fd < 0 && errno == ENOENT && params && attempt < QUICK_ATTEMPTS; attempt++) {
        int cause = ledger_create(location, params) ? 0 : errno;
        /* Whatever went wrong, another process may have succeeded. */
        fd = file_open(path, LEDGER_OPEN_FLAGS, 0);
        if (fd < 0 && cause && cause != EEXIST) {
            errno = cause;
            fail(error, "cannot create the ledger %s: %s", path,
                 cause == ENOENT ? "its directory is missing (No such file or directory)"
                                 : ledger_errno_text());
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
    if (fstat(fd, &status) == 0 && status.st_uid == geteuid())
        return true;
    errno = EPERM;
    return fail(error, "the ledger %s belongs to another user; choose another name or GPUQUOTA_DIR", path);
}

/* A ledger on a disk outlives a reboot, after which its monotonic instants mean nothing. Some containers have
 * a boot id of their own, so a ledger that is in use is left alone. */
static void forget_earlier_boot(struct ledger *ledger)
{
    char text[64];
    ssize_t length = file_read("/proc/sys/kernel/random/boot_id", text, sizeof text);
    uint64_t boot_id = length > 0 ? hash_bytes(text, (size_t)length) : 0;
    if (!boot_id || ledger->file->header.boot_id == boot_id)
        return;
    for (int gpu = 0; gpu < ledger_gpu_count(ledger); gpu++) {
        struct ledger_gpu *entry = gpu_entry(ledger, gpu);
        entry->paid_until = entry->capped_until = entry->longest_until = entry->next_reap_at = 0;
    }
    ledger->file->header.boot_id = boot_id;
}

/* The presence lock keeps the file from being replaced or removed. */
static bool map_and_lock(struct ledger *ledger, int fd, struct ledger_location location,
                         const struct ledger_params *params, struct error *error)
{
    const char *path = location.path;
    if ((params && !ledger_embed(fd, location, params, error)) || !ledger_check(fd, location, error) ||
        (params && params->is_private && !check_owner(fd, path, error)))
        return false;
    ledger->identity = file_identity(fd);
    if (!(ledger->file = ledger_map(fd, location.offset)))
        return fail(error, "cannot map the ledger %s: %s", path, errno_text(errno));
    if (!file_range_is_locked(fd, LOCK_PRESENCE, 1)) {
        forget_earlier_boot(ledger);
        ledger_forget_suspension(ledger);
    }
    if (file_lock_byte(fd, F_RDLCK, LOCK_PRESENCE)) {
        ledger->was_alone = !file_byte_is_locked_by_others(fd, LOCK_PRESENCE);
        return true;
    }
    if (errno == EAGAIN || errno == EACCES)
        return fail(error, "cannot lock the ledger %s: another program has locked it", path);
    return fail(error, "cannot lock the ledger %s: %s; it needs a local file system with locks", path,
                errno_text(errno));
}

bool ledger_open(struct ledger *ledger, struct ledger_location location, const struct ledger_params *params,
                 struct error *error)
{
    *ledger = (struct ledger){.offset = location.offset};
    if (!str_copy(ledger->path, sizeof ledger->path, location.path)) {
        errno = ENAMETOOLONG;
        return fail(error, "a ledger's path may have %d bytes; this one is longer: %s", LEDGER_PATH - 1,
                    location.path);
    }
    for (int attempt = 0; attempt < OPEN_ATTEMPTS; attempt++) {
        int fd = open_or_create(location, params, error);
        if (fd < 0)
            return false;
        if (!map_and_lock(ledger, fd, location, params, error)) {
            ledger_close(ledger);
            file_close(fd);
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
    return fail(error, "the ledger %s is being replaced by a process that has stopped", location.path);
}

void ledger_close(struct ledger *ledger)
{
    if (ledger->file) {
        file_drop_locks(ledger->kept_fd, ledger->file);
        munmap(ledger->file, sizeof(struct ledger_file));
    }
    ledger->file = NULL;
    ledger->kept_fd = 0;
}

static bool is_shorter_than(const struct ledger *ledger, off_t size)
{
    struct stat status;
    return stat(ledger->path, &status) == 0 && status.st_size - ledger->offset < size &&
           path_identity(ledger->path) == ledger->identity;
}

static bool is_truncated(const struct ledger *ledger)
{
    uint64_t extension;
    if (is_shorter_than(ledger, LEDGER_FILE_SIZE))
        return true;
    if (!ledger->is_multi_user)
        extension = ledger->file->header.extension;
    else if (!copy_without_fault(&extension, &ledger->file->header.extension, sizeof extension))
        return true;
    return extension == EXTENSION_MAGIC && is_shorter_than(ledger, LEDGER_EXTENDED_SIZE);
}

bool ledger_guard(struct ledger *ledger)
{
    if (ledger->is_detached || !is_truncated(ledger))
        return true;
    ledger->is_detached = mmap(ledger->file, sizeof *ledger->file, PROT_READ | PROT_WRITE,
                               MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE, -1, 0) != MAP_FAILED;
    return false;
}

int ledger_reopen(const struct ledger *ledger)
{
    int fd = file_open(ledger->path, LEDGER_OPEN_FLAGS, 0);
    if (fd >= 0 && file_identity(fd) != ledger->identity) {
        close(fd);
        errno = ENOENT;
        return -1;
    }
    return fd;
}

/* The lock belongs to the mapping, so another mapping takes its place. */
bool ledger_drop_presence(struct ledger *ledger, struct error *error)
{
    int fd = ledger_reopen(ledger);
    struct ledger_file *file = fd < 0 ? NULL : ledger_map(fd, ledger->offset);
    file_close(fd);
    if (!file)
        return fail(error, "cannot map the ledger %s: %s", ledger->path, ledger_errno_text());
    ledger_close(ledger);
    ledger->file = file;
    return true;
}

void *ledger_pin(const struct ledger *ledger, int fd, int *kept_fd, struct error *error)
{
    void *pin = mmap(NULL, 1, PROT_NONE, MAP_SHARED, fd, 0);
    if (pin == MAP_FAILED) {
        fail(error, "cannot map the ledger %s: %s", ledger->path, errno_text(errno));
        return NULL;
    }
    *kept_fd = file_keep_locks(fd, pin);
    return pin;
}

void ledger_unpin(void *pin, int kept_fd)
{
    file_drop_locks(kept_fd, pin);
    munmap(pin, 1);
}

const char *ledger_errno_text(void)
{
    switch (errno) {
    case ENOENT:
        return "it was deleted or moved while in use; restart its jobs";
    case EFBIG:
        return "`ulimit -f` is below a ledger's apparent size of 15 MiB, or 52 MiB with more than 32 GPUs "
               "(File too large)";
    case ENOSPC:
        return "its file system is full (No space left on device)";
    default:
        return errno_text(errno);
    }
}

bool ledger_allocate(const struct ledger *ledger, const void *section, size_t size)
{
    int fd = ledger_reopen(ledger);
    bool done = fd >= 0 && file_allocate(fd, section_offset(ledger, section), size);
    file_close(fd);
    return done;
}
