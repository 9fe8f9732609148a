#include "ledger/internal.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "util/clock.h"
#include "util/file.h"
#include "util/filelock.h"
#include "util/hash.h"

#define TENURE_REPLACED (UINT64_C(1) << 63)
#define TENURE_REMOVED (UINT64_C(1) << 62)
#define TENURE_NUMBER (TENURE_REMOVED - 1)

struct draft_path {
    char text[LEDGER_PATH + 48];
};

static struct draft_path draft_path(const char *path, uint64_t token, const char *inside)
{
    struct draft_path draft;
    str_format(draft.text, sizeof draft.text, "%s.%016" PRIx64 TMP_SUFFIX "%s", path, token, inside);
    return draft;
}

/* Processes that do this at once, in a file that is already there, write the same. The magic comes last. */
static bool write_ledger(int fd, off_t start, const struct ledger_params *plan, enum limits_change change,
                         uint64_t id)
{
    const struct ledger_layout *layout = &ledger_layout;
    struct rlimit file_size;
    if (getrlimit(RLIMIT_FSIZE, &file_size) == 0 && file_size.rlim_cur < start + layout->file_size) {
        errno = EFBIG; /* trying would raise SIGXFSZ */
        return false;
    }
    if (ftruncate(fd, start + (off_t)layout->file_size) != 0 ||
        !ledger_allocate(fd, start, layout->rows_offset))
        return false;
    struct ledger fresh = {.file = ledger_map(fd, start)};
    if (!fresh.file)
        return false;
    struct ledger_header *header = &fresh.file->header;
    __sync_bool_compare_and_swap(&header->id, 0, id);
    header->created_at = clock_ns(CLOCK_REALTIME);
    str_copy(header->parent, sizeof header->parent, plan->parent);
    ledger_change_limits(&fresh, plan->limits, change);
    memcpy((char *)header + sizeof layout->magic, (const char *)layout + sizeof layout->magic,
           sizeof *layout - sizeof layout->magic);
    uint64_t magic;
    memcpy(&magic, layout->magic, sizeof magic);
    __atomic_store_n((uint64_t *)(void *)header, magic, __ATOMIC_RELEASE);
    ledger_close(&fresh);
    return true;
}

bool ledger_embed(int fd, struct ledger_location location, const struct ledger_params *plan,
                  struct error *error)
{
    off_t start = location.offset;
    struct stat status;
    int32_t host_magic = 0;
    uint64_t own_magic = 0;
    bool has_room = start && fstat(fd, &status) == 0 && S_ISREG(status.st_mode) &&
                    (status.st_size <= start || status.st_size == start + (off_t)ledger_layout.file_size) &&
                    pread(fd, &host_magic, sizeof host_magic, 0) >= 0 &&
                    (!host_magic || host_magic == location.host_magic) &&
                    pread(fd, &own_magic, sizeof own_magic, start) >= 0 && !own_magic;
    return !has_room || write_ledger(fd, start, plan, LIMITS_FILL, random_u64()) ||
           fail(error, "cannot add the ledger to %s: %s", location.path, errno_text(errno));
}

static bool write_draft(const char *draft, struct ledger_location location, const struct ledger_params *plan,
                        uint64_t id)
{
    int fd = open(draft, LEDGER_OPEN_FLAGS | O_CREAT | O_EXCL, 0600);
    if (fd < 0)
        return false;
    bool written = fchmod(fd, plan->mode) == 0 && write_ledger(fd, location.offset, plan, LIMITS_REPLACE, id);
    int saved_errno = errno;
    close(fd);
    errno = saved_errno;
    return written;
}

bool ledger_create(struct ledger_location location, const struct ledger_params *plan)
{
    const char *path = location.path;
    struct draft_path draft = draft_path(path, random_u64(), "");
    bool published = write_draft(draft.text, location, plan, random_u64()) && link(draft.text, path) == 0;
    int saved_errno = errno;
    unlink(draft.text);
    errno = saved_errno;
    return published;
}

/* A removal's draft is a directory, into which each file is moved under this one name. */
#define REMOVED "/removed"

bool ledger_remove_tmp(const char *draft)
{
    struct draft_path inside;
    str_format(inside.text, sizeof inside.text, "%s" REMOVED, draft);
    while (rmdir(draft) != 0) {
        bool is_directory = errno == ENOTEMPTY || errno == EEXIST;
        if (!is_directory)
            return (errno == ENOTDIR && unlink(draft) == 0) || errno == ENOENT;
        if (unlink(inside.text) != 0)
            return rmdir(draft) == 0 || errno == ENOENT;
    }
    return true;
}

static bool has_its_path(const struct ledger *ledger)
{
    return path_identity(ledger->path) == ledger->identity;
}

/* Brings a retirement to an end. If its draft is gone and the file still has its name, the file lives on. */
static void conclude(const struct ledger *ledger, uint64_t tenure)
{
    struct draft_path draft = draft_path(ledger->path, tenure, "");
    bool is_over = tenure & TENURE_REMOVED ? ledger_remove_tmp(draft.text)
                                           : rename(draft.text, ledger->path) == 0 || errno == ENOENT;
    if (is_over && has_its_path(ledger))
        atomic_compare_exchange_strong(&ledger->file->header.tenure, &tenure, random_u64() & TENURE_NUMBER);
}

bool ledger_advance_generation(const struct ledger *ledger)
{
    _Atomic uint64_t *tenure = &ledger->file->header.tenure;
    uint64_t seen = *tenure;
    if (seen > TENURE_NUMBER) {
        conclude(ledger, seen);
        seen = *tenure;
    }
    while (seen <= TENURE_NUMBER)
        if (atomic_compare_exchange_weak(tenure, &seen, (seen + 1) & TENURE_NUMBER))
            return has_its_path(ledger);
    return false;
}

/* Maps a ledger of this user's that nobody has open, without becoming present in it. */
static bool open_idle(struct ledger *ledger, struct ledger_location location, uint64_t *tenure)
{
    const char *path = location.path;
    struct error ignored;
    struct stat status;
    *ledger = (struct ledger){0};
    int fd = str_copy(ledger->path, sizeof ledger->path, path) ? open(path, LEDGER_OPEN_FLAGS) : -1;
    if (fd < 0)
        return false;
    ledger->identity = file_identity(fd);
    if (ledger_check(fd, location, &ignored) && fstat(fd, &status) == 0 && status.st_uid == geteuid())
        ledger->file = ledger_map(fd, location.offset);
    *tenure = ledger->file ? ledger->file->header.tenure : 0;
    bool is_idle = ledger->file && !file_range_is_locked(fd, LOCK_PRESENCE, 1) && has_its_path(ledger);
    close(fd);
    if (!is_idle)
        ledger_close(ledger);
    return is_idle;
}

static bool open_to_retire(struct ledger *ledger, struct ledger_location location, uint64_t *tenure)
{
    for (int attempt = 0; attempt < 2 && open_idle(ledger, location, tenure); attempt++) {
        if (*tenure <= TENURE_NUMBER)
            return true;
        conclude(ledger, *tenure);
        ledger_close(ledger);
    }
    return false;
}

bool ledger_replace(struct ledger_location location, const struct ledger_params *plan)
{
    const char *path = location.path;
    struct ledger old;
    uint64_t tenure, token = TENURE_REPLACED | (random_u64() & TENURE_NUMBER);
    if (!open_to_retire(&old, location, &tenure))
        return false;
    struct draft_path draft = draft_path(path, token, "");
    uint64_t id = random_u64() / LEDGER_LINEAGES * LEDGER_LINEAGES + old.file->header.id % LEDGER_LINEAGES;
    if (write_draft(draft.text, location, plan, id) &&
        atomic_compare_exchange_strong(&old.file->header.tenure, &tenure, token))
        conclude(&old, token);
    if (unlink(draft.text) == 0 && old.file->header.tenure == token) /* the rename failed */
        conclude(&old, token);
    bool replaced = old.file->header.tenure == token;
    ledger_close(&old);
    return replaced;
}

bool ledger_remove(struct ledger_location location, const char *const *suffixes, size_t suffix_count)
{
    const char *path = location.path;
    struct ledger old;
    uint64_t tenure, token = TENURE_REMOVED | (random_u64() & TENURE_NUMBER);
    if (!open_to_retire(&old, location, &tenure))
        return false;
    struct draft_path draft = draft_path(path, token, ""), grave = draft_path(path, token, REMOVED),
                      companion;
    bool is_ours = mkdir(draft.text, 0700) == 0 &&
                   atomic_compare_exchange_strong(&old.file->header.tenure, &tenure, token);
    for (size_t i = 0; is_ours && i < suffix_count; i++)
        if (str_format(companion.text, sizeof companion.text, "%s%s", path, suffixes[i]))
            rename(companion.text, grave.text);
    bool removed = is_ours && rename(path, grave.text) == 0;
    conclude(&old, token);
    ledger_close(&old);
    return removed;
}
