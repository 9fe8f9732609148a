#include "cli/top/screen.h"

#include <inttypes.h>
#include <string.h>
#include <time.h>

#include "cli/top/command.h"
#include "cli/top/table.h"
#include "node/proc.h"
#include "util/math.h"

enum {
    DETAILS_FROM = 12, /* the lowest terminal that shows them */
    TEXT_MAX = 512,
};

const struct row *screen_selection(struct screen *screen, const struct rows *rows)
{
    for (size_t i = 0; screen->selection && i < rows->shown_count; i++)
        if (rows->shown[i]->key == screen->selection)
            return rows->shown[screen->position = i];
    return NULL;
}

void screen_describe(const struct rows *rows, const struct row *row, char *text, size_t size)
{
    const struct row *root = row_root(rows, row);
    str_format(text, size, "%s %s%s", row->name, row->notes, row_priority_note(row));
    text[strlen(text) - 1] = '\0';
    if (row->pid && (row->kind == ROW_QUOTA || row->kind == ROW_WAITER))
        str_append(text, size, ", PID %d", row->pid);
    if (row->user != UNKNOWN_USER)
        str_append(text, size, ", %s", user_text(row->user).text);
    if (root != row && root->kind == ROW_GPU)
        str_append(text, size, ", %s", root->name);
    if (*row->remark)
        str_append(text, size, ", %s%s", row->kind == ROW_WAITER ? "waits for " : "", row->remark);
    if (row->kind == ROW_GPU && row->used != UINT64_MAX)
        str_append(text, size, ", %s free", size_text(saturating_sub(row->limit, row->used)).text);
    if (row->peak != UINT64_MAX)
        str_append(text, size, ", peak %s", size_text(row->peak).text);
    if (row->reserved)
        str_append(text, size, ", %s reserved, %s held", size_text(row->reserved).text,
                   size_text(row->held).text);
    if (row->share_percent > 0)
        str_append(text, size, ", compute %g%%", row->share_percent);
    if (row->suspends.count)
        str_append(text, size, ", %" PRIu64 " suspend%s (last %.1f s)", row->suspends.count,
                   row->suspends.count == 1 ? "" : "s", (double)row->suspends.last_ns / SECOND);
    if (row->wakes.count)
        str_append(text, size, ", %" PRIu64 " wake%s (last %.1f s)", row->wakes.count,
                   row->wakes.count == 1 ? "" : "s", (double)row->wakes.last_ns / SECOND);
}

/* The head */

static void put_warning(struct canvas *canvas, const char *text)
{
    if (*text && canvas_start_line(canvas)) {
        canvas_put(canvas, YELLOW, "warning: ");
        canvas_put(canvas, YELLOW, text);
    }
}

/* A live screen spends one line on them all. */
static void put_overcommitted(struct canvas *canvas, const struct overview *overview)
{
    char message[OVERCOMMIT_TEXT_MAX], list[TEXT_MAX] = "the limits add up to more than the size of";
    size_t count = 0;
    for (const struct gpu_state *gpu = overview->gpus; gpu < overview->gpus + overview->gpu_count; gpu++) {
        if (!gpu_state_is_overcommitted(gpu, message))
            continue;
        str_append(list, sizeof list, "%s %s", count ? "," : "",
                   gpu_label(&gpu->device.id).text + (count ? strlen("GPU ") : 0));
        count++;
        if (!canvas->display.is_live)
            put_warning(canvas, message);
    }
    if (count && canvas->display.is_live)
        put_warning(canvas, count == 1 ? message : list);
}

static void put_summary(struct canvas *canvas, const struct overview *overview, const struct rows *rows)
{
    char text[TEXT_MAX], clock[16] = "";
    struct tm now;
    if (localtime_r(&(time_t){time(NULL)}, &now))
        strftime(clock, sizeof clock, "%H:%M:%S", &now);
    str_format(text, sizeof text, "  %s  %zu GPU%s, %zu quota%s, %zu unmetered", clock, rows->gpus,
               rows->gpus == 1 ? "" : "s", rows->quotas, rows->quotas == 1 ? "" : "s", rows->unmetered);
    if (rows->waiting)
        str_append(text, sizeof text, ", %zu waiting", rows->waiting);
    canvas_start_line(canvas);
    canvas_put(canvas, BOLD, "gpuquota top");
    canvas_put(canvas, PLAIN, text);
    put_overcommitted(canvas, overview);
    put_warning(canvas, overview->driver_error.text);
    put_warning(canvas, overview->scan.warning.text);
}

/* Text of several lines */

/* Writes the lines from `first` on, for as long as the canvas has fewer than `end`. Returns how many there
 * are in all. */
static size_t put_wrapped(struct canvas *canvas, const char *style, const char *text, size_t first, int end)
{
    size_t count = 0;
    for (int indent = 0, columns = canvas->display.size.columns; *text; count++) {
        char line[COMMAND_MAX];
        size_t length = strcspn(text, "\n");
        str_format(line, sizeof line, "%.*s", (int)length, text);
        size_t bytes = text_fit(line, &(int){(int)max_i64(columns - indent, 2)});
        const char *space = bytes < length ? memrchr(line, ' ', bytes + 1) : NULL;
        bytes = space && (size_t)(space - line) > bytes / 2 ? (size_t)(space - line) : bytes;
        line[bytes] = '\0';
        if (count >= first && canvas->lines < end && canvas_start_line(canvas)) {
            canvas_skip(canvas, indent);
            canvas_put(canvas, style, line);
        }
        indent = bytes < length && columns > 8 ? 2 : 0;
        text += bytes + (text[bytes] == '\n' || text[bytes] == ' ');
    }
    return count;
}

/* The position comes last, at the right edge, and takes the place of keys if need be. */
static void put_footer(struct canvas *canvas, const char *keys, size_t first, size_t shown, size_t count)
{
    char range[80] = "";
    if (shown < count)
        str_format(range, sizeof range, " %zu-%zu of %zu ", first + 1, first + shown, count);
    canvas_clear_lines(canvas, canvas->display.size.rows - 1);
    if (!canvas_start_line(canvas))
        return;
    if (canvas->display.has_colour)
        canvas_highlight_line(canvas);
    canvas_put_up_to(canvas, PLAIN, keys, (int)max_i64(canvas->room - text_width(range), canvas->room / 2));
    canvas_skip(canvas, canvas->room - text_width(range));
    canvas_put(canvas, PLAIN, range);
    canvas_start_line(canvas); /* ends the highlight */
}

static void put_page(struct canvas *canvas, struct screen *screen)
{
    int height = canvas->display.size.rows - 1;
    size_t count = put_wrapped(canvas, PLAIN, screen->page, 0, 0), shown = min_u64(count, (size_t)height);
    screen->first_line = min_u64(screen->first_line, count - shown);
    put_wrapped(canvas, PLAIN, screen->page, screen->first_line, height);
    put_footer(canvas, shown < count ? " q back  arrows scroll" : " q back", screen->first_line, shown,
               count);
}

/* The list */

/* Once the list is scrolled, its first line names the GPU of the rows below, so the selection stays off it.
 */
static void scroll_to_selection(struct screen *screen, const struct row *selected, size_t shown, size_t count)
{
    if (selected && shown) {
        size_t above = selected->depth > 0 && shown > 1;
        screen->first_row = max_u64(screen->first_row, saturating_sub(screen->position + 1, shown));
        screen->first_row = min_u64(screen->first_row, screen->position - above);
    }
    screen->first_row = min_u64(screen->first_row, count - shown);
}

static void put_rows(const struct table *table, size_t first, size_t shown, const struct row *selected)
{
    const struct rows *rows = table->rows;
    for (size_t i = 0; i < shown && canvas_start_line(table->canvas); i++) {
        const struct row *row = rows->shown[first + i];
        if (i == 0 && shown > 1 && rows->shown[first + 1]->depth > 0)
            row = row_root(rows, row);
        if (row == selected)
            canvas_highlight_line(table->canvas);
        table_put_row(table, row);
    }
}

static void put_details(struct canvas *canvas, const struct rows *rows, const struct row *row)
{
    char text[TEXT_MAX];
    screen_describe(rows, row, text, sizeof text);
    canvas_start_line(canvas);
    canvas_put(canvas, CYAN, text);
    canvas_start_line(canvas);
    put_row_command(canvas, CYAN, rows, row);
}

static void describe_keys(const struct screen *screen, char *text, size_t size)
{
    if (screen->mode == SCREEN_FILTER)
        str_format(text, size, " Filter: %s_   Enter keeps it, Esc clears it", screen->filter);
    else if (screen->mode == SCREEN_CONFIRM && screen->question != QUESTION_KILL)
        str_format(text, size, " y %s it; any other key cancels",
                   screen->question == QUESTION_RESUME ? "resumes" : "suspends");
    else if (screen->mode == SCREEN_CONFIRM)
        str_copy(text, size, " y sends TERM, 2 INT, 9 KILL; any other key cancels");
    else
        str_format(text, size, " q quit  ? help  / filter%s%s  e explain  K kill  z suspend  s sort: %s%s%s",
                   *screen->filter ? ": " : "", screen->filter, sort_names[screen->order.key],
                   screen->order.is_reversed ? ", reversed" : "", screen->with_ended ? "  a ended: on" : "");
}

static void put_live_list(const struct table *table, struct screen *screen)
{
    struct canvas *canvas = table->canvas;
    const struct rows *rows = table->rows;
    const struct row *selected = screen_selection(screen, rows);
    int height = canvas->display.size.rows;
    bool has_details = selected && selected->kind != ROW_HEADING && height >= DETAILS_FROM;
    int end = height - 1 - 2 * has_details - (int)put_wrapped(canvas, PLAIN, screen->message, 0, 0);
    size_t shown = min_u64(rows->shown_count, (size_t)max_i64(end - canvas->lines, 0));
    scroll_to_selection(screen, selected, shown, rows->shown_count);
    put_rows(table, screen->first_row, shown, selected);
    if (!rows->shown_count && *screen->filter)
        put_wrapped(canvas, DIM, "Nothing matches the filter.", 0, end);
    canvas_clear_lines(canvas, end);
    if (has_details)
        put_details(canvas, rows, selected);
    put_wrapped(canvas, BOLD YELLOW, screen->message, 0, height - 1);
    char keys[TEXT_MAX];
    describe_keys(screen, keys, sizeof keys);
    put_footer(canvas, keys, screen->first_row, shown, rows->shown_count);
}

void screen_draw(FILE *out, struct screen *screen, const struct overview *overview, const struct rows *rows)
{
    struct canvas canvas = {.out = out, .display = screen->display};
    if (screen->mode == SCREEN_PAGE) {
        put_page(&canvas, screen);
        return;
    }
    struct table table = table_lay_out(&canvas, rows);
    put_summary(&canvas, overview, rows);
    canvas_start_line(&canvas);
    table_put_titles(&table);
    if (screen->display.is_live) {
        put_live_list(&table, screen);
    } else {
        put_rows(&table, 0, rows->shown_count, NULL);
        fputc('\n', out);
    }
}
