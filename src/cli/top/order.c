#include "cli/top/order.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "node/proc.h"

const char *const sort_names[SORT_KEYS] = {"memory", "fullness", "gpu", "refusals", "name", "idle", "age"};

static double weight(const struct row *row, enum sort_key key)
{
    double used = row->used == UINT64_MAX ? 0 : (double)row->used;
    if (key == SORT_FULLNESS)
        return row->scale ? used / (double)row->scale : 0;
    if (key == SORT_GPU)
        return isnan(row->busy_percent) ? -1 : row->busy_percent;
    if (key == SORT_REFUSALS)
        return row->refusals == UINT64_MAX ? -1 : (double)row->refusals;
    if (key == SORT_IDLE || key == SORT_AGE)
        return (double)(key == SORT_IDLE ? row->idle : row->age);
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

bool row_matches(const struct row *row, const char *filter)
{
    char pid[16] = "";
    if (row->pid)
        str_format(pid, sizeof pid, "%d", row->pid);
    struct short_text user = row->user == UNKNOWN_USER ? (struct short_text){""} : user_text(row->user);
    const char *fields[] = {row->name,           pid,
                            user.text,           row->remark,
                            row->notes,          row_priority_note(row),
                            row_state_word(row), row->kind == ROW_GPU ? "" : row->command};
    for (size_t i = 0; i < COUNT_OF(fields); i++)
        if (strcasestr(fields[i], filter))
            return true;
    return false;
}

static void list_matches(struct rows *rows, const char *filter)
{
    const struct row *match = NULL; /* the outermost one that the present row is under */
    for (const struct row *row = rows->items; row < rows->items + rows->count; row++) {
        if (!match || row->depth <= match->depth)
            match = row_matches(row, filter) ? row : NULL;
        for (size_t i = match ? row->index : NO_ROW; i != NO_ROW && !rows->shown[i];
             i = rows->items[i].parent)
            rows->shown[i] = &rows->items[i];
    }
    for (size_t i = 0; i < rows->count; i++)
        if (rows->shown[i])
            rows->shown[rows->shown_count++] = rows->shown[i];
}

bool rows_arrange(struct rows *rows, struct sort_order order, const char *filter)
{
    free(rows->shown);
    rows->shown_count = 0;
    if (!(rows->shown = calloc(rows->count + 1, sizeof(void *))))
        return false;
    list_matches(rows, filter);
    qsort_r(rows->shown, rows->shown_count, sizeof(void *), compare_rows,
            &(struct sorting){rows->items, order});
    return true;
}
