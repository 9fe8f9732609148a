#include "cli/top/screen.h"

#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <string.h>
#include <time.h>
#include <wchar.h>

#include "node/proc.h"
#include "util/math.h"

#define PLAIN ""
#define BOLD "\033[1m"
#define DIM "\033[2m"
#define INVERSE "\033[7m"
#define RED "\033[31m"
#define GREEN "\033[32m"
#define YELLOW "\033[33m"
#define CYAN "\033[36m"

enum {
    WARNINGS_SHOWN = 3, /* on a live screen */
    COMMAND_WIDTH_MIN = 16
};

enum column {
    NAME,
    USER,
    BAR,
    USED,
    LIMIT,
    PEAK,
    BUSY,
    SHARE,
    REFUSED,
    HISTORY,
    COLUMNS
};

/* appears_at is the narrowest terminal that shows the column. */
static const struct {
    const char *title;
    int width, appears_at;
    bool is_number;
} columns[COLUMNS] = {
    [NAME] = {"NAME", 12, 0, false},      [USER] = {"USER", 8, 96, false},
    [BAR] = {"MEMORY", 10, 44, false},    [USED] = {"USED", 8, 0, true},
    [LIMIT] = {"LIMIT", 8, 0, true},      [PEAK] = {"PEAK", 8, 108, true},
    [BUSY] = {"GPU%", 4, 56, true},       [SHARE] = {"SHARE", 5, 120, true},
    [REFUSED] = {"REFUSED", 7, 88, true}, [HISTORY] = {"HISTORY", 10, 68, false},
};

struct cursor {
    FILE *out;
    const struct screen *screen;
    int widths[COLUMNS]; /* 0 for one that is left out */
    int room;            /* left on this line */
    int spaces;          /* held back until more text follows, so that no line ends in spaces */
    int lines;
};

static int smaller(int a, int b)
{
    return a < b ? a : b;
}

/* The text is valid UTF-8. A locale that cannot decode it is taken to give each character one cell. */
static int character_width(const char *text, size_t *length)
{
    wchar_t wide;
    for (*length = 1; (text[*length] & 0xC0) == 0x80;)
        ++*length;
    int width = mbrtowc(&wide, text, *length, &(mbstate_t){0}) == *length ? wcwidth(wide) : 1;
    return width < 0 ? 1 : width;
}

/* Returns how many bytes fit into the cells, and sets *cells to the number that they take. */
static size_t fitting_bytes(const char *text, int *cells)
{
    size_t bytes = 0, length;
    int taken = 0;
    for (int width; text[bytes] && taken + (width = character_width(text + bytes, &length)) <= *cells;
         bytes += length)
        taken += width;
    *cells = taken;
    return bytes;
}

static void skip(struct cursor *cursor, int cells)
{
    cells = smaller(cells, cursor->room);
    cursor->spaces += cells;
    cursor->room -= cells;
}

/* Returns the cells taken. */
static int put_up_to(struct cursor *cursor, const char *style, const char *text, int max)
{
    char safe[1024];
    str_copy(safe, sizeof safe, text);
    str_sanitize(safe); /* a cut may have split a character */
    int cells = smaller(max, cursor->room);
    size_t bytes = fitting_bytes(safe, &cells);
    if (bytes == 0)
        return 0;
    bool is_styled = *style && cursor->screen->has_colour;
    fprintf(cursor->out, "%*s%s%.*s%s", cursor->spaces, "", is_styled ? style : "", (int)bytes, safe,
            is_styled ? "\033[0m" : "");
    cursor->spaces = 0;
    cursor->room -= cells;
    return cells;
}

static void put(struct cursor *cursor, const char *style, const char *text)
{
    put_up_to(cursor, style, text, INT_MAX);
}

static bool start_line(struct cursor *cursor)
{
    const struct screen *screen = cursor->screen;
    if (screen->is_live && cursor->lines == screen->size.rows) {
        cursor->room = 0;
        return false;
    }
    cursor->lines++;
    if (screen->is_live)
        fprintf(cursor->out, "\033[%d;1H\033[K", cursor->lines);
    else if (cursor->lines > 1)
        fputc('\n', cursor->out);
    cursor->room = screen->size.columns ? screen->size.columns : INT_MAX;
    cursor->spaces = 0;
    return true;
}

static void put_cell(struct cursor *cursor, enum column column, const char *style, const char *text)
{
    int width = cursor->widths[column], length = (int)strlen(text);
    if (!width)
        return;
    if (columns[column].is_number && length > width) {
        text = "many"; /* a truncated number would mislead */
        length = (int)strlen(text);
    }
    int indent = columns[column].is_number ? width - length : 0;
    skip(cursor, indent);
    skip(cursor, width - indent - put_up_to(cursor, style, text, width) + 1);
}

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
    if (row->kind == ROW_PROCESS || row->kind == ROW_HELD)
        return CYAN;
    return fraction >= 0.9 ? RED : fraction >= 0.75 || row->kind == ROW_UNMETERED ? YELLOW : GREEN;
}

static void put_bar(struct cursor *cursor, const struct row *row)
{
    char full[256] = "", empty[256] = "", *full_end = full, *empty_end = empty;
    int width = cursor->widths[BAR], filled = steps(fullness(row->used, row->scale), width);
    if (!width)
        return;
    for (int cell = 0; cell < width && row->used != UINT64_MAX; cell++) {
        if (cell < filled)
            full_end = stpcpy(full_end, cursor->screen->has_unicode ? "\u25A0" : "#");
        else
            empty_end = stpcpy(empty_end, cursor->screen->has_unicode ? "\u00B7" : ".");
    }
    width -= put_up_to(cursor, colour_of(row), full, width);
    skip(cursor, width - put_up_to(cursor, DIM, empty, width) + 1);
}

static void put_history(struct cursor *cursor, const struct row *row)
{
    static const char *const blocks[] = {" ",      "\u2581", "\u2582", "\u2583", "\u2584",
                                         "\u2585", "\u2586", "\u2587", "\u2588"};
    static const char *const signs[] = {" ", "_", ".", ":", "-", "=", "+", "*", "#"};
    char text[4 * HISTORY_LENGTH] = "", *end = text;
    for (int age = cursor->widths[HISTORY] - 1; row->history && age >= 0; age--) {
        int level =
            (size_t)age < row->history->count ? steps(fullness(row->history->bytes[age], row->scale), 8) : 0;
        end = stpcpy(end, (cursor->screen->has_unicode ? blocks : signs)[level]);
    }
    put_cell(cursor, HISTORY, colour_of(row), text);
}

static void put_size(struct cursor *cursor, enum column column, uint64_t bytes)
{
    put_cell(cursor, column, PLAIN, bytes == UINT64_MAX ? "" : size_text(bytes).text);
}

static void put_percent(struct cursor *cursor, enum column column, double percent)
{
    char text[16] = "";
    if (!isnan(percent))
        str_format(text, sizeof text, "%.0f%%", percent);
    put_cell(cursor, column, PLAIN, text);
}

static void put_row(struct cursor *cursor, const struct row *row)
{
    char name[sizeof row->name + 32], refusals[24] = "";
    str_format(name, sizeof name, "%*s%s", 2 * row->depth, "", row->name);
    if (row->refusals != UINT64_MAX)
        str_format(refusals, sizeof refusals, "%" PRIu64, row->refusals);
    put_cell(cursor, NAME,
             row->kind == ROW_UNMETERED                          ? YELLOW
             : row->kind == ROW_PROCESS || row->kind == ROW_HELD ? PLAIN
                                                                 : BOLD,
             name);
    put_cell(cursor, USER, PLAIN, row->user == UNKNOWN_USER ? "" : user_text(row->user).text);
    put_bar(cursor, row);
    put_size(cursor, USED, row->used);
    put_size(cursor, LIMIT, row->limit);
    put_size(cursor, PEAK, row->peak);
    put_percent(cursor, BUSY, row->busy_percent);
    put_percent(cursor, SHARE, row->share_percent);
    put_cell(cursor, REFUSED, row->refusals ? RED : DIM, refusals);
    put_history(cursor, row);
    put(cursor, row->kind == ROW_PROCESS || row->kind == ROW_UNMETERED ? PLAIN : DIM, row->note);
}

static void widen(int *width, int wanted, int *spare)
{
    int more = *width && wanted > *width && *spare > 0 ? smaller(wanted - *width, *spare) : 0;
    *width += more;
    *spare -= more;
}

static void lay_out(struct cursor *cursor, const struct rows *rows)
{
    int total = cursor->screen->size.columns ? cursor->screen->size.columns : INT_MAX, spare = total,
        name = 0;
    for (int column = 0; column < COLUMNS; column++) {
        bool is_shown = total >= columns[column].appears_at && (column != HISTORY || cursor->screen->is_live);
        cursor->widths[column] = is_shown ? columns[column].width : 0;
        spare -= is_shown ? columns[column].width + 1 : 0;
    }
    for (size_t i = 0; i < rows->count; i++)
        name = (int)max_u64(name, 2 * (size_t)rows->items[i].depth + strlen(rows->items[i].name));
    widen(&cursor->widths[NAME], smaller(name, 20), &spare);
    spare -= COMMAND_WIDTH_MIN;
    widen(&cursor->widths[NAME], cursor->screen->size.columns ? smaller(name, 40) : name, &spare);
    spare /= 2; /* the command keeps the other half */
    widen(&cursor->widths[HISTORY], 20, &spare);
    widen(&cursor->widths[BAR], 20, &spare);
    widen(&cursor->widths[HISTORY], HISTORY_LENGTH, &spare);
}

static void put_warning(struct cursor *cursor, const char *text)
{
    if (*text && start_line(cursor)) {
        put(cursor, YELLOW, "warning: ");
        put(cursor, YELLOW, text);
    }
}

static void put_summary(struct cursor *cursor, const struct overview *overview, const struct rows *rows)
{
    char text[160], clock[16] = "";
    struct tm now;
    if (localtime_r(&(time_t){time(NULL)}, &now))
        strftime(clock, sizeof clock, "%H:%M:%S", &now);
    str_format(text, sizeof text, "  %s  %zu GPU%s, %zu quota%s, %zu unmetered", clock, rows->gpus,
               rows->gpus == 1 ? "" : "s", rows->quotas, rows->quotas == 1 ? "" : "s", rows->unmetered);
    if (rows->waiting)
        str_format(text + strlen(text), sizeof text - strlen(text), ", %zu waiting", rows->waiting);
    start_line(cursor);
    put(cursor, BOLD, "gpuquota top");
    put(cursor, PLAIN, text);

    char message[OVERCOMMIT_TEXT_MAX];
    size_t count = 0;
    for (size_t i = 0; i < overview->gpu_count; i++)
        if (gpu_state_is_overcommitted(&overview->gpus[i], message) &&
            (++count <= WARNINGS_SHOWN || !cursor->screen->is_live))
            put_warning(cursor, message);
    if (count > WARNINGS_SHOWN && cursor->screen->is_live) {
        str_format(text, sizeof text, "the same goes for %zu more", count - WARNINGS_SHOWN);
        put_warning(cursor, text);
    }
    put_warning(cursor, overview->driver_error.text);
    put_warning(cursor, overview->scan.warning.text);
}

static void put_footer(struct cursor *cursor, size_t shown, size_t count)
{
    const struct screen *screen = cursor->screen;
    char text[160], range[80] = "";
    while (cursor->lines < screen->size.rows - 1)
        start_line(cursor);
    if (shown < count)
        str_format(range, sizeof range, " arrows scroll: %zu-%zu of %zu ", screen->first_row + 1,
                   screen->first_row + shown, count);
    str_format(text, sizeof text, " q quit  s sort: %s  r reverse%s  a ended %s",
               sort_names[screen->order.key], screen->order.is_reversed ? ": on" : "", range);
    if (start_line(cursor))
        put(cursor, INVERSE, text);
}

void screen_draw(FILE *out, struct screen *screen, const struct overview *overview, const struct rows *rows)
{
    struct cursor cursor = {.out = out, .screen = screen};
    lay_out(&cursor, rows);
    put_summary(&cursor, overview, rows);
    start_line(&cursor);
    for (int column = 0; column < COLUMNS; column++)
        put_cell(&cursor, column, BOLD, columns[column].title);
    put(&cursor, BOLD, "COMMAND");

    size_t shown = rows->count;
    if (screen->is_live)
        shown = min_u64(shown, saturating_sub(screen->size.rows, cursor.lines + 1));
    screen->first_row = min_u64(screen->first_row, rows->count - shown);
    for (size_t i = 0; i < shown && start_line(&cursor); i++)
        put_row(&cursor, rows->sorted[screen->first_row + i]);
    if (screen->is_live)
        put_footer(&cursor, shown, rows->count);
    else
        fputc('\n', out);
}
