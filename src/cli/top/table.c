#include "cli/top/table.h"

#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <string.h>

#include "cli/output/text.h"
#include "cli/top/command.h"
#include "node/proc.h"
#include "util/math.h"

enum {
    WIDE = 200, /* from here on, sizes and times are written in full */
    BAR_MAX = 64,
    COMMAND_MIN = 24, /* notes that would leave less are not shown */
};

/* appears_at is the narrowest terminal that shows the column. */
static const struct {
    const char *title;
    int width, wide_width, appears_at;
    bool is_number;
} columns[COLUMN_COUNT] = {
    [COLUMN_NAME] = {"NAME", 9, 9, 0, false},         [COLUMN_PID] = {"PID", 3, 3, 110, true},
    [COLUMN_USER] = {"USER", 4, 4, 40, false},        [COLUMN_BAR] = {"MEMORY", 10, 16, 96, false},
    [COLUMN_USED] = {"USED", 5, 8, 0, true},          [COLUMN_LIMIT] = {"LIMIT", 5, 8, 0, true},
    [COLUMN_HELD] = {"HELD", 5, 8, 120, true},        [COLUMN_PEAK] = {"PEAK", 5, 8, 140, true},
    [COLUMN_REFUSED] = {"REFUSED", 7, 7, 48, true},   [COLUMN_BUSY] = {"GPU%", 4, 4, 76, true},
    [COLUMN_SHARE] = {"SHARE", 5, 5, 150, true},      [COLUMN_AGE] = {"AGE", 3, 7, 72, true},
    [COLUMN_IDLE] = {"IDLE", 4, 7, 66, true},         [COLUMN_STATE] = {"STATE", 5, 5, 60, false},
    [COLUMN_GRAPH] = {"HISTORY", 10, 16, 130, false},
};

/* Layout */

static const char *name_within(const struct row *row, int width)
{
    return *row->short_name && 2 * row->depth + text_width(row->name) > width ? row->short_name : row->name;
}

static void widen(int *width, int wanted, int most)
{
    *width = *width ? (int)max_i64(*width, min_i64(wanted, most)) : 0;
}

struct table table_lay_out(struct canvas *canvas, const struct rows *rows)
{
    int total = canvas->display.size.columns ? canvas->display.size.columns : INT_MAX;
    int name_max = total >= 80 ? 14 + (total - 80) / 6 : 12,
        user_max = total >= 80 ? 8 + (total - 80) / 12 : 6;
    struct table table = {canvas, rows, .is_wide = total >= WIDE};
    bool has_reservation = false;
    for (int column = 0; column < COLUMN_COUNT; column++)
        if (total >= columns[column].appears_at && (column != COLUMN_GRAPH || canvas->display.is_live))
            table.widths[column] = table.is_wide ? columns[column].wide_width : columns[column].width;
    for (const struct row *row = rows->items; row < rows->items + rows->count; row++) {
        widen(&table.widths[COLUMN_NAME], 2 * row->depth + text_width(name_within(row, name_max)), name_max);
        widen(&table.widths[COLUMN_USER], text_width(user_text(row->user).text), user_max);
        widen(&table.widths[COLUMN_PID], snprintf(NULL, 0, "%d", row->pid), INT_MAX);
        if (row->kind == ROW_GPU)
            table.gpu_name_width = (int)max_i64(table.gpu_name_width, text_width(row->name));
        has_reservation |= row->reserved != 0;
    }
    if (!has_reservation)
        table.widths[COLUMN_HELD] = 0;
    return table;
}

/* The cells of the columns from first to last, with the space after each. */
static int span(const struct table *table, enum column first, enum column last)
{
    int cells = 0;
    for (enum column column = first; column <= last; column++)
        cells += table->widths[column] ? table->widths[column] + 1 : 0;
    return cells;
}

/* Cells */

/* Takes exactly the cells, the last of them blank. Names in a series tend to differ at the end, so it is the
 * middle that is cut. */
static void put_text(struct canvas *canvas, const char *style, const char *text, int cells)
{
    int width = cells - 1, excess = text_width(text) - width;
    if (excess > 0 && width > 0) {
        int head = canvas_put_up_to(canvas, style, text, (width - 1) / 2), dropped = head + excess + 1;
        cells -= head + canvas_put(canvas, DIM, canvas_ellipsis(canvas));
        text += text_fit(text, &dropped);
        if (text_width(text) >= cells)
            text += text_fit(text, &(int){2}); /* the cut fell within a wide character */
    }
    canvas_skip(canvas, cells - canvas_put_up_to(canvas, style, text, cells - 1));
}

static void put_marked_cell(const struct table *table, enum column column, const char *style,
                            const char *text, const char *mark)
{
    int width = table->widths[column];
    if (!width)
        return;
    if (!columns[column].is_number) {
        put_text(table->canvas, style, text, width + 1);
        return;
    }
    text = (int)strlen(text) > width ? "big" : text; /* a truncated number would mislead */
    canvas_skip(table->canvas, width - (int)strlen(text));
    canvas_put(table->canvas, style, text);
    canvas_skip(table->canvas, 1 - canvas_put(table->canvas, CYAN, mark));
}

static void put_cell(const struct table *table, enum column column, const char *style, const char *text)
{
    put_marked_cell(table, column, style, text, "");
}

static struct short_text size_cell(const struct table *table, uint64_t bytes)
{
    struct short_text size = bytes == UINT64_MAX ? (struct short_text){""} : size_text(bytes);
    char *space = strchr(size.text, ' ');
    if (space && !table->is_wide) {
        space[0] = space[1];
        space[1] = '\0';
    }
    return size;
}

static struct short_text time_cell(const struct table *table, int64_t nanoseconds)
{
    static const struct {
        int64_t seconds;
        char letter;
    } units[] = {{INT64_C(7) * 86400, 'w'}, {86400, 'd'}, {3600, 'h'}, {60, 'm'}};
    struct short_text result = duration_text(nanoseconds);
    int64_t seconds = nanoseconds / SECOND;
    for (size_t i = seconds < INT64_C(100) * 86400; i < COUNT_OF(units) && !table->is_wide; i++)
        if (seconds >= units[i].seconds) {
            str_format(result.text, sizeof result.text, "%" PRId64 "%c", seconds / units[i].seconds,
                       units[i].letter);
            break;
        }
    return nanoseconds < 0 ? (struct short_text){"-"} : result;
}

static void put_percent(const struct table *table, enum column column, double percent)
{
    char text[16] = "";
    if (!isnan(percent))
        str_format(text, sizeof text, "%.0f%%", percent);
    put_cell(table, column, PLAIN, text);
}

/* Bars and graphs */

static double fullness(uint64_t bytes, uint64_t scale)
{
    return bytes == UINT64_MAX || !bytes ? 0 : bytes >= scale ? 1 : (double)bytes / (double)scale;
}

/* Scales the fraction to 0..count. Any fraction above 0 gives at least 1. */
static int steps(double fraction, int count)
{
    int rounded = (int)(fraction * count + 0.5);
    return rounded == 0 && fraction > 0 ? 1 : rounded;
}

static const char *colour_of(const struct row *row)
{
    double fraction = fullness(row->used, row->scale);
    return fraction >= 0.9 ? RED : fraction >= 0.75 || row->kind == ROW_UNMETERED ? YELLOW : GREEN;
}

static void put_repeated(struct canvas *canvas, const char *style, const char *unicode, const char *ascii,
                         int count)
{
    char text[4 * BAR_MAX] = "", *end = text;
    while (count-- > 0)
        end = stpcpy(end, canvas->display.has_unicode ? unicode : ascii);
    canvas_put(canvas, style, text);
}

/* A card's use includes the memory that is held for reservations, and a quota's does not. */
static void put_bar(struct canvas *canvas, const struct row *row, int cells)
{
    int width = row->used == UINT64_MAX || cells < 1 ? 0 : (int)min_i64(cells - 1, BAR_MAX - 1);
    uint64_t used = row->kind == ROW_GPU ? saturating_sub(row->used, row->held) : row->used;
    int filled = (int)min_i64(steps(fullness(used, row->scale), width), width);
    int taken = (int)min_i64(filled + steps(fullness(row->held, row->scale), width), width);
    put_repeated(canvas, colour_of(row), "\u25A0", "#", filled);
    put_repeated(canvas, CYAN, "\u25A1", "=", taken - filled);
    put_repeated(canvas, DIM, "\u00B7", ".", width - taken);
    canvas_skip(canvas, cells - width);
}

static void put_graph(const struct table *table, const struct row *row)
{
    static const char *const blocks[] = {" ",      "\u2581", "\u2582", "\u2583", "\u2584",
                                         "\u2585", "\u2586", "\u2587", "\u2588"};
    static const char *const signs[] = {" ", "_", ".", ":", "-", "=", "+", "*", "#"};
    char text[4 * HISTORY_LENGTH] = "", *end = text;
    for (int age = table->widths[COLUMN_GRAPH] - 1; row->history && age >= 0; age--) {
        int level =
            (size_t)age < row->history->count ? steps(fullness(row->history->bytes[age], row->scale), 8) : 0;
        end = stpcpy(end, (table->canvas->display.has_unicode ? blocks : signs)[level]);
    }
    put_cell(table, COLUMN_GRAPH, colour_of(row), text);
}

/* Rows */

void table_put_titles(const struct table *table)
{
    for (int column = 0; column < COLUMN_COUNT; column++)
        put_cell(table, column, BOLD, columns[column].title);
    canvas_put(table->canvas, BOLD, "COMMAND");
}

static void put_identity(const struct table *table, const struct row *row)
{
    struct canvas *canvas = table->canvas;
    int width = table->widths[COLUMN_NAME], indent = (int)min_i64(INT64_C(2) * row->depth, width / 2);
    bool is_process = row->kind == ROW_PROCESS || row->kind == ROW_UNMETERED;
    if (row->kind == ROW_GPU &&
        !table->widths[COLUMN_BAR]) { /* its bar takes the room that it does not need */
        int cells = span(table, COLUMN_NAME, COLUMN_USER),
            name = (int)min_i64(table->gpu_name_width + 1, cells);
        put_text(canvas, BOLD, row->name, name);
        put_bar(canvas, row, cells - name);
        return;
    }
    canvas_skip(canvas, indent);
    put_text(canvas,
             row->kind == ROW_UNMETERED ? YELLOW
             : is_process               ? PLAIN
                                        : BOLD,
             name_within(row, width), width - indent + 1);
    put_cell(table, COLUMN_PID, PLAIN, row->pid && !is_process ? number_text(row->pid).text : "");
    put_cell(table, COLUMN_USER, PLAIN, row->user == UNKNOWN_USER ? "" : user_text(row->user).text);
}

static void put_remark(const struct table *table, const struct row *row, enum column first)
{
    int cells = span(table, first, COLUMN_SHARE);
    canvas_skip(table->canvas,
                cells - canvas_put_up_to(table->canvas, row->kind == ROW_WAITER ? CYAN : YELLOW, row->remark,
                                         cells - 1));
}

static void put_figures(const struct table *table, const struct row *row)
{
    char refusals[24] = "";
    if (row->kind == ROW_WAITER) {
        put_remark(table, row, COLUMN_BAR);
        return;
    }
    put_bar(table->canvas, row, span(table, COLUMN_BAR, COLUMN_BAR));
    put_cell(table, COLUMN_USED, table->widths[COLUMN_BAR] ? PLAIN : colour_of(row),
             size_cell(table, row->used).text);
    if (*row->remark) {
        put_remark(table, row, COLUMN_LIMIT);
        return;
    }
    bool is_marked = row->reserved && row->kind == ROW_QUOTA && !table->widths[COLUMN_HELD];
    put_marked_cell(table, COLUMN_LIMIT, PLAIN, size_cell(table, row->limit).text, is_marked ? "*" : "");
    put_cell(table, COLUMN_HELD, CYAN, row->reserved ? size_cell(table, row->held).text : "");
    put_cell(table, COLUMN_PEAK, PLAIN, size_cell(table, row->peak).text);
    if (row->refusals != UINT64_MAX)
        str_format(refusals, sizeof refusals, "%" PRIu64, row->refusals);
    put_cell(table, COLUMN_REFUSED, row->refusals ? RED : DIM,
             row->refusals == UINT64_MAX && row->kind != ROW_GPU ? "-" : refusals);
    put_percent(table, COLUMN_BUSY, row->busy_percent);
    put_percent(table, COLUMN_SHARE, row->share_percent);
}

static void put_state(const struct table *table, const struct row *row)
{
    static const char *const arrows[] = {"\u2193", "", "\u2191"}, *const signs[] = {"-", "", "+"};
    char state[16];
    const char *style = row->state == ROW_IDLE || row->state == ROW_STOPPED       ? YELLOW
                        : row->state == ROW_SUSPENDED || row->state == ROW_WAKING ? CYAN
                                                                                  : PLAIN;
    str_format(state, sizeof state, "%s%s", row_state_word(row),
               row->state == ROW_ENDED || !table->canvas->display.is_live
                   ? ""
                   : (table->canvas->display.has_unicode ? arrows : signs)[row->priority + 1]);
    put_cell(table, COLUMN_AGE, PLAIN, time_cell(table, row->age).text);
    put_cell(table, COLUMN_IDLE, row->state == ROW_IDLE ? YELLOW : DIM, time_cell(table, row->idle).text);
    put_cell(table, COLUMN_STATE, style, state);
    put_graph(table, row);
}

static void put_card_description(const struct table *table, const struct row *row)
{
    if (table->widths[COLUMN_HELD] || table->widths[COLUMN_GRAPH] || table->is_wide) {
        canvas_skip(table->canvas, span(table, COLUMN_AGE, COLUMN_STATE));
        put_graph(table, row);
    } else {
        canvas_skip(table->canvas, 1);
    }
    if (row->held && !table->widths[COLUMN_HELD]) {
        canvas_put(table->canvas, CYAN, size_cell(table, row->held).text);
        canvas_put(table->canvas, CYAN, " held  ");
    }
    canvas_put(table->canvas, DIM, row->command);
}

static const char *peer_command(const void *rows, size_t own, size_t index)
{
    const struct row *row = (const struct row *)rows + own, *other = (const struct row *)rows + index;
    return other->program == row->program && other->user == row->user && other->depth == row->depth &&
                   other->kind == row->kind
               ? other->command
               : NULL;
}

void put_row_command(struct canvas *canvas, const char *style, const struct rows *rows, const struct row *row)
{
    command_put(canvas, style, row->command, (struct command_list){rows->items, rows->count, peer_command},
                row->index);
}

static void put_command(const struct table *table, const struct row *row)
{
    struct canvas *canvas = table->canvas;
    if (!canvas->display.is_live) /* in place of the state's sign, which needs the help */
        canvas_put(canvas, DIM, row_priority_note(row));
    if (canvas->room - text_width(row->notes) >= min_i64(text_width(row->command), COMMAND_MIN))
        canvas_put(canvas, row->has_trouble ? RED : DIM, row->notes);
    else if (row->has_trouble)
        canvas_put(canvas, RED, "! ");
    put_row_command(canvas, PLAIN, table->rows, row);
}

void table_put_row(const struct table *table, const struct row *row)
{
    if (row->kind == ROW_HEADING) {
        canvas_put(table->canvas, BOLD, row->name);
        return;
    }
    put_identity(table, row);
    put_figures(table, row);
    if (row->kind == ROW_GPU) {
        put_card_description(table, row);
    } else {
        put_state(table, row);
        put_command(table, row);
    }
}
