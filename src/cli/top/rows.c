#include "cli/top/rows.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "node/proc.h"
#include "node/tree.h"

const char *const sort_names[SORT_KEYS] = {"memory", "fullness", "gpu", "refusals", "name"};

struct builder {
    struct rows *rows;
    const struct findings *findings;
    const struct card_state *card;
    bool with_ended, has_failed;
    struct row spare; /* takes the writes after a failure */
};

/* The row is valid until the next one is added. */
static struct row *add_row(struct builder *builder, enum row_kind kind, size_t parent)
{
    struct rows *rows = builder->rows;
    if (rows->count == rows->room && !builder->has_failed) {
        struct row *items = realloc(rows->items, (2 * rows->room + 16) * sizeof *items);
        builder->has_failed = !items;
        if (items) {
            rows->items = items;
            rows->room = 2 * rows->room + 16;
        }
    }
    if (builder->has_failed)
        return &builder->spare;
    struct row *row = &rows->items[rows->count];
    *row = (struct row){.kind = kind, .parent = parent, .place = rows->count++, .user = UNKNOWN_USER};
    row->used = row->limit = row->peak = row->refusals = UINT64_MAX;
    row->busy_percent = row->share_percent = NAN;
    if (parent != NO_ROW) {
        row->depth = rows->items[parent].depth + 1;
        row->scale = rows->items[parent].scale;
    }
    return row;
}

static void follow(struct row *row, struct trend *trend, uint64_t gpu_ns)
{
    if (row->used != UINT64_MAX)
        trend_add_bytes(trend, row->used);
    row->busy_percent = trend_busy_percent(trend, gpu_ns);
    row->trend = trend;
}

static bool is_shown(const struct builder *builder, const struct found_quota *quota)
{
    return quota->view.active || builder->with_ended;
}

/* What the quota has on the card at hand, if it belongs under it. */
static const struct gpu_snapshot *share_of_card(const struct builder *builder,
                                                const struct found_quota *quota)
{
    const struct gpu_snapshot *gpu =
        is_shown(builder, quota) ? quota_on_gpu(quota, &builder->card->card.id) : NULL;
    return gpu && gpu_was_used(gpu) ? gpu : NULL;
}

static struct row *add_quota_row(struct builder *builder, const struct found_quota *quota, size_t parent)
{
    const struct container *container = &quota->container;
    const struct limits *limits = &quota->view.limits;
    struct row *row = add_row(builder, ROW_QUOTA, parent);
    if (!quota->is_containers_own)
        str_copy(row->name, sizeof row->name, quota->name.text);
    else if (*container->pod)
        str_format(row->name, sizeof row->name, "%s/%s", container->pod, container->name);
    else
        str_format(row->name, sizeof row->name, "container %.12s", container->name);
    str_format(row->note, sizeof row->note, "%s%s%s%s%s", quota->view.active ? "" : "(ended) ",
               limits->options[OPTION_MODE] == MODE_WARN ? "(only warns) " : "",
               *container->namespace ? "namespace " : "", container->namespace,
               *container->namespace ? "" : quota->view.command);
    row->user = quota->view.owner;
    return row;
}

/* A process is in every enclosing quota too, and is shown in the innermost. Only the owner of that one can
 * take it off the outer list. */
static void mark_inner_processes(const struct gpu_snapshot *outer, const struct found_quota *inner,
                                 const struct gpu_snapshot *gpu, bool is_inner[LEDGER_SLOTS])
{
    for (size_t i = 0; i < outer->process_count; i++) {
        const struct process_id *id = &outer->processes[i].id;
        if (!outer->processes[i].alive || (id->uid != inner->view.owner && !inner->container.key))
            continue;
        for (size_t j = 0; j < gpu->process_count && !is_inner[i]; j++)
            is_inner[i] = gpu->processes[j].alive && memcmp(id, &gpu->processes[j].id, sizeof *id) == 0;
    }
}

static void add_process(struct builder *builder, const struct found_quota *quota,
                        const struct process_snapshot *process, size_t parent)
{
    struct row *row = add_row(builder, ROW_PROCESS, parent);
    str_format(row->name, sizeof row->name, process->pid ? "%d" : "(%d)",
               process->pid ? process->pid : process->id.pid);
    if (process->rank >= 0)
        str_format(row->name + strlen(row->name), sizeof "rank -2147483648 ", " rank %d", process->rank);
    str_copy(row->note, sizeof row->note, process->command);
    row->user = process->pid ? neighbour_user(process->pid) : UNKNOWN_USER;
    row->used = process->used;
    row->peak = process->peak;
    row->refusals = process->refusals;
    uint64_t key = hash_bytes(&process->id, sizeof process->id) + process->slot_index;
    follow(row, trend_of(quota->view.path, &builder->card->card.id, key), process->gpu_ns);
}

/* The recursion is as deep as the nesting, which is bounded. */
static void add_quota(struct builder *builder, const struct found_quota *quota,
                      const struct gpu_snapshot *gpu, size_t parent)
{
    struct row *row = add_quota_row(builder, quota, parent);
    size_t place = row->place;
    row->used = gpu->used;
    row->limit = gpu->limit;
    row->peak = gpu->peak;
    row->refusals = gpu->refusals;
    row->scale = gpu->limit == NO_LIMIT ? row->scale : gpu->limit;
    row->share_percent = 100 * share_on_gpu(gpu);
    follow(row, trend_of(quota->view.path, &gpu->id, 0), gpu->gpu_ns);

    bool is_inner[LEDGER_SLOTS] = {0};
    for (size_t i = 0; i < builder->findings->count; i++) {
        const struct found_quota *other = builder->findings->quotas[i];
        const struct gpu_snapshot *others = other->parent == quota ? share_of_card(builder, other) : NULL;
        if (others) {
            add_quota(builder, other, others, place);
            mark_inner_processes(gpu, other, others, is_inner);
        }
    }
    for (size_t i = 0; i < gpu->process_count; i++)
        if (gpu->processes[i].alive && !is_inner[i])
            add_process(builder, quota, &gpu->processes[i], place);
}

static void add_unmetered(struct builder *builder, const struct gpu_process *process, size_t parent)
{
    struct row *row = add_row(builder, ROW_UNMETERED, parent);
    str_format(row->name, sizeof row->name, "%d unmetered%s", process->pid, process->is_certain ? "" : "?");
    str_copy(row->note, sizeof row->note, process->command);
    row->user = process->user;
    row->used = process->bytes;
    follow(row, trend_of("", &builder->card->card.id, (uint32_t)process->pid), 0);
    builder->rows->unmetered++;
}

static void add_card(struct builder *builder, const struct card_state *card)
{
    struct row *row = add_row(builder, ROW_CARD, NO_ROW);
    size_t place = row->place;
    builder->card = card;
    str_copy(row->name, sizeof row->name, gpu_label(&card->card.id).text);
    str_copy(row->note, sizeof row->note, card->is_listed ? card->card.name : "(not listed by the driver)");
    str_sanitize(row->note);
    row->used = card_used(card);
    row->limit = row->scale = card->card.id.size;
    follow(row, trend_of("", &card->card.id, 0), 0);
    row->busy_percent = card->utilization < 0 ? NAN : (double)card->utilization;
    for (size_t i = 0; i < builder->findings->count; i++) {
        const struct found_quota *quota = builder->findings->quotas[i];
        const struct gpu_snapshot *gpu = share_of_card(builder, quota);
        if (gpu && !(quota->parent && share_of_card(builder, quota->parent)))
            add_quota(builder, quota, gpu, place);
    }
    for (size_t i = 0; i < card->unmetered_count; i++)
        add_unmetered(builder, &card->unmetered[i], place);
}

static bool has_used_a_gpu(const struct quota_snapshot *view)
{
    for (size_t i = 0; i < view->gpu_count; i++)
        if (gpu_was_used(&view->gpus[i]))
            return true;
    return false;
}

bool rows_build(struct rows *rows, const struct overview *overview, bool with_ended)
{
    *rows = (struct rows){.cards = overview->card_count};
    struct builder builder = {.rows = rows, .findings = &overview->findings, .with_ended = with_ended};
    for (size_t i = 0; i < overview->card_count; i++)
        add_card(&builder, &overview->cards[i]);
    size_t heading = NO_ROW;
    for (size_t i = 0; i < overview->findings.count; i++) {
        const struct found_quota *quota = overview->findings.quotas[i];
        rows->quotas += is_shown(&builder, quota);
        if (!is_shown(&builder, quota) || has_used_a_gpu(&quota->view))
            continue;
        if (heading == NO_ROW) {
            struct row *row = add_row(&builder, ROW_HEADING, NO_ROW);
            str_copy(row->name, sizeof row->name, "On no GPU");
            heading = row->place;
        }
        add_quota_row(&builder, quota, heading);
    }
    trends_end_round();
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

/* Cards keep their order. */
static int compare_siblings(const struct row *a, const struct row *b, const struct order *order)
{
    double a_weight = weight(a, order->key), b_weight = weight(b, order->key);
    int result = a_weight != b_weight ? (a_weight < b_weight ? 1 : -1) : strverscmp(a->name, b->name);
    if (a->parent == NO_ROW || result == 0)
        return (a->place > b->place) - (a->place < b->place);
    return order->is_reversed ? -result : result;
}

struct sorting {
    const struct row *items;
    struct order order;
};

/* Two rows compare as their ancestors do, where those are siblings. */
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

bool rows_sort(struct rows *rows, struct order order)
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
