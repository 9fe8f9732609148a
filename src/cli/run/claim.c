#include "cli/run/claim.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "hami/read.h"
#include "node/quotas.h"
#include "util/file.h"
#include "util/math.h"

/* Reading a ledger with a thousand processes takes milliseconds, so that is done less often. */
enum {
    REFRESH_TIME_DIVISOR = 2000
};

bool claim_update_priority(struct job_claim *claim)
{
    int before = claim->record.header.priority;
    uint32_t priority = priority_lower(ledger_option(claim->ledger, OPTION_PRIORITY),
                                       hierarchy_priority(&claim->reservations.hierarchy));
    claim->record.header.priority = priority_number(priority);
    return claim->record.header.priority != before;
}

void claim_init(struct job_claim *claim, const struct ledger *ledger)
{
    claim->ledger = ledger;
    claim->reservations.path = ledger->path;
    char directory[LEDGER_PATH];
    node_dir_path(&ctx->config.environment, directory);
    record_init(&claim->record, directory, ledger);
}

bool claim_open_hierarchy(struct job_claim *claim, struct error *error)
{
    const struct hierarchy *hierarchy = &claim->reservations.hierarchy;
    struct record_header *header = &claim->record.header;
    if (!reservation_set_open(&claim->reservations, error))
        return false;
    claim_update_priority(claim);
    header->scope = hierarchy_scope(hierarchy, 0);
    if (hierarchy->depth > 1)
        header->parent = hierarchy->levels[1].identity;
    return true;
}

static struct record_gpu *find_entry(struct own_record *record, const struct gpu_id *id)
{
    for (size_t i = 0; i < record->header.gpu_count; i++)
        if (gpu_id_equal(&record->gpus[i].id, id))
            return &record->gpus[i];
    return NULL;
}

/* A GPU is listed while the job has memory or a reservation on it, was placed there, or will wake there. */
static void update_entry(struct job_claim *claim, const struct gpu_snapshot *gpu)
{
    struct own_record *record = &claim->record;
    struct record_gpu *entry = find_entry(record, &gpu->id);
    struct error ignored;
    if (gpu->reserved && !reservation_set_find(&claim->reservations, &gpu->id) &&
        claim_open_hierarchy(claim, &ignored))
        reservation_set_join(&claim->reservations, &gpu->id, &ignored);
    bool is_listed = gpu->used || gpu->reserved || (ledger_is_placed(claim->ledger) && !gpu->is_closed) ||
                     (entry && entry->flags & RECORD_GPU_EXCLUSIVE) ||
                     (gpu->suspended && record->header.flags & RECORD_IS_SUSPENDED);
    if (entry && !is_listed)
        *entry = record->gpus[--record->header.gpu_count];
    if (!is_listed || (!entry && record->header.gpu_count == LEDGER_GPUS))
        return;
    if (!entry)
        *(entry = &record->gpus[record->header.gpu_count++]) = (struct record_gpu){.id = gpu->id};
    entry->limit = gpu->limit;
    entry->used = gpu->used;
    entry->peak = gpu->peak;
    entry->held = gpu->held;
    entry->suspended = gpu->suspended;
    entry->active_at = gpu->active_at > 0 ? (uint32_t)(gpu->active_at / SECOND + 1) : 0;
}

/* Returns whether a reservation has changed its size. */
static bool update_sizes(struct job_claim *claim)
{
    bool has_changed = false;
    for (size_t i = 0; i < claim->record.header.gpu_count; i++) {
        struct record_gpu *entry = &claim->record.gpus[i];
        const struct reservation *reservation = reservation_set_find(&claim->reservations, &entry->id);
        uint64_t size = reservation ? reservation_size(reservation) : 0;
        has_changed |= size != entry->reserved;
        entry->reserved = size;
        if (size) /* also if `set` has started it, so that a further run joins it */
            claim->record.header.flags |= RECORD_WAS_ADMITTED;
    }
    return has_changed;
}

/* The job's GPU processes do this themselves, but it may have none left. Returns whether the record changed.
 */
static bool follow_suspension(struct job_claim *claim)
{
    struct error ignored;
    if (swap_room_is_unsettled(claim->ledger) && claim_open_hierarchy(claim, &ignored)) {
        struct swap_room room = reservation_set_swap_room(&claim->reservations);
        swap_room_settle(&room);
    }
    uint32_t *flags = &claim->record.header.flags, before = *flags;
    *flags &= ~(uint32_t)RECORD_IS_SUSPENDED;
    *flags |= ledger_has_suspension_flag(claim->ledger, SUSPENSION_GAVE_UP) ? RECORD_IS_SUSPENDED : 0;
    return *flags != before;
}

static void refresh(struct job_claim *claim, bool must_notify)
{
    static struct quota_snapshot snapshot;
    struct error ignored;
    int64_t cpu_time = clock_ns(CLOCK_THREAD_CPUTIME_ID);
    must_notify |= follow_suspension(claim);
    if (ledger_gpu_count(claim->ledger) &&
        snapshot_read(&snapshot, locate_ledger(claim->ledger->path), &(struct ctl_file){.fd = -1},
                      SNAPSHOT_NO_PIDS, &ignored)) {
        for (size_t i = 0; i < snapshot.gpu_count && snapshot.identity == claim->ledger->identity; i++)
            update_entry(claim, &snapshot.gpus[i]);
        snapshot_free(&snapshot);
    }
    claim_update_priority(claim);
    must_notify |= update_sizes(claim);
    record_publish(&claim->record, &ignored); /* the job runs on without a record */
    if (must_notify)
        record_notify(&claim->record);
    cpu_time = clock_ns(CLOCK_THREAD_CPUTIME_ID) - cpu_time;
    claim->refresh_due =
        clock_ns(CLOCK_MONOTONIC) + min_i64(max_i64(cpu_time * REFRESH_TIME_DIVISOR, SECOND), 2 * SECOND);
}

void claim_take_over(struct job_claim *claim)
{
    struct record_header *header = &claim->record.header;
    if (!claim->ledger)
        return;
    header->keeper = process_self();
    header->started_at = header->started_at ? header->started_at : clock_ns(CLOCK_REALTIME);
    refresh(claim, claim->record.fifo < 0 && header->gpu_count);
}

/* Watchers are woken when the FIFO's last writer closes it. */
void claim_hand_over(struct job_claim *claim)
{
    file_close(claim->record.fifo);
    claim->record.fifo = -1;
}

void claim_poll(struct job_claim *claim, struct pollfd *polled, size_t count, int64_t due)
{
    reservation_set_poll(&claim->reservations, polled, count,
                         claim->ledger ? min_i64(due, claim->refresh_due) : due);
    bool has_changed = claim->ledger && update_sizes(claim);
    if (has_changed || (claim->ledger && clock_ns(CLOCK_MONOTONIC) >= claim->refresh_due))
        refresh(claim, has_changed);
}

bool claim_has_descriptor(const struct job_claim *claim, int fd)
{
    for (size_t i = 0; i < claim->reservations.count; i++)
        if (fd == reservation_fd(claim->reservations.items[i].reservation))
            return true;
    return claim->ledger && fd == claim->record.fifo;
}

/* The memory goes first, so that a waiter whom the record's end wakes finds it free. */
void claim_release(struct job_claim *claim, bool job_goes_on)
{
    if (!claim->ledger)
        return;
    reservation_set_close(&claim->reservations);
    if (job_goes_on) {
        record_close(&claim->record);
    } else {
        node_file_remove(claim->record.directory, claim->record.header.id, NODE_FIFO_SUFFIX);
        record_withdraw(&claim->record);
    }
    claim->ledger = NULL;
}
