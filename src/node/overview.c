#include "node/overview.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "node/proc.h"
#include "quota/nested_sum.h"
#include "util/math.h"

static struct unmetered_process *with_pid(struct unmetered_process *processes, size_t count, int32_t pid)
{
    for (size_t i = 0; i < count; i++)
        if (processes[i].pid == pid)
            return &processes[i];
    return NULL;
}

/* Every process starts out as unmetered, until a ledger accounts for it. */
static void list_processes(struct gpu_state *gpu)
{
    static struct nvml_process listed[NVML_PROCESSES_MAX];
    size_t count;
    gpu->hides_processes = !nvml_list_processes(&gpu->device, listed, &count);
    gpu->unmetered = calloc(count + 1, sizeof *gpu->unmetered);
    for (size_t i = 0; gpu->unmetered && i < count; i++)
        gpu->unmetered[gpu->unmetered_count++] =
            (struct unmetered_process){.pid = listed[i].pid, .bytes = listed[i].bytes};
}

static void read_gpus(struct overview *overview)
{
    static struct nvml_gpu_list inventory;
    if (!nvml_list_gpus(&inventory, &overview->driver_error))
        return;
    for (size_t i = 0; i < inventory.count; i++) {
        const struct nvml_gpu *card = &inventory.items[i];
        struct gpu_state *state = &overview->gpus[overview->gpu_count++];
        *state =
            (struct gpu_state){.device = *card, .is_listed = true, .utilization = nvml_utilization(card)};
        /* A partitioned GPU's processes are shown under its instances. */
        if (card->id.instance || i + 1 == inventory.count || !card[1].id.instance)
            list_processes(state);
    }
}

const struct gpu_state *overview_gpu(const struct overview *overview, const struct gpu_id *id)
{
    for (size_t i = 0; i < overview->gpu_count; i++)
        if (gpu_id_equal(&overview->gpus[i].device.id, id))
            return &overview->gpus[i];
    return NULL;
}

static struct gpu_state *find_or_add_gpu(struct overview *overview, const struct gpu_id *id)
{
    const struct gpu_state *known = overview_gpu(overview, id);
    if (known)
        return &overview->gpus[known - overview->gpus];
    if (overview->gpu_count == OVERVIEW_GPUS_MAX)
        return NULL;
    struct gpu_state *added = &overview->gpus[overview->gpu_count++];
    *added = (struct gpu_state){.device.id = *id, .utilization = -1};
    added->device.id.index = -1; /* the ledger's index may be a container's own */
    return added;
}

/* A ledger can list any PID. It is trusted about its owner's processes, and about those that map it. */
static bool verify_process(const struct found_quota *quota, const struct process_snapshot *process)
{
    uint32_t user = process_user(process->pid);
    if (user == UNKNOWN_USER)
        return !process->alive && access("/proc/1", F_OK) == 0; /* it has ended since the driver listed it */
    /* A ledger that a container's root owns says nothing about the processes of the host's root. */
    bool has_same_owner = user == quota->snapshot.owner && (!quota->container.key || user != 0);
    return (has_same_owner && process->alive) ||
           process_maps_ledger(process->pid, quota->inode, quota->snapshot.path);
}

static void mark_metered(struct gpu_state *card, const struct found_quota *quota,
                         const struct gpu_snapshot *gpu)
{
    bool was_verified[NVML_PROCESSES_MAX] = {0}; /* so that a PID is verified only once */
    for (int alive = 1; alive >= 0; alive--)
        for (size_t i = 0; i < gpu->process_count; i++) {
            const struct process_snapshot *process = &gpu->processes[i];
            struct unmetered_process *listed =
                process->pid && process->alive == alive
                    ? with_pid(card->unmetered, card->unmetered_count, process->pid)
                    : NULL;
            if (!listed || was_verified[listed - card->unmetered])
                continue;
            was_verified[listed - card->unmetered] = true;
            if (verify_process(quota, process))
                listed->bytes = 0;
        }
}

static bool is_inside_a_limit(const struct found_quota *quota, const struct gpu_id *id)
{
    while ((quota = quota->parent)) {
        const struct gpu_snapshot *gpu = snapshot_gpu(&quota->snapshot, id);
        if (gpu && gpu->limit != NO_LIMIT && gpu_was_used(gpu))
            return true;
    }
    return false;
}

/* The identity of the innermost enclosing quota with a reservation on the GPU, or 0. */
static uint64_t reservation_around(const struct found_quota *quota, const struct gpu_id *id)
{
    while ((quota = quota->parent)) {
        const struct gpu_snapshot *gpu = snapshot_gpu(&quota->snapshot, id);
        if (gpu && gpu->reserved)
            return quota->snapshot.identity;
    }
    return 0;
}

static void add_quota(struct overview *overview, const struct found_quota *quota)
{
    const struct quota_snapshot *snapshot = &quota->snapshot;
    for (const struct gpu_snapshot *gpu = snapshot->gpus; gpu < snapshot->gpus + snapshot->gpu_count; gpu++) {
        struct gpu_state *card = gpu_was_used(gpu) ? find_or_add_gpu(overview, &gpu->id) : NULL;
        if (!card)
            continue;
        mark_metered(card, quota, gpu);
        if (snapshot->active && !snapshot->is_suspended && card->is_listed && gpu->limit != NO_LIMIT &&
            !is_inside_a_limit(quota, &gpu->id))
            card->committed += min_u64(gpu->limit, card->device.id.size);
    }
}

bool overview_has_only_record(const struct overview *overview, const struct record *record)
{
    bool is_first = record == overview->records.items || record_is_queued(&record[-1].header) ||
                    !record_is_same_quota(record, record - 1);
    return is_first && !record_is_queued(&record->header) && !scan_has_ledger(&overview->scan, record);
}

const struct record_gpu *overview_record_gpu(const struct overview *overview, const struct record *record,
                                             const struct gpu_id *id)
{
    const struct record_gpu *gpu = record_is_queued(&record->header) ? NULL : record_gpu(record, id);
    for (const struct record *other = record; gpu && other > overview->records.items &&
                                              record_is_same_quota(record, --other) &&
                                              !record_is_queued(&other->header);)
        gpu = record_gpu(other, id) ? NULL : gpu;
    return gpu && !scan_has_ledger(&overview->scan, record) ? gpu : NULL;
}

static void add_reservations(struct overview *overview, struct gpu_state *card)
{
    const struct record_list *records = &overview->records;
    const struct gpu_id *id = &card->device.id;
    struct nested_sum sum = {0};
    for (size_t i = 0; i < overview->scan.count; i++) {
        const struct found_quota *quota = overview->scan.quotas[i];
        const struct gpu_snapshot *gpu = snapshot_gpu(&quota->snapshot, id);
        if (gpu && gpu->reserved)
            nested_sum_add(&sum, quota->snapshot.identity, reservation_around(quota, id),
                           (struct reserved_bytes){gpu->reserved, gpu->held});
    }
    for (const struct record *record = records->items; record < records->items + records->count; record++) {
        const struct record_gpu *gpu = overview_record_gpu(overview, record, id);
        card->reservations.waiting += record_is_queued(&record->header) &&
                                      !(record->header.flags & RECORD_IS_WAKING) && record_gpu(record, id);
        if (gpu)
            nested_sum_add(
                &sum, record->header.quota, record->header.scope,
                (struct reserved_bytes){min_u64(gpu->reserved, id->size), min_u64(gpu->held, id->size)});
    }
    struct reserved_bytes total = nested_sum_total(&sum);
    nested_sum_free(&sum);
    card->reservations.reserved = total.reserved;
    card->reservations.held = total.held;
}

/* A record is its owner's word. It does not clear a process whose ledger the caller could have read. */
static void separate_others(const struct overview *overview, struct gpu_state *card)
{
    for (size_t i = card->unmetered_count; i-- > 0;) {
        struct unmetered_process process = card->unmetered[i];
        process.record = process.is_certain ? NULL : record_of_process(&overview->records, process.pid);
        if (!process.record || !record_gpu(process.record, &card->device.id) ||
            scan_has_ledger(&overview->scan, process.record))
            continue;
        memmove(&card->unmetered[i], &card->unmetered[i + 1], (--card->unmetered_count - i) * sizeof process);
        card->unmetered[card->unmetered_count] = process;
        card->other_count++;
    }
}

static void describe_unmetered(struct gpu_state *card)
{
    size_t kept = 0;
    for (size_t i = 0; i < card->unmetered_count; i++) {
        struct unmetered_process process = card->unmetered[i];
        if (!process.bytes)
            continue;
        process.user = process_user(process.pid);
        process.is_certain = process.user == geteuid() || (geteuid() == 0 && process.user != UNKNOWN_USER);
        process_command_sanitized(process.pid, process.command, sizeof process.command);
        card->unmetered[kept++] = process;
    }
    card->unmetered_count = kept;
}

void overview_read(struct overview *overview, const struct search_dirs *dirs)
{
    overview->gpu_count = 0;
    overview->driver_error.text[0] = '\0';
    /* The driver is read first. A process joins its ledger before it takes memory, so it is never missing
     * there. */
    read_gpus(overview);
    records_read_with_pids(&overview->records); /* first, since a ledger outlives its record */
    scan_quotas(&overview->scan, dirs);
    for (size_t i = 0; i < overview->scan.count; i++)
        add_quota(overview, overview->scan.quotas[i]);
    for (struct gpu_state *gpu = overview->gpus; gpu < overview->gpus + overview->gpu_count; gpu++) {
        describe_unmetered(gpu);
        separate_others(overview, gpu);
        add_reservations(overview, gpu);
        if (gpu->hides_processes && !*overview->scan.warning.text)
            fail(&overview->scan.warning,
                 "NVML does not list the processes on %s, so unmetered ones are not shown",
                 gpu_label(&gpu->device.id).text);
    }
}

void overview_free(struct overview *overview)
{
    for (size_t i = 0; i < overview->gpu_count; i++)
        free(overview->gpus[i].unmetered);
    overview->gpu_count = 0;
    scan_free(&overview->scan);
    records_free(&overview->records);
}

uint64_t gpu_state_used(const struct gpu_state *card)
{
    bool is_known = card->is_listed && card->device.id.size;
    return is_known ? saturating_sub(card->device.id.size, card->device.free_bytes) : UINT64_MAX;
}

uint64_t gpu_state_unmetered_bytes(const struct gpu_state *card)
{
    uint64_t sum = 0;
    for (size_t i = 0; i < card->unmetered_count; i++)
        sum += card->unmetered[i].bytes == UINT64_MAX ? 0 : card->unmetered[i].bytes;
    return sum;
}

bool gpu_state_is_overcommitted(const struct gpu_state *card, char message[OVERCOMMIT_TEXT_MAX])
{
    if (card->committed <= card->device.id.size)
        return false;
    str_format(message, OVERCOMMIT_TEXT_MAX, "the limits on %s add up to %s, more than its %s",
               gpu_label(&card->device.id).text, size_text(card->committed).text,
               size_text(card->device.id.size).text);
    return true;
}
