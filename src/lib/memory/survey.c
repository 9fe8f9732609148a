/* When a request fails: who else has memory, as far as this process may see, and which GPUs are idle. It has
 * to be found out now, because they may be gone by the time that somebody asks. */
#include <stdlib.h>
#include <string.h>

#include "ledger/snapshot.h"
#include "lib/memory/allocation.h"
#include "nvidia/rm_device.h"
#include "quota/record.h"
#include "util/array.h"
#include "util/file.h"
#include "util/math.h"

/* A caching allocator fails again and again near its limit, so an answer is used for this long. */
#define NEIGHBOURS_LIFETIME SECOND
#define IDLE_GPUS_LIFETIME (10 * SECOND)

struct process_list {
    size_t count;
    struct process_snapshot *items;
};

struct survey {
    const struct account *account;
    const struct request *request; /* if its card is full, */
    const struct level *full;      /* or else the quota that is */
    bool is_total;
    uint64_t outside; /* what is in use there, beyond the innermost quota */
    struct process_list own;
    struct record_list records;
    size_t count;
    struct found {
        struct failure_neighbour neighbour;
        const struct record *record;
    } * items;
};

/* The ledger's entries that count: the request's GPU, or all of them for a limit on their total. */
static size_t entries_of(const struct survey *survey, const struct level *level, int entries[LEDGER_GPUS])
{
    size_t count = 0;
    for (int gpu = 0; gpu < ledger_gpu_count(level->ledger); gpu++)
        if (gpu == level->gpu || (survey->is_total && ledger_gpu_is_counted(level->ledger, gpu)))
            entries[count++] = gpu;
    return count;
}

static uint64_t used_in(const struct survey *survey, const struct level *level)
{
    int entries[LEDGER_GPUS];
    struct totals totals;
    uint64_t used = 0;
    runtime_lock();
    for (size_t i = entries_of(survey, level, entries); i-- > 0;)
        used += ledger_totals(level->ledger, entries[i], &totals) ? totals.used : 0;
    runtime_unlock();
    return used;
}

static struct process_list processes_in(const struct survey *survey, const struct level *level)
{
    int entries[LEDGER_GPUS];
    struct process_list list;
    runtime_lock();
    list.items =
        ledger_list_processes(level->ledger, entries, entries_of(survey, level, entries), NULL, &list.count);
    runtime_unlock();
    processes_find_pids(list.items, list.count);
    return list;
}

static bool encloses_this_process(const struct survey *survey, const struct record *record)
{
    FOR_EACH_LEVEL (level, (struct account *)survey->account)
        if (level->ledger->identity == record->header.quota)
            return true;
    return false;
}

static void add(struct survey *survey, struct failure_neighbour neighbour, const struct record *record)
{
    struct found *found = ARRAY_PUSH(survey->items, survey->count);
    if (!found)
        return;
    if (record)
        str_copy(neighbour.quota, sizeof neighbour.quota, record->header.name);
    if (record && !(record->header.flags & RECORD_OF_PROCESS) && !encloses_this_process(survey, record))
        neighbour.flags |= NEIGHBOUR_IS_JOB;
    *found = (struct found){neighbour, record};
}

static bool is_known(const struct survey *survey, int32_t pid)
{
    for (size_t i = 0; i < survey->own.count; i++)
        if (survey->own.items[i].pid == pid && survey->own.items[i].alive)
            return true;
    for (size_t i = 0; i < survey->count; i++)
        if (survey->items[i].neighbour.process.pid == pid)
            return true;
    return false;
}

static void add_card_processes(struct survey *survey)
{
    const struct request *request = survey->request;
    struct rm_client rm = rm_client_of(request);
    size_t count;
    struct rm_process *listed = rm_list_processes(rm, gpu_subdevice(rm, request->object), &count);
    uint64_t namespace = process_self().namespace;
    for (size_t i = 0; i < count; i++) {
        int32_t pid = process_of_thread(listed[i].pid);
        const struct record *record = record_of_process(&survey->records, pid);
        /* A reservation is filed under the `run` that made it, and is taken from the record instead. */
        if (is_known(survey, pid) ||
            (record && record->pid == pid && !(record->header.flags & RECORD_OF_PROCESS)))
            continue;
        struct failure_neighbour neighbour = {{namespace, .pid = pid, .uid = process_user(pid)},
                                              .bytes = listed[i].bytes};
        neighbour.flags = process_is_running(pid, &neighbour.process.start_ticks) ? 0 : NEIGHBOUR_HAD_ENDED;
        process_command(pid, neighbour.command, sizeof neighbour.command);
        add(survey, neighbour, record);
    }
    free(listed);
}

static void add_quota_processes(struct survey *survey)
{
    struct process_list all = processes_in(survey, survey->full);
    for (size_t i = 0; i < all.count; i++) {
        const struct process_snapshot *process = &all.items[i];
        bool is_own = false;
        for (size_t j = 0; j < survey->own.count; j++)
            is_own |= same_process(&survey->own.items[j].id, &process->id);
        if (is_own || !process->used)
            continue;
        struct failure_neighbour neighbour = {process->id, .bytes = process->used};
        uint64_t start_ticks;
        if (process->pid && !process_is_running(process->pid, &start_ticks))
            neighbour.flags = NEIGHBOUR_HAD_ENDED;
        str_copy(neighbour.command, sizeof neighbour.command, process->command);
        add(survey, neighbour, record_of_process(&survey->records, process->pid));
    }
    free(all.items);
}

/* What records tell of and no process accounts for: reservations, and the jobs of other PID namespaces. */
static void add_records(struct survey *survey)
{
    const struct record *last = NULL;
    for (size_t i = 0; i < survey->records.count; i++) {
        const struct record *record = &survey->records.items[i];
        const struct record_gpu *gpu = record_occupies(record, &survey->account->gpu->id);
        struct record_gpu sum = {0};
        for (size_t j = 0;
             survey->is_total && !record_is_queued(&record->header) && j < record->header.gpu_count; j++) {
            sum.reserved += record->gpus[j].reserved;
            sum.held += record->gpus[j].held;
            gpu = &sum;
        }
        if (!gpu || record_is_same_quota(record, last) || encloses_this_process(survey, record) ||
            (survey->full && record->header.parent != survey->full->ledger->identity))
            continue;
        last = record;
        uint64_t seen = 0;
        for (size_t j = 0; j < survey->count; j++)
            seen +=
                record_is_same_quota(record, survey->items[j].record) ? survey->items[j].neighbour.bytes : 0;
        struct failure_neighbour neighbour = {.process.uid = record->owner, .bytes = gpu->used};
        if (record_pid(record))
            neighbour.process = record->pid ? record->header.process : record->header.keeper;
        else if (!survey->full && gpu->used)
            add(survey, neighbour, record);
        /* The record's figures are up to two seconds old. */
        neighbour.bytes = min_u64(gpu->held, saturating_sub(gpu->reserved, seen));
        neighbour.flags = NEIGHBOUR_IS_RESERVATION;
        if (neighbour.bytes)
            add(survey, neighbour, record);
    }
}

static int largest_first(const void *left, const void *right)
{
    uint64_t a = ((const struct found *)left)->neighbour.bytes,
             b = ((const struct found *)right)->neighbour.bytes;
    return (a < b) - (a > b);
}

/* These may be listed twice: a reservation can be filed under a process that has ended, and a hidden job's
 * processes can be among the driver's. */
static bool may_be_duplicate(const struct failure_neighbour *neighbour)
{
    return neighbour->flags & NEIGHBOUR_HAD_ENDED ||
           (!neighbour->process.pid && !(neighbour->flags & NEIGHBOUR_IS_RESERVATION));
}

static void store_largest(struct failure_details *details, struct survey *survey)
{
    uint64_t unexplained = survey->outside;
    for (size_t i = 0; i < survey->count; i++)
        if (!may_be_duplicate(&survey->items[i].neighbour))
            unexplained = saturating_sub(unexplained, survey->items[i].neighbour.bytes);
    if (survey->count)
        qsort(survey->items, survey->count, sizeof *survey->items, largest_first);
    for (size_t i = 0; i < survey->count; i++) {
        const struct failure_neighbour *neighbour = &survey->items[i].neighbour;
        if (may_be_duplicate(neighbour) && neighbour->bytes > unexplained)
            continue;
        if (details->neighbour_count < LEDGER_FAILURE_NEIGHBOURS)
            details->neighbours[details->neighbour_count++] = *neighbour;
        else
            details->neighbours_left_out++;
    }
}

static void find_neighbours(struct failure_details *details, struct survey survey, uint64_t used)
{
    static struct {
        const struct gpu *gpu;
        const struct ledger *full;
        uint64_t outside;
        int64_t until;
        struct failure_details details;
    } * last;
    const struct account *account = survey.account;
    const struct ledger *full = survey.full ? survey.full->ledger : NULL;
    survey.outside = saturating_sub(used, used_in(&survey, account->levels));
    runtime_lock();
    bool is_current = last && last->gpu == account->gpu && last->full == full &&
                      last->outside == survey.outside && clock_ns(CLOCK_MONOTONIC) < last->until;
    if (is_current)
        *details = last->details;
    runtime_unlock();
    if (is_current)
        return;

    survey.own = processes_in(&survey, account->levels);
    records_read(&survey.records, runtime_node_dir());
    records_find_pids(&survey.records);
    if (survey.request)
        add_card_processes(&survey);
    else
        add_quota_processes(&survey);
    add_records(&survey);
    store_largest(details, &survey);
    free(survey.items);
    free(survey.own.items);
    records_free(&survey.records);

    runtime_lock();
    /* Field by field, since a copy of the whole would take 5 KiB of the program's stack. */
    if (last || (last = malloc(sizeof *last))) {
        last->gpu = account->gpu;
        last->full = full;
        last->outside = survey.outside;
        last->until = clock_ns(CLOCK_MONOTONIC) + NEIGHBOURS_LIFETIME;
        last->details = *details;
    }
    runtime_unlock();
}

/* Locked. Whether the job uses the GPU already, or an enclosing quota keeps it off it. */
static bool is_used_or_closed(const struct account *account, const struct gpu_id *id)
{
    const struct ledger *own = account->levels->ledger;
    struct totals totals;
    int entry = ledger_find_gpu(own, id);
    for (int level = ledger_is_placed(own); level < account->depth; level++) /* --gpus can be raised */
        if (ledger_gpu_is_closed(account->levels[level].ledger, id))
            return true;
    return entry >= 0 && ledger_gpu_is_counted(own, entry) && ledger_totals(own, entry, &totals) &&
           totals.used;
}

/* A GPU without a UUID has no client at all. Opening it would initialise it, which is slow. */
static bool is_idle(const struct gpu_id *id, uint64_t size)
{
    static const uint8_t none[sizeof id->uuid];
    struct rm_device device;
    struct error ignored;
    if (memcmp(id->uuid, none, sizeof none) == 0)
        return true;
    if (!rm_device_open(&device, id, &ignored))
        return false;
    uint64_t free_bytes = rm_device_free_bytes(&device);
    rm_device_close(&device);
    return free_bytes >= size - size / 32;
}

static uint32_t find_idle_gpus(const struct account *account)
{
    static _Atomic uint32_t last;
    static _Atomic int64_t until;
    const struct gpu_id *own = &account->gpu->id;
    if (clock_ns(CLOCK_MONOTONIC) < until)
        return own->index >= 0 && own->index < NV_MAX_DEVICES ? last & ~(UINT32_C(1) << own->index) : 0;
    struct gpu_id ids[NV_MAX_DEVICES];
    struct rm_client rm = {.fd = -1};
    size_t count =
        !own->instance && !account->gpu->is_unified && rm_client_open(&rm) ? rm_list_gpus(rm, ids) : 0;
    file_close(rm.fd);
    uint32_t idle = 0;
    for (const struct gpu_id *id = ids; id < ids + count; id++) {
        runtime_lock();
        bool is_candidate = id->index >= 0 && id->index != own->index && !is_used_or_closed(account, id);
        runtime_unlock();
        if (is_candidate && is_idle(id, own->size))
            idle |= UINT32_C(1) << id->index;
    }
    last = idle;
    until = clock_ns(CLOCK_MONOTONIC) + IDLE_GPUS_LIFETIME;
    return idle;
}

void survey_card(struct failure_details *details, const struct account *account,
                 const struct request *request, uint64_t card_free)
{
    find_neighbours(details, (struct survey){account, .request = request},
                    saturating_sub(account->gpu->id.size, card_free == NO_LIMIT ? 0 : card_free));
    details->idle_gpus = find_idle_gpus(account);
}

static bool has_several_ranks(const struct level *level)
{
    struct process_list list = {0};
    runtime_lock();
    if (!ledger_has_one_holder(level->ledger, level->gpu))
        list.items = ledger_list_processes(level->ledger, &level->gpu, 1, NULL, &list.count);
    runtime_unlock();
    bool has_later_rank = false;
    for (size_t i = 0; i < list.count; i++)
        has_later_rank |= rank_of(list.items[i].rank, list.items[i].local_rank) > 0;
    free(list.items);
    return list.count > 1 && has_later_rank;
}

void survey_quota(struct failure_details *details, const struct account *account, const struct level *full,
                  bool is_total)
{
    runtime_lock();
    bool has_others = full != account->levels || ledger_has_inner_reservations(full->ledger);
    runtime_unlock();
    struct survey survey = {account, .full = full, .is_total = is_total};
    if (has_others)
        find_neighbours(details, survey, used_in(&survey, full));
    if (!is_total && has_several_ranks(account->levels))
        details->idle_gpus = find_idle_gpus(account);
}
