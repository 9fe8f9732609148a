#include "ledger/snapshot.h"

#include <errno.h>
#include <fcntl.h>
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
    return pread(fd, part, size, copy->offset + ((char *)part - (char *)copy->file)) == (ssize_t)size;
}

/* A head that has not moved means that the counts belong together. On a very busy GPU, the last
 * try stands. */
static bool copy_gpu(const struct ledger *copy, int fd, int gpu)
{
    struct ledger_file *file = copy->file;
    struct ledger_gpu *entry = &file->gpus[gpu];
    for (int attempt = 0; attempt < COPY_ATTEMPTS; attempt++) {
        uint64_t head = entry->head;
        if (!copy_part(copy, fd, &file->header.slot_count, sizeof(uint32_t)) ||
            !copy_part(copy, fd, file->rows[gpu], ledger_slot_count(copy) * sizeof(struct ledger_row)) ||
            !copy_part(copy, fd, file->shared_mem[gpu],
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
    if (!copy_part(copy, fd, file, offsetof(struct ledger_header, reserved)) ||
        !copy_part(copy, fd, file->gpus, sizeof file->gpus))
        return false;
    for (int gpu = 0; gpu < LEDGER_GPUS; gpu++)
        if (file->gpus[gpu].has_rows && !copy_gpu(copy, fd, gpu))
            return false;
    return copy_part(copy, fd, file->slots, ledger_slot_count(copy) * sizeof(struct slot_record)) &&
           (!(flags & SNAPSHOT_FAILURES) || copy_part(copy, fd, file->failures, sizeof file->failures));
}

static void take_text(char *to, const char *from, size_t size)
{
    memmove(to, from, size);
    to[size - 1] = '\0';
    str_sanitize(to);
}

static bool view_holdings(struct gpu_snapshot *gpu, struct ledger *copy, const struct ctl_file *ctl)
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
    return gpu->processes != NULL;
}

static bool view_gpu(struct gpu_snapshot *gpu, struct ledger *copy, int number, const struct ctl_file *ctl,
                     struct error *error)
{
    const struct ledger_gpu *entry = &copy->file->gpus[number];
    *gpu = (struct gpu_snapshot){
        .id = entry->id,
        .number = number,
        .limit = ledger_gpu_limit(copy, number),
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
    if (!view_holdings(gpu, copy, ctl))
        return fail(error, "no memory to read the ledger %s", copy->path);
    gpu->peak = max_u64(totals.peak, gpu->used);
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

const struct gpu_snapshot *snapshot_gpu_numbered(const struct quota_snapshot *view, uint32_t number)
{
    for (size_t i = 0; i < view->gpu_count; i++)
        if ((uint32_t)view->gpus[i].number == number)
            return &view->gpus[i];
    return NULL;
}

static bool clean_failure(const struct quota_snapshot *view, struct ledger_failure *failure)
{
    const struct failure_facts *facts = &failure->facts;
    bool sound = snapshot_gpu_numbered(view, facts->gpu) && facts->kind < KIND_COUNT &&
                 facts->holder_count > 0 && facts->holder_count <= LEDGER_FAILURE_HOLDERS &&
                 facts->cause >= CAUSE_QUOTA_FULL && facts->cause <= CAUSE_OVERRUN;
    for (uint32_t i = 0; sound && i < facts->holder_count; i++) {
        struct failure_holder *holder = &failure->holders[i];
        take_text(holder->command, holder->command, sizeof holder->command);
        sound = snapshot_gpu_numbered(view, holder->gpu) != NULL;
    }
    return sound;
}

static void view_failures(struct quota_snapshot *view, const struct ledger *copy, int fd)
{
    view->failures = calloc(LEDGER_FAILURES, sizeof *view->failures);
    for (uint64_t age = 0; view->failures && age < LEDGER_FAILURES; age++) {
        uint64_t number = copy->file->header.failure_count - age;
        struct ledger_failure *failure = &copy->file->failures[number % LEDGER_FAILURES];
        /* The number is read again, in case the record was rewritten while it was copied. */
        if (number && failure->number == number && copy_part(copy, fd, &failure->number, sizeof(uint64_t)) &&
            failure->number == number && clean_failure(view, failure))
            memcpy(&view->failures[view->failure_count++], failure, sizeof *failure);
    }
}

static bool fill_view(struct quota_snapshot *view, struct ledger *copy, int fd, const struct ctl_file *ctl,
                      unsigned flags, struct error *error)
{
    struct stat status;
    if (fstat(fd, &status) != 0 || !copy_file(copy, fd, flags))
        return fail(error, "the ledger %s was cut short while it was read", copy->path);
    const struct ledger_header *header = &copy->file->header;
    view->owner = status.st_uid;
    view->active = file_range_is_locked(fd, LOCK_PRESENCE, 1);
    view->created_at = header->created_at;
    view->run_started_at = header->run.started_at;
    view->run_ended_at = header->run.ended_at;
    view->wait_status = header->run.wait_status;
    take_text(view->command, header->run.command, sizeof view->command);
    take_text(view->parent, header->parent, sizeof view->parent);
    ledger_read_limits(copy, &view->limits);
    for (int gpu = 0; gpu < LEDGER_GPUS; gpu++)
        if (copy->file->gpus[gpu].has_id && !view_gpu(&view->gpus[view->gpu_count++], copy, gpu, ctl, error))
            return false;
    qsort(view->gpus, view->gpu_count, sizeof view->gpus[0], compare_gpus);
    for (size_t i = 0; !(flags & SNAPSHOT_NO_PIDS) && i < view->gpu_count; i++)
        processes_find_pids(view->gpus[i].processes, view->gpus[i].process_count);
    if (flags & SNAPSHOT_FAILURES)
        view_failures(view, copy, fd);
    return true;
}

bool snapshot_read(struct quota_snapshot *view, struct ledger_location location, const struct ctl_file *ctl,
                   unsigned flags, struct error *error)
{
    const char *path = location.path;
    memset(view, 0, sizeof *view);
    str_copy(view->path, sizeof view->path, path);
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY);
    if (fd < 0)
        return fail(error, "cannot read the ledger %s: %s", path, errno_text(errno));
    struct ledger copy = {.identity = file_identity(fd), .offset = location.offset, .is_copy = true};
    str_copy(copy.path, sizeof copy.path, path);
    void *space = mmap(NULL, sizeof *copy.file, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    bool done = false;
    if (space == MAP_FAILED) {
        fail(error, "no memory to read the ledger %s", path);
    } else {
        madvise(space, sizeof *copy.file, MADV_NOHUGEPAGE); /* only a few pages are ever touched */
        copy.file = space;
        done = ledger_check(fd, location, error) && fill_view(view, &copy, fd, ctl, flags, error);
    }
    ledger_close(&copy);
    close(fd);
    if (!done)
        snapshot_free(view);
    return done;
}

void snapshot_free(struct quota_snapshot *view)
{
    for (size_t i = 0; i < view->gpu_count; i++)
        free(view->gpus[i].processes);
    free(view->failures);
    view->failures = NULL;
    view->gpu_count = view->failure_count = 0;
}
