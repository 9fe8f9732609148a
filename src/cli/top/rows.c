#include "cli/top/rows.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "node/proc.h"
#include "util/array.h"
#include "util/hash.h"
#include "util/math.h"

const char *const sort_names[SORT_KEYS] = {"memory", "fullness", "gpu", "refusals", "name"};

struct row_builder {
    struct rows *rows;
    const struct overview *overview;
    const struct scan *scan;
    const struct gpu_state *card;
    bool with_ended, has_failed;
    struct row spare; /* takes the writes after a failure */
};

/* The row is valid until the next one is added. */
static struct row *add_row(struct row_builder *builder, enum row_kind kind, size_t parent)
{
    struct rows *rows = builder->rows;
    struct row *row = builder->has_failed ? NULL : ARRAY_PUSH(rows->items, rows->count);
    builder->has_failed = !row;
    if (!row)
        return &builder->spare;
    *row = (struct row){.kind = kind, .parent = parent, .index = rows->count - 1, .user = UNKNOWN_USER};
    row->used = row->limit = row->peak = row->refusals = UINT64_MAX;
    row->busy_percent = row->share_percent = NAN;
    if (parent != NO_ROW) {
        row->depth = rows->items[parent].depth + 1;
        row->scale = rows->items[parent].scale;
    }
    return row;
}

static void update_history(struct row *row, struct history *history, uint64_t gpu_ns)
{
    if (row->used != UINT64_MAX)
        history_add_bytes(history, row->used);
    row->busy_percent = history_busy_percent(history, gpu_ns);
    row->history = history;
}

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

static struct row *add_quota_row(struct row_builder *builder, const struct found_quota *quota, size_t parent)
{
    const struct container *container = &quota->container;
    const struct limits *limits = &quota->snapshot.limits;
    struct row *row = add_row(builder, ROW_QUOTA, parent);
    if (!quota->is_container_quota)
        str_copy(row->name, sizeof row->name, quota->name.text);
    else if (*container->pod)
        str_format(row->name, sizeof row->name, "%s/%s", container->pod, container->name);
    else
        str_format(row->name, sizeof row->name, "container %.12s", container->name);
    str_format(row->note, sizeof row->note, "%s%s%s%s%s%s", quota->snapshot.active ? "" : "(ended) ",
               quota->snapshot.has_uncounted ? "(counting failed) " : "",
               limits->options[OPTION_MODE] == MODE_WARN ? "(only warns) " : "",
               *container->namespace ? "namespace " : "", container->namespace,
               *container->namespace ? "" : quota->snapshot.command);
    row->user = quota->snapshot.owner;
    return row;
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

static void add_process(struct row_builder *builder, const struct found_quota *quota,
                        const struct process_snapshot *process, size_t parent)
{
    struct row *row = add_row(builder, ROW_PROCESS, parent);
    str_format(row->name, sizeof row->name, process->pid ? "%d" : "(%d)",
               process->pid ? process->pid : process->id.pid);
    if (process->rank >= 0)
        str_format(row->name + strlen(row->name), sizeof "rank -2147483648 ", " rank %d", process->rank);
    str_copy(row->note, sizeof row->note, process->command);
    row->user = process->pid ? process_user(process->pid) : UNKNOWN_USER;
    row->used = process->used;
    row->peak = process->peak;
    row->refusals = process->refusals;
    uint64_t key = hash_bytes(&process->id, sizeof process->id) + process->slot_index;
    update_history(row, history_get(quota->snapshot.path, &builder->card->device.id, key), process->gpu_ns);
}

/* The driver lists held memory under no process, so it gets a row of its own among the quota's processes. */
static void add_held(struct row_builder *builder, uint64_t reserved, uint64_t used, uint64_t held,
                     size_t parent)
{
    uint64_t shortfall = reservation_shortfall(reserved, used, held);
    if (!reserved || builder->has_failed)
        return;
    uint32_t user = builder->rows->items[parent].user;
    struct row *row = add_row(builder, ROW_HELD, parent);
    str_copy(row->name, sizeof row->name, "held");
    str_format(row->note, sizeof row->note, "%s%s%sthe unused part of its %s reservation",
               shortfall ? "(" : "", shortfall ? size_text(shortfall).text : "", shortfall ? " short) " : "",
               size_text(reserved).text);
    row->user = user;
    row->used = held;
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
    uint32_t priority = quota->snapshot.limits.options[OPTION_PRIORITY];
    if (priority_or_normal(priority) != PRIORITY_NORMAL) {
        char note[sizeof row->note];
        str_format(note, sizeof note, "(%s priority) %s", priority_word(priority), row->note);
        str_copy(row->note, sizeof row->note, note);
    }
    if (gpu->driver_failures) {
        char note[sizeof row->note];
        str_format(note, sizeof note, "(%" PRIu64 " failed in the driver) %s", gpu->driver_failures,
                   row->note);
        str_copy(row->note, sizeof row->note, note);
    }
    row->scale = gpu->limit == NO_LIMIT ? row->scale : gpu->limit;
    row->share_percent = 100 * share_on_gpu(gpu);
    update_history(row, history_get(quota->snapshot.path, &gpu->id, 0), gpu->gpu_ns);

    bool is_inner[LEDGER_SLOTS] = {0};
    uint64_t held_inside = 0; /* which the inner quotas show */
    for (size_t i = 0; i < builder->scan->count; i++) {
        const struct found_quota *other = builder->scan->quotas[i];
        const struct gpu_snapshot *inner_gpu = other->parent == quota ? usage_on_gpu(builder, other) : NULL;
        if (inner_gpu) {
            add_quota(builder, other, inner_gpu, index);
            mark_inner_processes(gpu, other, inner_gpu, is_inner);
            held_inside += inner_gpu->held;
        }
    }
    for (size_t i = 0; i < gpu->process_count; i++)
        if (gpu->processes[i].alive && !is_inner[i])
            add_process(builder, quota, &gpu->processes[i], index);
    add_held(builder, gpu->reserved, gpu->used + held_inside, saturating_sub(gpu->held, held_inside), index);
}

static struct row *add_record_row(struct row_builder *builder, const struct record *record, size_t parent)
{
    struct row *row = add_row(builder, ROW_QUOTA, parent);
    str_copy(row->name, sizeof row->name, record->header.name);
    record_command(record, row->note, sizeof row->note);
    row->user = record->owner;
    return row;
}

/* A colleague's quota, whose ledger the caller cannot read. */
static void add_record(struct row_builder *builder, const struct record *record, const struct record_gpu *gpu,
                       size_t parent)
{
    const struct gpu_state *card = builder->card;
    size_t index = add_record_row(builder, record, parent)->index;
    uint64_t listed = 0;
    for (size_t i = 0; i < card->other_count; i++) {
        const struct unmetered_process *process = &card->unmetered[card->unmetered_count + i];
        if (!record_is_same_quota(record, process->record))
            continue;
        struct row *row = add_row(builder, ROW_PROCESS, index);
        str_format(row->name, sizeof row->name, "%d", process->pid);
        str_copy(row->note, sizeof row->note, process->command);
        row->user = process->user;
        row->used = process->bytes;
        row->scale = gpu->limit == NO_LIMIT ? row->scale : gpu->limit;
        listed += process->bytes == UINT64_MAX ? 0 : process->bytes;
    }
    if (builder->has_failed)
        return;
    bool gives_use = !(record->header.flags & RECORD_OF_PROCESS);
    struct row *row = &builder->rows->items[index];
    row->used = gives_use ? gpu->used : listed;
    row->peak = gives_use ? gpu->peak : UINT64_MAX;
    row->limit = gpu->limit;
    row->scale = gpu->limit == NO_LIMIT ? row->scale : gpu->limit;
    update_history(row, history_get("record", &gpu->id, record->header.quota), 0);
    row->busy_percent = NAN;
    add_held(builder, gpu->reserved, row->used, gives_use ? gpu->held : saturating_sub(gpu->reserved, listed),
             index);
}

static size_t add_heading(struct row_builder *builder, size_t *heading, const char *title)
{
    if (*heading == NO_ROW) {
        struct row *row = add_row(builder, ROW_HEADING, NO_ROW);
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
        char command[LEDGER_COMMAND];
        struct row *row = add_record_row(builder, record, add_heading(builder, &heading, "Waiting"));
        row->kind = ROW_WAITER;
        str_copy(command, sizeof command, row->note);
        str_format(row->note, sizeof row->note, "(%s%s for %s) %s",
                   record_is_stopped(&record->header, now) ? "stopped; " : "",
                   duration_text(now - record->header.queued_at).text,
                   record_wish(&record->header, record->gpus).text, command);
        builder->rows->waiting++;
    }
}

static void add_unmetered(struct row_builder *builder, const struct unmetered_process *process, size_t parent)
{
    struct row *row = add_row(builder, ROW_UNMETERED, parent);
    str_format(row->name, sizeof row->name, "%d unmetered%s", process->pid, process->is_certain ? "" : "?");
    str_copy(row->note, sizeof row->note, process->command);
    row->user = process->user;
    row->used = process->bytes;
    update_history(row, history_get("", &builder->card->device.id, (uint32_t)process->pid), 0);
    builder->rows->unmetered++;
}

static void add_card(struct row_builder *builder, const struct gpu_state *card)
{
    struct row *row = add_row(builder, ROW_GPU, NO_ROW);
    size_t index = row->index;
    builder->card = card;
    str_copy(row->name, sizeof row->name, gpu_label(&card->device.id).text);
    str_copy(row->note, sizeof row->note, card->is_listed ? card->device.name : "(not listed by the driver)");
    str_sanitize(row->note);
    row->used = gpu_state_used(card);
    row->limit = row->scale = card->device.id.size;
    update_history(row, history_get("", &card->device.id, 0), 0);
    row->busy_percent = card->utilization < 0 ? NAN : (double)card->utilization;
    for (size_t i = 0; i < builder->scan->count; i++) {
        const struct found_quota *quota = builder->scan->quotas[i];
        const struct gpu_snapshot *gpu = usage_on_gpu(builder, quota);
        if (gpu && !(quota->parent && usage_on_gpu(builder, quota->parent)))
            add_quota(builder, quota, gpu, index);
    }
    const struct record_list *records = &builder->overview->records;
    for (const struct record *record = records->items; record < records->items + records->count; record++) {
        const struct record_gpu *gpu = overview_record_gpu(builder->overview, record, &card->device.id);
        if (gpu)
            add_record(builder, record, gpu, index);
    }
    for (size_t i = 0; i < card->unmetered_count; i++)
        add_unmetered(builder, &card->unmetered[i], index);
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

static double weight(const struct row *row, enum sort_key key)
{
    double used = row->used == UINT64_MAX ? 0 : (double)row->used;
    if (key == SORT_FULLNESS)
        return row->scale ? used / (double)row->scale : 0;
    if (key == SORT_GPU)
        return isnan(row->busy_percent) ? -1 : row->busy_percent;
    if (key == SORT_REFUSALS)
        return row->refusals == UINT64_MAX ? -1 : (double)row->refusals;
    return key == SORT_MEMORY ? used : 0;
}

/* GPUs and waiters keep their order. */
static int compare_siblings(const struct row *a, const struct row *b, const struct sort_order *order)
{
    double a_weight = weight(a, order->key), b_weight = weight(b, order->key);
    int result = a_weight != b_weight ? (a_weight < b_weight ? 1 : -1) : strverscmp(a->name, b->name);
    if (a->parent == NO_ROW || a->kind == ROW_WAITER || result == 0)
        return (a->index > b->index) - (a->index < b->index);
    return order->is_reversed ? -result : result;
}

struct sorting {
    const struct row *items;
    struct sort_order order;
};

/* Two rows compare as those of their ancestors do that are siblings. */
static int compare_rows(const void *left, const void *right, void *context)
{
    const struct sorting *sorting = context;
    const struct row *a = *(const struct row *const *)left, *b = *(const struct row *const *)right;
    int by_depth = a->depth - b->depth;
    while (a->parent != b->parent) {
        if (a->depth >= b->depth)
            a = &sorting->items[a->parent];
        else
            b = &sorting->items[b->parent];
    }
    return a == b ? by_depth : compare_siblings(a, b, &sorting->order);
}

bool rows_sort(struct rows *rows, struct sort_order order)
{
    if (!rows->sorted && !(rows->sorted = calloc(rows->count + 1, sizeof(void *))))
        return false;
    for (size_t i = 0; i < rows->count; i++)
        rows->sorted[i] = &rows->items[i];
    qsort_r(rows->sorted, rows->count, sizeof(void *), compare_rows, &(struct sorting){rows->items, order});
    return true;
}

void rows_free(struct rows *rows)
{
    free(rows->items);
    free(rows->sorted);
    *rows = (struct rows){0};
}
