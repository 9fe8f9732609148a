#include "cli/top/rows.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/output/text.h"
#include "cli/top/command.h"
#include "node/proc.h"
#include "util/array.h"
#include "util/hash.h"
#include "util/math.h"

#define IDLE_AFTER (60 * SECOND)

#define ADD_NOTE(row, ...) str_append((row)->notes, sizeof(row)->notes, __VA_ARGS__)

static char no_command[] = "";

struct row_builder {
    struct rows *rows;
    const struct overview *overview;
    const struct scan *scan;
    const struct gpu_state *card;
    bool with_ended, has_failed;
    struct row spare; /* takes the writes after a failure */
};

static void add_to_key(struct row *row, uint64_t value)
{
    row->key = hash_bytes((uint64_t[]){row->key, value}, 2 * sizeof value);
}

/* The row is valid until the next one is added. */
static struct row *add_row(struct row_builder *builder, enum row_kind kind, size_t parent, uint64_t identity)
{
    struct rows *rows = builder->rows;
    struct row *row = builder->has_failed ? NULL : ARRAY_PUSH(rows->items, rows->count);
    builder->has_failed = !row;
    if (!row)
        return &builder->spare;
    *row = (struct row){.kind = kind, .parent = parent, .index = rows->count - 1, .user = UNKNOWN_USER};
    row->command = no_command;
    row->age = row->idle = -1;
    row->used = row->limit = row->peak = row->refusals = UINT64_MAX;
    row->busy_percent = row->share_percent = NAN;
    if (parent != NO_ROW) {
        row->depth = rows->items[parent].depth + 1;
        row->scale = rows->items[parent].scale;
        row->key = rows->items[parent].key;
    }
    add_to_key(row, identity);
    return row;
}

static void free_command(struct row *row)
{
    if (row->command != no_command)
        free(row->command);
}

static void set_command(struct row_builder *builder, struct row *row, const char *text)
{
    char *copy = builder->has_failed ? NULL : strdup(text);
    builder->has_failed = !copy;
    if (!copy)
        return;
    str_sanitize(copy);
    free_command(row);
    row->command = copy;
    row->program = command_program(copy);
}

/* Times are nanoseconds since 1970, or 0 if unknown. */
static int64_t time_since(int64_t instant)
{
    return instant > 0 ? max_i64(clock_ns(CLOCK_REALTIME) - instant, 0) : -1;
}

static void set_running(struct row *row, int64_t active_at)
{
    row->idle = time_since(active_at);
    if (row->state != ROW_SUSPENDED && row->state != ROW_WAKING)
        row->state = row->idle >= IDLE_AFTER ? ROW_IDLE : ROW_RUNNING;
}

static void set_suspension(struct row *row, bool is_suspended, bool is_waking)
{
    if (is_suspended)
        row->state = is_waking ? ROW_WAKING : ROW_SUSPENDED;
}

static void note_host_bytes(struct row *row, uint64_t bytes)
{
    if (bytes)
        ADD_NOTE(row, "(%s on the host) ", size_text(bytes).text);
}

static void update_history(struct row *row, struct history *history, uint64_t gpu_ns)
{
    if (row->used != UINT64_MAX)
        history_add_bytes(history, row->used);
    row->busy_percent = history_busy_percent(history, gpu_ns);
    row->history = history;
}

/* Processes */

/* A ledger keeps only the start of a command, and it is often the end that tells jobs apart. */
static void describe_process(struct row_builder *builder, struct row *row, int32_t pid,
                             const char *known_command)
{
    char command[COMMAND_MAX] = "";
    struct task_state task;
    str_format(row->name, sizeof row->name, "%d", pid);
    if (read_task(pid, &task)) {
        row->pid = pid;
        row->user = process_user(pid);
        row->age = max_i64(
            clock_ns(CLOCK_BOOTTIME) - (int64_t)task.start_ticks * (SECOND / sysconf(_SC_CLK_TCK)), 0);
        row->state = task.state == 'T' || task.state == 't' ? ROW_STOPPED : row->state;
        add_to_key(row, task.start_ticks);
        process_command(pid, command, sizeof command);
    }
    set_command(builder, row, *command ? command : known_command);
}

static void add_process(struct row_builder *builder, const struct found_quota *quota,
                        const struct process_snapshot *process, size_t parent)
{
    uint64_t identity = hash_bytes(&process->id, sizeof process->id);
    struct row *row = add_row(builder, ROW_PROCESS, parent, identity);
    set_running(row, process->active_at);
    set_suspension(row, process->member_state >= MEMBER_SUSPENDED, process->member_state >= MEMBER_WAITING);
    note_host_bytes(row, process->suspended);
    describe_process(builder, row, process->pid, process->command);
    struct short_text pid = pid_text(process);
    str_copy(row->name, sizeof row->name, pid.text);
    if (process->rank >= 0) {
        str_format(row->name, sizeof row->name, "%s rank %d", pid.text, process->rank);
        str_format(row->short_name, sizeof row->short_name, "%s r%d", pid.text, process->rank);
    }
    row->ledger = quota->snapshot.path;
    row->used = process->used;
    row->peak = process->peak;
    row->refusals = process->refusals;
    update_history(row, history_get(row->ledger, &builder->card->device.id, identity + process->slot_index),
                   process->gpu_ns);
}

/* One that only the driver lists. */
static struct row *add_listed_process(struct row_builder *builder, enum row_kind kind,
                                      const struct unmetered_process *process, size_t parent)
{
    struct row *row = add_row(builder, kind, parent, (uint32_t)process->pid);
    set_running(row, 0);
    describe_process(builder, row, process->pid, process->command);
    row->used = process->bytes;
    update_history(row, history_get("", &builder->card->device.id, (uint32_t)process->pid), 0);
    return row;
}

/* Quotas */

static bool is_shown(const struct row_builder *builder, const struct found_quota *quota)
{
    return !quota->snapshot.is_waiting && (quota->snapshot.active || builder->with_ended);
}

/* The quota's use of the current GPU, or NULL if the quota is not to be listed under that GPU. */
static const struct gpu_snapshot *usage_on_gpu(const struct row_builder *builder,
                                               const struct found_quota *quota)
{
    const struct gpu_snapshot *gpu =
        is_shown(builder, quota) ? snapshot_gpu(&quota->snapshot, &builder->card->device.id) : NULL;
    return gpu && gpu_was_used(gpu) ? gpu : NULL;
}

/* A name that `run` has made up is long and says nothing. Every command takes a PID in its place. */
static void set_quota_pid(struct row *row, int32_t pid)
{
    int length = 0;
    row->pid = pid ? pid : row->pid;
    if (row->pid && sscanf(row->name, "run-%*[0-9]-%*6[0-9a-f]%n", &length) == 0 && length &&
        !row->name[length])
        str_format(row->short_name, sizeof row->short_name, "%d", row->pid);
}

static void set_reservation(struct row *row, uint64_t reserved, uint64_t held)
{
    uint64_t shortfall = reservation_shortfall(reserved, row->used, held);
    row->reserved = reserved;
    row->held = held;
    row->has_trouble |= shortfall != 0;
    if (shortfall)
        ADD_NOTE(row, "(reservation %s short) ", size_text(shortfall).text);
}

/* Returns whether the quota has a place in the queue. */
static bool note_wake(const struct row_builder *builder, struct row *row, uint64_t identity)
{
    size_t place;
    const struct record *record = find_waking_record(&builder->overview->records, identity, &place);
    if (record && record->header.state == RECORD_WAITING)
        ADD_NOTE(row, "(needs %s) ", record_wish(&record->header, record->gpus).text);
    return record != NULL;
}

static void describe_run(struct row_builder *builder, struct row *row, const struct quota_snapshot *quota)
{
    const struct record_list *records = &builder->overview->records;
    char whole[COMMAND_MAX] = "";
    for (const struct record *record = records->items; record < records->items + records->count; record++) {
        if (record->header.quota != quota->identity || record->owner != quota->owner ||
            record_is_queued(&record->header) || record->header.flags & RECORD_OF_PROCESS)
            continue;
        set_quota_pid(row, record_pid(record));
        if (strlen(quota->command) == LEDGER_RUN_COMMAND - 1)
            record_command(record, whole, sizeof whole);
        break;
    }
    set_command(builder, row, str_starts_with(whole, quota->command) ? whole : quota->command);
}

static struct row *add_quota_row(struct row_builder *builder, const struct found_quota *quota, size_t parent)
{
    const struct quota_snapshot *snapshot = &quota->snapshot;
    const struct container *container = &quota->container;
    struct row *row = add_row(builder, ROW_QUOTA, parent, snapshot->identity);
    add_to_key(row, (uint64_t)snapshot_started_at(snapshot));
    str_copy(row->name, sizeof row->name, quota->label);
    if (quota->is_container_quota && !*container->pod)
        str_format(row->short_name, sizeof row->short_name, "%.12s", container->name);
    row->ledger = snapshot->path;
    row->user =
        is_machine_quota(snapshot) ? UNKNOWN_USER : snapshot->owner; /* whoever came first owns that */
    row->age = time_since(snapshot_started_at(snapshot));
    row->state = snapshot->active ? ROW_RUNNING : ROW_ENDED;
    set_suspension(row, snapshot->is_suspended,
                   note_wake(builder, row, snapshot->identity) || snapshot->is_waking);
    row->suspends = snapshot->suspends;
    row->wakes = snapshot->wakes;
    row->has_trouble = snapshot->has_uncounted;
    ADD_NOTE(row, "%s%s", snapshot->has_uncounted ? "(counting failed) " : "",
             snapshot->limits.options[OPTION_MODE] == MODE_WARN ? "(only warns) " : "");
    row->priority = priority_number(snapshot->limits.options[OPTION_PRIORITY]);
    if (snapshot->limits.total & ~LIMIT_NONE)
        ADD_NOTE(row, "(%s on all GPUs) ", size_text(snapshot->limits.total).text);
    if (*container->namespace)
        ADD_NOTE(row, "(namespace %s) ", container->namespace);
    describe_run(builder, row, snapshot);
    return row;
}

/* Called once the rows under a quota have been added. Its only process needs no row of its own, unless the
 * quota is the whole machine's. */
static void finish_quota(struct row_builder *builder, size_t index)
{
    struct rows *rows = builder->rows;
    if (builder->has_failed || index + 1 == rows->count)
        return;
    struct row *quota = &rows->items[index], *child = quota + 1;
    bool is_stopped = true;
    for (const struct row *row = child; row < rows->items + rows->count; row++)
        is_stopped &= row->state == ROW_STOPPED;
    quota->state = is_stopped && quota->state != ROW_SUSPENDED ? ROW_STOPPED : quota->state;
    if (index + 2 != rows->count || child->kind != ROW_PROCESS || quota->user == UNKNOWN_USER)
        return;
    const char *rank = strstr(child->name, "rank");
    if (rank)
        ADD_NOTE(quota, "(%s) ", rank);
    set_quota_pid(quota, child->pid);
    if (!*quota->command && child->age >= 0) /* without `run`, its ledger may be far older than the job */
        quota->age = child->age;
    if (*child->command)
        set_command(builder, quota, child->command);
    free_command(child);
    rows->count--;
}

/* A process is in every enclosing quota too, and is shown only in the innermost. An inner quota can hide only
 * its owner's processes from the outer list, since its ledger is not trusted. */
static void mark_inner_processes(const struct gpu_snapshot *outer, const struct found_quota *inner,
                                 const struct gpu_snapshot *gpu, bool is_inner[LEDGER_SLOTS])
{
    for (size_t i = 0; i < outer->process_count; i++) {
        const struct process_id *id = &outer->processes[i].id;
        if (!outer->processes[i].alive || (id->uid != inner->snapshot.owner && !inner->container.key))
            continue;
        for (size_t j = 0; j < gpu->process_count && !is_inner[i]; j++)
            is_inner[i] = gpu->processes[j].alive && memcmp(id, &gpu->processes[j].id, sizeof *id) == 0;
    }
}

/* The recursion is as deep as the nesting, which is bounded. */
static void add_quota(struct row_builder *builder, const struct found_quota *quota,
                      const struct gpu_snapshot *gpu, size_t parent)
{
    struct row *row = add_quota_row(builder, quota, parent);
    size_t index = row->index;
    row->used = gpu->used;
    row->limit = gpu->limit;
    row->peak = gpu->peak;
    row->refusals = gpu->refusals;
    if (quota->snapshot.active)
        set_running(row, gpu->active_at);
    note_host_bytes(row, gpu->suspended);
    row->has_trouble |= gpu->driver_failures != 0;
    if (gpu->driver_failures)
        ADD_NOTE(row, "(%" PRIu64 " failed in the driver) ", gpu->driver_failures);
    set_reservation(row, gpu->reserved, gpu->held);
    row->scale = gpu->limit == NO_LIMIT ? row->scale : gpu->limit;
    row->share_percent = 100 * share_on_gpu(gpu);
    update_history(row, history_get(quota->snapshot.path, &gpu->id, 0), gpu->gpu_ns);

    bool is_inner[LEDGER_SLOTS] = {0};
    for (size_t i = 0; i < builder->scan->count; i++) {
        const struct found_quota *other = builder->scan->quotas[i];
        const struct gpu_snapshot *inner_gpu = other->parent == quota ? usage_on_gpu(builder, other) : NULL;
        if (inner_gpu) {
            add_quota(builder, other, inner_gpu, index);
            mark_inner_processes(gpu, other, inner_gpu, is_inner);
        }
    }
    for (size_t i = 0; i < gpu->process_count; i++)
        if (gpu->processes[i].alive && !is_inner[i])
            add_process(builder, quota, &gpu->processes[i], index);
    finish_quota(builder, index);
}

static struct row *add_record_row(struct row_builder *builder, const struct record *record, size_t parent)
{
    char command[COMMAND_MAX];
    struct row *row = add_row(builder, ROW_QUOTA, parent, record->header.id);
    str_copy(row->name, sizeof row->name, record_label(record).text);
    record_command(record, command, sizeof command);
    set_command(builder, row, command);
    set_quota_pid(row, record_pid(record));
    row->priority = (record->header.priority > 0) - (record->header.priority < 0);
    row->user = record->owner;
    row->age = time_since(record->header.started_at);
    row->state = ROW_RUNNING;
    set_suspension(row, record->header.flags & RECORD_IS_SUSPENDED,
                   note_wake(builder, row, record->header.quota));
    return row;
}

/* A colleague's quota, whose ledger the caller cannot read. */
static void add_record(struct row_builder *builder, const struct record *record, const struct record_gpu *gpu,
                       size_t parent)
{
    const struct gpu_state *card = builder->card;
    struct row *row = add_record_row(builder, record, parent);
    size_t index = row->index;
    uint64_t listed = 0;
    row->scale = gpu->limit == NO_LIMIT ? row->scale : gpu->limit;
    for (size_t i = 0; i < card->other_count; i++) {
        const struct unmetered_process *process = &card->unmetered[card->unmetered_count + i];
        if (!record_is_same_quota(record, process->record))
            continue;
        add_listed_process(builder, ROW_PROCESS, process, index);
        listed += process->bytes == UINT64_MAX ? 0 : process->bytes;
    }
    if (builder->has_failed)
        return;
    bool gives_use = !(record->header.flags & RECORD_OF_PROCESS);
    row = &builder->rows->items[index];
    row->used = gives_use ? gpu->used : listed;
    row->peak = gives_use ? gpu->peak : UINT64_MAX;
    row->limit = gpu->limit;
    set_running(row, gpu->active_at * SECOND);
    note_host_bytes(row, gpu->suspended);
    set_reservation(row, gpu->reserved, gives_use ? gpu->held : saturating_sub(gpu->reserved, listed));
    update_history(row, history_get("record", &gpu->id, record->header.quota), 0);
    finish_quota(builder, index);
}

/* Sections */

static size_t add_heading(struct row_builder *builder, size_t *heading, const char *title)
{
    if (*heading == NO_ROW) {
        struct row *row = add_row(builder, ROW_HEADING, NO_ROW, hash_bytes(title, strlen(title)));
        str_copy(row->name, sizeof row->name, title);
        *heading = row->index;
    }
    return *heading;
}

static void add_waiters(struct row_builder *builder)
{
    const struct record_list *records = &builder->overview->records;
    size_t heading = NO_ROW;
    int64_t now = clock_host_ns();
    for (const struct record *record = records->items;
         record < records->items + records->count && record_is_queued(&record->header); record++) {
        if (record->header.flags & RECORD_IS_WAKING)
            continue;
        struct row *row = add_record_row(builder, record, add_heading(builder, &heading, "Waiting"));
        row->kind = ROW_WAITER;
        row->state = record_is_stopped(&record->header, now) ? ROW_STOPPED : ROW_WAITING;
        row->age = max_i64(now - record->header.queued_at, 0);
        str_copy(row->remark, sizeof row->remark, record_wish(&record->header, record->gpus).text);
        builder->rows->waiting++;
    }
}

static void add_card(struct row_builder *builder, const struct gpu_state *card)
{
    const struct gpu_id *id = &card->device.id;
    struct row *row = add_row(builder, ROW_GPU, NO_ROW, hash_bytes(id, offsetof(struct gpu_id, index)));
    size_t index = row->index;
    builder->card = card;
    str_copy(row->name, sizeof row->name, gpu_label(id).text);
    set_command(builder, row, card->is_listed ? card->device.name : "(not listed by the driver)");
    row->used = gpu_state_used(card);
    row->limit = row->scale = id->size;
    row->reserved = card->reservations.reserved;
    row->held = card->reservations.held;
    update_history(row, history_get("", id, 0), 0);
    row->busy_percent = card->utilization < 0 ? NAN : (double)card->utilization;
    for (size_t i = 0; i < builder->scan->count; i++) {
        const struct found_quota *quota = builder->scan->quotas[i];
        const struct gpu_snapshot *gpu = usage_on_gpu(builder, quota);
        if (gpu && !(quota->parent && usage_on_gpu(builder, quota->parent)))
            add_quota(builder, quota, gpu, index);
    }
    const struct record_list *records = &builder->overview->records;
    for (const struct record *record = records->items; record < records->items + records->count; record++) {
        const struct record_gpu *gpu = overview_record_gpu(builder->overview, record, id);
        if (gpu)
            add_record(builder, record, gpu, index);
    }
    for (size_t i = 0; i < card->unmetered_count; i++) {
        row = add_listed_process(builder, ROW_UNMETERED, &card->unmetered[i], index);
        str_copy(row->remark, sizeof row->remark, card->unmetered[i].is_certain ? "unmetered" : "unmetered?");
        builder->rows->unmetered++;
    }
}

static bool has_used_a_gpu(const struct quota_snapshot *snapshot)
{
    for (size_t i = 0; i < snapshot->gpu_count; i++)
        if (gpu_was_used(&snapshot->gpus[i]))
            return true;
    return false;
}

bool rows_build(struct rows *rows, const struct overview *overview, bool with_ended)
{
    *rows = (struct rows){.gpus = overview->gpu_count};
    struct row_builder builder = {
        .rows = rows, .overview = overview, .scan = &overview->scan, .with_ended = with_ended};
    for (size_t i = 0; i < overview->gpu_count; i++)
        add_card(&builder, &overview->gpus[i]);
    size_t heading = NO_ROW;
    for (size_t i = 0; i < overview->scan.count; i++) {
        const struct found_quota *quota = overview->scan.quotas[i];
        rows->quotas += is_shown(&builder, quota);
        if (!is_shown(&builder, quota) || has_used_a_gpu(&quota->snapshot))
            continue;
        add_quota_row(&builder, quota, add_heading(&builder, &heading, "On no GPU"));
    }
    for (size_t i = 0; i < overview->records.count; i++) {
        const struct record *record = &overview->records.items[i];
        if (!overview_has_only_record(overview, record))
            continue;
        rows->quotas++;
        if (!record->header.gpu_count)
            add_record_row(&builder, record, add_heading(&builder, &heading, "On no GPU"));
    }
    add_waiters(&builder);
    history_prune();
    return !builder.has_failed;
}

void rows_free(struct rows *rows)
{
    for (size_t i = 0; i < rows->count; i++)
        free_command(&rows->items[i]);
    free(rows->items);
    free(rows->shown);
    *rows = (struct rows){0};
}

const struct row *row_root(const struct rows *rows, const struct row *row)
{
    while (row->parent != NO_ROW)
        row = &rows->items[row->parent];
    return row;
}

const char *row_state_word(const struct row *row)
{
    static const char *const words[] = {
        [ROW_STATELESS] = "",   [ROW_RUNNING] = "run",    [ROW_IDLE] = "idle",   [ROW_STOPPED] = "stop",
        [ROW_WAITING] = "wait", [ROW_SUSPENDED] = "susp", [ROW_WAKING] = "wake", [ROW_ENDED] = "ended"};
    return words[row->state];
}

const char *row_priority_note(const struct row *row)
{
    return row->priority > 0 ? "(high priority) " : row->priority < 0 ? "(low priority) " : "";
}
