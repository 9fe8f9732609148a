/* Creates, replaces and removes a ledger's file, without any process waiting for another.
 *
 * A new file is written under a temporary name, and linked to its real one when it is complete.
 *
 * To retire (replace or remove) a ledger, a process reads the header's generation, checks that nobody holds
 * the presence lock, prepares a temporary file or directory, and swaps a token that names it into the
 * generation. An opener takes the presence lock and then advances the generation. So of the two, one fails.
 * If the retiring process then stops or dies, the next opener completes a replacement or cancels a removal.
 * Every step is a rename from or into the temporary name, which fails once that is gone.
 *
 * A lock would be simpler, but a process that is stopped while holding it would block the quota's name. */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "ledger/internal.h"
#include "util/clock.h"
#include "util/filelock.h"
#include "util/hash.h"

#define TOKEN_REPLACE (UINT64_C(1) << 63)
#define TOKEN_REMOVE (UINT64_C(1) << 62)
#define GENERATION_MASK (TOKEN_REMOVE - 1)

#define TRASH "/removed" /* a removal moves each file to this name in its temporary directory */

struct long_path {
    char text[LEDGER_PATH + 48];
};

static struct long_path tmp_path(const char *path, uint64_t token, const char *inside)
{
    struct long_path tmp;
    str_format(tmp.text, sizeof tmp.text, "%s.%016" PRIx64 TMP_SUFFIX "%s", path, token, inside);
    return tmp;
}

/* Several processes may embed a ledger at once. They write the same, and the magic comes last. */
static bool write_ledger(int fd, off_t offset, const struct ledger_params *params, enum limits_change change,
                         uint64_t id)
{
    const struct ledger_layout *layout = &ledger_layout;
    if (!file_allocate(fd, offset + LEDGER_FILE_SIZE - 1, 1) ||
        !file_allocate(fd, offset, layout->rows_offset))
        return false;
    struct ledger fresh = {.file = ledger_map(fd, offset)};
    if (!fresh.file)
        return false;
    struct ledger_header *header = &fresh.file->header;
    __sync_bool_compare_and_swap(&header->id, 0, id);
    header->created_at = clock_ns(CLOCK_REALTIME);
    str_copy(header->parent, sizeof header->parent, params->parent);
    ledger_change_limits(&fresh, params->limits, change);
    memcpy((char *)header + sizeof layout->magic, (const char *)layout + sizeof layout->magic,
           sizeof *layout - sizeof layout->magic);
    uint64_t magic;
    memcpy(&magic, layout->magic, sizeof magic);
    __atomic_store_n((uint64_t *)(void *)header, magic, __ATOMIC_RELEASE);
    ledger_close(&fresh);
    return true;
}

bool ledger_embed(int fd, struct ledger_location location, const struct ledger_params *params,
                  struct error *error)
{
    off_t offset = location.offset;
    struct stat status;
    int32_t host_magic = 0;
    uint64_t own_magic = 0;
    bool has_room = offset && fstat(fd, &status) == 0 && S_ISREG(status.st_mode) &&
                    (status.st_size <= offset || status.st_size == offset + LEDGER_FILE_SIZE) &&
                    pread(fd, &host_magic, sizeof host_magic, 0) >= 0 &&
                    (!host_magic || host_magic == location.host_magic) &&
                    pread(fd, &own_magic, sizeof own_magic, offset) >= 0 && !own_magic;
    return !has_room || write_ledger(fd, offset, params, LIMITS_FILL, random_u64()) ||
           fail(error, "cannot add the ledger to %s: %s", location.path, ledger_errno_text());
}

static bool write_tmp(const char *tmp, off_t offset, const struct ledger_params *params, uint64_t id)
{
    int fd = file_open(tmp, LEDGER_OPEN_FLAGS | O_CREAT | O_EXCL, 0600);
    bool done =
        fd >= 0 && fchmod(fd, params->mode) == 0 && write_ledger(fd, offset, params, LIMITS_REPLACE, id);
    file_close(fd);
    return done;
}

bool ledger_create(struct ledger_location location, const struct ledger_params *params)
{
    struct long_path tmp = tmp_path(location.path, random_u64(), "");
    bool done =
        write_tmp(tmp.text, location.offset, params, random_u64()) && link(tmp.text, location.path) == 0;
    int saved_errno = errno;
    unlink(tmp.text);
    errno = saved_errno;
    return done;
}

bool ledger_remove_tmp(const char *path)
{
    struct long_path trash;
    str_format(trash.text, sizeof trash.text, "%s" TRASH, path);
    while (rmdir(path) != 0) {
        bool is_directory = errno == ENOTEMPTY || errno == EEXIST;
        if (!is_directory)
            return (errno == ENOTDIR && unlink(path) == 0) || errno == ENOENT;
        if (unlink(trash.text) != 0)
            return rmdir(path) == 0 || errno == ENOENT;
    }
    return true;
}

static bool has_its_path(const struct ledger *ledger)
{
    return path_identity(ledger->path) == ledger->identity;
}

/* If the temporary name is gone and the ledger still has its path, the ledger stays in service. */
static void finish_retirement(const struct ledger *ledger, uint64_t token)
{
    struct long_path tmp = tmp_path(ledger->path, token, "");
    bool is_over = token & TOKEN_REMOVE ? ledger_remove_tmp(tmp.text)
                                        : rename(tmp.text, ledger->path) == 0 || errno == ENOENT;
    if (is_over && has_its_path(ledger))
        atomic_compare_exchange_strong(&ledger->file->header.generation, &token,
                                       random_u64() & GENERATION_MASK);
}

bool ledger_advance_generation(const struct ledger *ledger)
{
    _Atomic uint64_t *generation = &ledger->file->header.generation;
    uint64_t seen = *generation;
    if (seen > GENERATION_MASK) {
        finish_retirement(ledger, seen);
        seen = *generation;
    }
    while (seen <= GENERATION_MASK)
        if (atomic_compare_exchange_weak(generation, &seen, (seen + 1) & GENERATION_MASK))
            return has_its_path(ledger);
    return false;
}

/* Maps a ledger of this user's that nobody has open, without taking the presence lock. */
static bool open_idle(struct ledger *ledger, struct ledger_location location, uint64_t *generation)
{
    struct error ignored;
    struct stat status;
    *ledger = (struct ledger){0};
    int fd = str_copy(ledger->path, sizeof ledger->path, location.path)
                 ? file_open(location.path, LEDGER_OPEN_FLAGS, 0)
                 : -1;
    if (fd < 0)
        return false;
    ledger->identity = file_identity(fd);
    if (ledger_check(fd, location, &ignored) && fstat(fd, &status) == 0 && status.st_uid == geteuid())
        ledger->file = ledger_map(fd, location.offset);
    *generation = ledger->file ? ledger->file->header.generation : 0;
    bool is_idle = ledger->file && !file_range_is_locked(fd, LOCK_PRESENCE, 1) && has_its_path(ledger);
    close(fd);
    if (!is_idle)
        ledger_close(ledger);
    return is_idle;
}

static bool open_to_retire(struct ledger *ledger, struct ledger_location location, uint64_t *generation)
{
    for (int attempt = 0; attempt < 2 && open_idle(ledger, location, generation); attempt++) {
        if (*generation <= GENERATION_MASK)
            return true;
        finish_retirement(ledger, *generation);
        ledger_close(ledger);
    }
    return false;
}

bool ledger_replace(struct ledger_location location, const struct ledger_params *params)
{
    struct ledger old;
    uint64_t generation, token = TOKEN_REPLACE | (random_u64() & GENERATION_MASK);
    if (!open_to_retire(&old, location, &generation))
        return false;
    struct ledger_header *header = &old.file->header;
    struct long_path tmp = tmp_path(old.path, token, "");
    uint64_t id = random_u64() / STABLE_IDS * STABLE_IDS + header->id % STABLE_IDS;
    if (write_tmp(tmp.text, location.offset, params, id) &&
        atomic_compare_exchange_strong(&header->generation, &generation, token))
        finish_retirement(&old, token);
    if (unlink(tmp.text) == 0 && header->generation == token) /* the rename failed */
        finish_retirement(&old, token);
    bool replaced = header->generation == token;
    ledger_close(&old);
    return replaced;
}

bool ledger_remove(struct ledger_location location, const char *const *suffixes, size_t suffix_count)
{
    struct ledger old;
    uint64_t generation, token = TOKEN_REMOVE | (random_u64() & GENERATION_MASK);
    if (!open_to_retire(&old, location, &generation))
        return false;
    struct long_path tmp = tmp_path(old.path, token, ""), trash = tmp_path(old.path, token, TRASH), companion;
    bool is_ours = mkdir(tmp.text, 0700) == 0 &&
                   atomic_compare_exchange_strong(&old.file->header.generation, &generation, token);
    for (size_t i = 0; is_ours && i < suffix_count; i++)
        if (str_format(companion.text, sizeof companion.text, "%s%s", old.path, suffixes[i]))
            rename(companion.text, trash.text);
    bool removed = is_ours && rename(old.path, trash.text) == 0;
    finish_retirement(&old, token);
    ledger_close(&old);
    return removed;
}
