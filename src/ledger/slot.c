/* Taking and leaving slots, and testing them for life. */
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "ledger/txn.h"
#include "util/clock.h"
#include "util/file.h"
#include "util/filelock.h"
#include "util/hash.h"
#include "util/math.h"

/* Ranges of lock offsets on the control file, each from its value to twice that. Shared memory has the next.
 */
#define PATH_CLAIMS (UINT64_C(1) << 60)
#define LIVENESS_LOCKS (UINT64_C(1) << 61)

enum {
    NOT_OPENED = -2
};

struct ctl_file ctl_file_of(int fd)
{
    return (struct ctl_file){fd, file_identity(fd)};
}

uint64_t liveness_lock_take(const struct ctl_file *ctl)
{
    uint64_t liveness_lock = LIVENESS_LOCKS + random_u64() % LIVENESS_LOCKS;
    return ctl->node && file_lock_byte(ctl->fd, F_RDLCK, liveness_lock) ? liveness_lock : 0;
}

void liveness_lock_drop(int fd, uint64_t liveness_lock)
{
    if (liveness_lock)
        file_lock_byte(fd, F_UNLCK, liveness_lock);
}

bool ledger_claim_path(const struct ledger *ledger, const struct ctl_file *ctl, struct error *error)
{
    uint64_t name[] = {path_identity("/proc/self/ns/mnt"), path_identity("/"),
                       hash_bytes(ledger->path, strlen(ledger->path))};
    uint64_t first = PATH_CLAIMS + hash_bytes(name, sizeof name) % PATH_CLAIMS / STABLE_IDS * STABLE_IDS;
    uint64_t own = first + ledger->file->header.id % STABLE_IDS, claimed;
    if (!name[0] || !ctl->node)
        return true;
    int found = file_find_lock(ctl->fd, first, STABLE_IDS, &claimed);
    if (found > 0 && claimed != own)
        return fail(error, "the ledger %s was deleted while in use, and its processes still run; stop them",
                    ledger->path);
    return (found >= 0 && file_lock_byte(ctl->fd, F_RDLCK, own)) ||
           fail(error, "cannot check that %s is the quota's only ledger: %s", ledger->path,
                errno_text(errno));
}

static bool can_see_liveness_lock(const struct ctl_file *ctl, const struct slot_record *record)
{
    return ctl->node && record->liveness_lock && record->node == ctl->node;
}

static bool has_readers_fd(const struct ledger *ledger)
{
    return ledger->is_copy && !ledger->original;
}

struct liveness_check liveness_check_start(const struct ledger *ledger, const struct ctl_file *ctl)
{
    return (struct liveness_check){
        .ledger = ledger, .ctl = ctl, .fd = has_readers_fd(ledger) ? ledger->kept_fd : NOT_OPENED};
}

bool slot_is_locked(struct liveness_check *check, uint32_t slot_index)
{
    if (check->fd == NOT_OPENED)
        check->fd = ledger_reopen(check->ledger);
    return check->fd < 0 || file_range_is_locked(check->fd, LOCK_FIRST_SLOT + slot_index, 1);
}

bool slot_is_alive(struct liveness_check *check, uint32_t slot_index)
{
    const struct slot_record *record = &check->ledger->file->slots[slot_index];
    bool locked = can_see_liveness_lock(check->ctl, record)
                      ? file_range_is_locked(check->ctl->fd, record->liveness_lock, 1)
                      : slot_is_locked(check, slot_index);
    /* The kernel drops a dying process's locks first; the driver then needs a while to free its memory. */
    return locked || process_is_exiting(&record->process);
}

void liveness_check_end(struct liveness_check *check)
{
    if (!has_readers_fd(check->ledger))
        file_close(check->fd);
}

bool ledger_slot_holds(const struct ledger *ledger, int gpu, uint32_t slot_index)
{
    uint32_t any = 0;
    for (int kind = 0; kind < KIND_COUNT; kind++)
        any |= (uint32_t)gpu_rows(ledger, gpu)[slot_index].cells[kind];
    return any != 0;
}

void ledger_clear_slot(struct ledger *ledger, int gpu, uint32_t writer, uint32_t slot_index,
                       uint64_t generation)
{
    struct txn txn;
    while (txn_begin(&txn, ledger, gpu) && ledger->file->slots[slot_index].generation == generation) {
        for (int kind = 0; kind < KIND_COUNT && txn.changes < 2; kind++)
            if (txn_get(&txn, slot_cell(slot_index, kind)))
                txn_set(&txn, slot_cell(slot_index, kind), 0);
        if (txn.changes == 0)
            return;
        txn_commit(&txn, writer);
    }
}

/* A process can exec or die while its memory lives on through a descriptor that it handed over. */
static bool still_holds_memory(const struct slot_record *record, const struct ctl_file *ctl)
{
    return (can_see_liveness_lock(ctl, record) && file_range_is_locked(ctl->fd, record->liveness_lock, 1)) ||
           (record->liveness_lock && process_is_exiting(&record->process));
}

/* Slots are taken round-robin, so that an ended process's figures stay for as long as possible. If all are
 * taken, errno is EAGAIN. */
static bool lock_free_slot(struct ledger *ledger, int fd, const struct ctl_file *ctl, uint32_t *slot_index)
{
    uint32_t first = atomic_fetch_add(&ledger->file->header.next_slot, 1);
    for (uint32_t step = 0; step < LEDGER_SLOTS; step++) {
        *slot_index = (first % LEDGER_SLOTS + step) % LEDGER_SLOTS;
        if (!file_lock_byte(fd, F_WRLCK, LOCK_FIRST_SLOT + *slot_index)) {
            if (errno != EAGAIN && errno != EACCES)
                return false;
            continue;
        }
        if (!still_holds_memory(&ledger->file->slots[*slot_index], ctl)) {
            atomic_fetch_add(&ledger->file->header.next_slot, step);
            return true;
        }
        file_lock_byte(fd, F_UNLCK, LOCK_FIRST_SLOT + *slot_index);
    }
    errno = EAGAIN;
    return false;
}

static void init_slot(struct ledger *ledger, const struct slot_params *params, struct ledger_slot *slot)
{
    struct slot_record *record = &ledger->file->slots[slot->slot_index];
    atomic_raise(&ledger->file->header.slot_count, slot->slot_index + 1);
    /* The generation comes last, so that nobody tests the new owner by the old liveness lock. */
    record->liveness_lock = params->liveness_lock;
    record->node = params->node;
    record->extension_generation = record->generation + 1;
    slot->generation = atomic_fetch_add(&record->generation, 1) + 1;

    for (int gpu = 0, gpu_count = ledger_gpu_count(ledger); gpu < gpu_count; gpu++) {
        if (!gpu_entry(ledger, gpu)->has_rows)
            continue;
        ledger_clear_slot(ledger, gpu, slot->slot_index, slot->slot_index, slot->generation);
        struct ledger_row *row = &gpu_rows(ledger, gpu)[slot->slot_index];
        row->exported = row->peak = row->refusals = 0;
        row->gpu_ns = row->wait_ns = 0;
    }
    record->process = params->process;
    record->rank = params->rank;
    record->local_rank = params->local_rank;
    record->active_at = record->joined_at = clock_ns(CLOCK_REALTIME);
    record->flags = record->engines = 0;
    memcpy(record->command, params->command, sizeof record->command);
}

bool ledger_join(struct ledger *ledger, const struct slot_params *params, const struct ctl_file *ctl,
                 struct ledger_slot *slot, struct error *error)
{
    *slot = (struct ledger_slot){0};
    int fd = ledger_reopen(ledger);
    if (fd < 0)
        return fail(error, "cannot join the ledger %s: %s", ledger->path, ledger_errno_text());
    if (lock_free_slot(ledger, fd, ctl, &slot->slot_index)) {
        slot->pin = ledger_pin(ledger, fd, &slot->kept_fd, error);
    } else if (errno != EAGAIN) {
        fail(error, "cannot lock the ledger %s: %s", ledger->path, errno_text(errno));
    } else {
        fail(error, "all %d slots of the ledger %s are taken; a quota serves no more processes at once",
             LEDGER_SLOTS, ledger->path);
    }
    if (!slot->pin) {
        close(fd);
        return false;
    }
    init_slot(ledger, params, slot);
    return true;
}

void ledger_slot_set_liveness(struct ledger *ledger, const struct ledger_slot *slot, uint64_t liveness_lock,
                              uint64_t node)
{
    ledger->file->slots[slot->slot_index].liveness_lock = liveness_lock;
    ledger->file->slots[slot->slot_index].node = node;
}

void ledger_leave(struct ledger_slot *slot)
{
    if (slot->pin)
        ledger_unpin(slot->pin, slot->kept_fd);
    slot->pin = NULL;
}

uint32_t ledger_slot_count(const struct ledger *ledger)
{
    return min_u64(ledger->file->header.slot_count, LEDGER_SLOTS);
}

void ledger_slot_info(const struct ledger *ledger, uint32_t slot_index, struct slot_info *info)
{
    const struct slot_record *record = &ledger->file->slots[slot_index];
    *info = (struct slot_info){.generation = record->generation,
                               .liveness_lock = record->liveness_lock,
                               .node = record->node,
                               .process = record->process,
                               .rank = record->rank,
                               .local_rank = record->local_rank,
                               .engines = record->engines,
                               .flags = record->flags};
    info->active_at = record->active_at >= max_i64(record->joined_at, 0) ? record->active_at : 0;
    memcpy(info->command, record->command, sizeof info->command - 1);
}

uint64_t ledger_slot_generation(const struct ledger *ledger, uint32_t slot_index)
{
    return ledger->file->slots[slot_index].generation;
}

void ledger_slot_set_engines(struct ledger *ledger, const struct ledger_slot *slot, uint32_t engines)
{
    ledger->file->slots[slot->slot_index].engines = engines;
}

void ledger_slot_note_launch(struct ledger *ledger, const struct ledger_slot *slot, int64_t now)
{
    _Atomic int64_t *word = &ledger->file->slots[slot->slot_index].active_at;
    if (ledger->is_multi_user)
        copy_without_fault(word, &now, sizeof now);
    else
        atomic_store_explicit(word, now, memory_order_relaxed);
}

uint32_t ledger_slot_add_flags(struct ledger *ledger, const struct ledger_slot *slot, uint32_t flags)
{
    _Atomic uint32_t *word = &ledger->file->slots[slot->slot_index].flags;
    return flags ? atomic_fetch_or(word, flags) : *word;
}
