#include "ledger/snapshot.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "ledger/internal.h"
#include "util/file.h"
#include "util/filelock.h"
#include "util/math.h"

enum {
    COPY_ATTEMPTS = 8
};

static bool copy_part(const struct ledger *copy, int fd, void *part, size_t size)
{
    if (copy->original)
        return copy_without_fault(part, original_of(copy, part), size);
    return pread(fd, part, size, section_offset(copy, part)) == (ssize_t)size;
}

/* The counts are consistent if the head has not moved meanwhile. On a very busy GPU, the last copy is
 * used as it is. */
static bool copy_gpu(const struct ledger *copy, int fd, int gpu)
{
    struct ledger_file *file = copy->file;
    struct ledger_gpu *entry = gpu_entry(copy, gpu);
    for (int attempt = 0; attempt < COPY_ATTEMPTS; attempt++) {
        uint64_t head = entry->head;
        if (!copy_part(copy, fd, &file->header.slot_count, sizeof(uint32_t)) ||
            !copy_part(copy, fd, gpu_rows(copy, gpu), ledger_slot_count(copy) * sizeof(struct ledger_row)) ||
            !copy_part(copy, fd, gpu_shared_mem(copy, gpu),
                       ledger_shared_mem_count(copy, gpu) * sizeof(struct shared_mem)) ||
            !copy_part(copy, fd, entry, sizeof *entry))
            return false;
        if (entry->head == head)
            break;
        if (attempt == COPY_ATTEMPTS - 1)
            entry->head = head;
    }
    return true;
}

static bool copy_file(const struct ledger *copy, int fd, unsigned flags)
{
    struct ledger_file *file = copy->file;
    if (!copy_part(copy, fd, file, offsetof(struct ledger_file, slots)) ||
        (ledger_is_extended(copy) && !copy_part(copy, fd, file->extension.gpus, sizeof file->extension.gpus)))
        return false;
    for (int gpu = 0, gpu_count = ledger_gpu_count(copy); gpu < gpu_count; gpu++)
        if (ledger_gpu_is_counted(copy, gpu) && !copy_gpu(copy, fd, gpu))
            return false;
    return copy_part(copy, fd, file->slots, ledger_slot_count(copy) * sizeof(struct slot_record)) &&
           copy_part(copy, fd, file->host_copies, sizeof file->host_copies) &&
           (!(flags & SNAPSHOT_FAILURES) || copy_part(copy, fd, file->failures, sizeof file->failures));
}

static bool map_copy(struct ledger *copy)
{
    void *space = mmap(NULL, sizeof *copy->file, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (space == MAP_FAILED)
        return false;
    madvise(space, sizeof *copy->file, MADV_NOHUGEPAGE); /* only a few pages are ever touched */
    copy->file = space;
    return true;
}

bool ledger_copy(struct ledger *copy, const struct ledger *original)
{
    *copy = (struct ledger){
        .identity = original->identity, .offset = original->offset, .is_copy = true, .original = original};
    memcpy(copy->path, original->path, sizeof copy->path);
    if (!map_copy(copy))
        return false;
    if (!copy_file(copy, -1, 0))
        madvise(copy->file, sizeof *copy->file, MADV_DONTNEED);
    return true;
}

static void copy_text(char *to, const char *from, size_t size)
{
    memmove(to, from, size);
    to[size - 1] = '\0';
    str_sanitize(to);
}

static bool read_holdings(struct gpu_snapshot *gpu, struct ledger *copy, const struct ctl_file *ctl)
{
    struct holdings holdings;
    ledger_reap(copy, gpu->number, NULL, ctl);
    ledger_holdings(copy, gpu->number, &holdings);
    for (uint32_t slot_index = 0; slot_index <= LEDGER_SLOTS; slot_index++) {
        for (int kind = 0; kind < KIND_COUNT; kind++)
            gpu->bytes[kind] += holdings.pages[slot_index][kind] * LEDGER_PAGE;
        gpu->used += holdings_bytes(holdings.pages[slot_index]);
    }

    struct liveness_check check = liveness_check_start(copy, ctl);
    gpu->processes = ledger_list_processes(copy, &gpu->number, 1, &check, &gpu->process_count);
    liveness_check_end(&check);
    for (size_t i = 0; i < gpu->process_count; i++)
        gpu->suspended += gpu->processes[i].suspended;
    return gpu->processes != NULL;
}

static bool read_gpu(struct gpu_snapshot *gpu, struct ledger *copy, int number, bool is_active,
                     const struct ctl_file *ctl, struct error *error)
{
    const struct ledger_gpu *entry = gpu_entry(copy, number);
    *gpu = (struct gpu_snapshot){
        .id = entry->id,
        .number = number,
        .limit = ledger_gpu_limit(copy, number),
        .is_closed = ledger_gpu_is_closed(copy, &entry->id),
        .compute = ledger_compute_share(copy, &entry->id),
        .refusals = entry->refusals,
        .overruns = entry->overruns,
        .driver_failures = entry->driver_failures,
        .gpu_ns = entry->gpu_ns,
        .wait_ns = entry->wait_ns,
    };
    if (gpu->limit != NO_LIMIT)
        gpu->limit = min_u64(gpu->limit, entry->id.size);
    struct totals totals;
    if (!ledger_totals(copy, number, &totals))
        return fail(error, "the counts in the ledger %s are damaged", copy->path);
    if (!read_holdings(gpu, copy, ctl))
        return fail(error, "no memory to read the ledger %s", copy->path);
    gpu->peak = max_u64(totals.peak, gpu->used);
    gpu->reserved = is_active ? ledger_reserved(copy, number) : 0;
    gpu->held = min_u64(ledger_held(copy, number), saturating_sub(gpu->reserved, gpu->used));
    return true;
}

static int compare_gpus(const void *left, const void *right)
{
    const struct gpu_id *a = &((const struct gpu_snapshot *)left)->id,
                        *b = &((const struct gpu_snapshot *)right)->id;
    if (a->index != b->index)
        return a->index < b->index ? -1 : 1;
    return (a->instance > b->instance) - (a->instance < b->instance);
}

const struct gpu_snapshot *snapshot_gpu_numbered(const struct quota_snapshot *snapshot, uint32_t number)
{
    for (size_t i = 0; i < snapshot->gpu_count; i++)
        if ((uint32_t)snapshot->gpus[i].number == number)
            return &snapshot->gpus[i];
    return NULL;
}

const struct failure_details *failure_details(const struct ledger_failure *failure)
{
    static const struct failure_details none;
    return failure->facts.details_checksum ? &failure->details : &none;
}

static bool sanitize_details(struct ledger_failure *failure)
{
    struct failure_details *details = &failure->details;
    if (failure->facts.holder_count > HOLDERS_BEFORE_DETAILS ||
        details->neighbour_count > LEDGER_FAILURE_NEIGHBOURS ||
        (failure->facts.checksum && failure->facts.details_checksum != failure_details_checksum(failure)))
        return false;
    for (uint32_t i = 0; i < details->neighbour_count; i++) {
        struct failure_neighbour *neighbour = &details->neighbours[i];
        copy_text(neighbour->quota, neighbour->quota, sizeof neighbour->quota);
        copy_text(neighbour->command, neighbour->command, sizeof neighbour->command);
        neighbour->process.pid = neighbour->process.pid > 0 ? neighbour->process.pid : 0;
    }
    return true;
}

static bool sanitize_failure(const struct quota_snapshot *snapshot, struct ledger_failure *failure)
{
    const struct failure_facts *facts = &failure->facts;
    bool is_valid = snapshot_gpu_numbered(snapshot, facts->gpu) && facts->kind < KIND_COUNT &&
                    facts->holder_count > 0 && facts->holder_count <= LEDGER_FAILURE_HOLDERS &&
                    facts->cause >= CAUSE_QUOTA_FULL && facts->cause <= CAUSE_OVERRUN &&
                    (!facts->checksum || facts->checksum == failure_checksum(failure));
    for (uint32_t i = 0; is_valid && i < facts->holder_count; i++) {
        struct failure_holder *holder = &failure->holders[i];
        copy_text(holder->command, holder->command, sizeof holder->command);
        is_valid = snapshot_gpu_numbered(snapshot, holder->gpu) != NULL;
    }
    if (facts->details_checksum && !sanitize_details(failure))
        failure->facts.details_checksum = 0;
    return is_valid;
}

static void read_failures(struct quota_snapshot *snapshot, const struct ledger *copy, int fd)
{
    snapshot->failures = calloc(LEDGER_FAILURES, sizeof *snapshot->failures);
    for (uint64_t age = 0; snapshot->failures && age < LEDGER_FAILURES; age++) {
        uint64_t number = copy->file->header.failure_count - age;
        struct ledger_failure *failure = &copy->file->failures[number % LEDGER_FAILURES];
        /* The number is read again, in case the record was rewritten while it was copied. */
        if (number && failure->number == number && copy_part(copy, fd, &failure->number, sizeof(uint64_t)) &&
            failure->number == number && sanitize_failure(snapshot, failure))
            memcpy(&snapshot->failures[snapshot->failure_count++], failure, sizeof *failure);
    }
}

/* Release 0.1.0 stored only the flag. It refused the memory if the quota had a limit to protect. */
static void read_uncounted(struct quota_snapshot *snapshot, const struct ledger_header *header)
{
    struct uncounted *uncounted = &snapshot->uncounted;
    bool is_strict = limits_have_memory(&snapshot->limits) &&
                     snapshot->limits.options[OPTION_ON_ERROR] != ON_ERROR_ALLOW &&
                     snapshot->limits.options[OPTION_MODE] != MODE_WARN;
    uncounted->at = header->uncounted_at;
    uncounted->was_refused = uncounted->at ? header->uncounted_was_refused : is_strict;
    copy_text(uncounted->reason, header->uncounted_reason, sizeof uncounted->reason);
    if (!*uncounted->reason)
        str_copy(uncounted->reason, sizeof uncounted->reason, "the job's stderr has the reason");
}

int64_t snapshot_started_at(const struct quota_snapshot *snapshot)
{
    return snapshot->is_waiting       ? 0
           : snapshot->run_started_at ? snapshot->run_started_at
                                      : snapshot->created_at;
}

static int64_t latest_activity(const struct quota_snapshot *snapshot, const struct gpu_snapshot *gpu)
{
    int64_t latest = 0;
    for (const struct process_snapshot *process = gpu->processes;
         process < gpu->processes + gpu->process_count; process++) {
        if (process->alive && !process->active_at)
            return 0;
        latest = max_i64(latest, process->active_at);
    }
    if (!snapshot->active || (gpu->process_count && !latest))
        return 0;
    return gpu->used ? latest : max_i64(latest, snapshot_started_at(snapshot));
}

int64_t snapshot_active_at(const struct quota_snapshot *snapshot)
{
    int64_t latest = 0;
    for (const struct gpu_snapshot *gpu = snapshot->gpus; gpu < snapshot->gpus + snapshot->gpu_count; gpu++) {
        if (gpu->used && !gpu->active_at)
            return 0;
        if (gpu->peak || gpu->reserved)
            latest = max_i64(latest, gpu->active_at);
    }
    return latest;
}

static void read_suspension(struct quota_snapshot *snapshot, const struct ledger *copy)
{
    snapshot->suspends = ledger_swaps(copy, false);
    snapshot->wakes = ledger_swaps(copy, true);
    if (!snapshot->active)
        return;
    unsigned awake = 0, suspended = 0;
    for (const struct gpu_snapshot *gpu = snapshot->gpus; gpu < snapshot->gpus + snapshot->gpu_count; gpu++)
        for (const struct process_snapshot *process = gpu->processes;
             process < gpu->processes + gpu->process_count; process++) {
            suspended += process->member_state >= MEMBER_SUSPENDED;
            awake += process->member_state < MEMBER_SUSPENDED && (process->used || process->member_state);
            snapshot->is_waking |= process->member_state >= MEMBER_WAITING;
        }
    snapshot->awaits_resume = desired_state(ledger_desired(copy)) == DESIRED_SUSPENDED;
    snapshot->is_suspended = !awake && (suspended || ledger_has_suspension_flag(copy, SUSPENSION_GAVE_UP));
    ledger_suspend_refusal(copy, &snapshot->suspend_refusal);
}

static bool read_copy(struct quota_snapshot *snapshot, struct ledger *copy, int fd,
                      const struct ctl_file *ctl, unsigned flags, struct error *error)
{
    struct stat status;
    if (fstat(fd, &status) != 0 || !copy_file(copy, fd, flags))
        return fail(error, "the ledger %s was cut short while it was read", copy->path);
    const struct ledger_header *header = &copy->file->header;
    snapshot->owner = status.st_uid;
    snapshot->active = file_range_is_locked(fd, LOCK_PRESENCE, 1);
    snapshot->has_uncounted = header->has_uncounted;
    snapshot->identity = file_identity(fd);
    snapshot->is_waiting =
        snapshot->active && header->schedule.state == STATE_WAITING && !header->run.started_at;
    snapshot->is_placed = ledger_is_placed(copy);
    snapshot->created_at = header->created_at;
    snapshot->run_started_at = header->run.started_at;
    snapshot->run_ended_at = header->run.ended_at;
    snapshot->wait_status = header->run.wait_status;
    copy_text(snapshot->command, header->run.command, sizeof snapshot->command);
    copy_text(snapshot->parent, header->parent, sizeof snapshot->parent);
    ledger_read_limits(copy, &snapshot->limits);
    if (snapshot->has_uncounted)
        read_uncounted(snapshot, header);
    for (int gpu = 0, gpu_count = ledger_gpu_count(copy); gpu < gpu_count; gpu++)
        if (gpu_entry(copy, gpu)->has_id &&
            !read_gpu(&snapshot->gpus[snapshot->gpu_count++], copy, gpu, snapshot->active, ctl, error))
            return false;
    for (size_t i = 0; i < snapshot->gpu_count; i++)
        snapshot->gpus[i].active_at = latest_activity(snapshot, &snapshot->gpus[i]);
    read_suspension(snapshot, copy);
    qsort(snapshot->gpus, snapshot->gpu_count, sizeof snapshot->gpus[0], compare_gpus);
    for (size_t i = 0; !(flags & SNAPSHOT_NO_PIDS) && i < snapshot->gpu_count; i++)
        processes_find_pids(snapshot->gpus[i].processes, snapshot->gpus[i].process_count);
    if (flags & SNAPSHOT_FAILURES)
        read_failures(snapshot, copy, fd);
    return true;
}

bool snapshot_read_fd(struct quota_snapshot *snapshot, int fd, struct ledger_location location,
                      const struct ctl_file *ctl, unsigned flags, struct error *error)
{
    memset(snapshot, 0, sizeof *snapshot);
    str_copy(snapshot->path, sizeof snapshot->path, location.path);
    if (fd < 0)
        return fail(error, "cannot read the ledger %s: %s", location.path, errno_text(errno));
    struct ledger copy = {.offset = location.offset, .is_copy = true, .kept_fd = fd};
    str_copy(copy.path, sizeof copy.path, location.path);
    if (!map_copy(&copy))
        return fail(error, "no memory to read the ledger %s", location.path);
    bool done = ledger_check(fd, location, error) && read_copy(snapshot, &copy, fd, ctl, flags, error);
    munmap(copy.file, sizeof *copy.file);
    if (!done)
        snapshot_free(snapshot);
    return done;
}

bool snapshot_read(struct quota_snapshot *snapshot, struct ledger_location location,
                   const struct ctl_file *ctl, unsigned flags, struct error *error)
{
    int fd = file_open(location.path, O_RDONLY | O_UNTRUSTED, 0);
    bool done = snapshot_read_fd(snapshot, fd, location, ctl, flags, error);
    file_close(fd);
    return done;
}

void snapshot_free(struct quota_snapshot *snapshot)
{
    for (size_t i = 0; i < snapshot->gpu_count; i++)
        free(snapshot->gpus[i].processes);
    free(snapshot->failures);
    snapshot->failures = NULL;
    snapshot->gpu_count = snapshot->failure_count = 0;
}
