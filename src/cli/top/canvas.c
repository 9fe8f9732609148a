#include "cli/top/canvas.h"

#include <langinfo.h>
#include <limits.h>
#include <locale.h>
#include <wchar.h>

#include "util/math.h"
#include "util/str.h"

#define RESET "\033[0m"

bool use_locale(void)
{
    setlocale(LC_CTYPE, "");
    return strcmp(nl_langinfo(CODESET), "UTF-8") == 0;
}

/* A locale that cannot decode a character is taken to give it one cell. */
static int character_width(const char *text, size_t *length)
{
    wchar_t wide;
    for (*length = 1; (text[*length] & 0xC0) == 0x80;)
        ++*length;
    int width = mbrtowc(&wide, text, *length, &(mbstate_t){0}) == *length ? wcwidth(wide) : 1;
    return width < 0 ? 1 : width;
}

size_t text_fit(const char *text, int *cells)
{
    size_t bytes = 0, length;
    int taken = 0;
    for (int width; text[bytes] && taken + (width = character_width(text + bytes, &length)) <= *cells;
         bytes += length)
        taken += width;
    *cells = taken;
    return bytes;
}

int text_width(const char *text)
{
    int cells = INT_MAX;
    text_fit(text, &cells);
    return cells;
}

void canvas_skip(struct canvas *canvas, int cells)
{
    cells = (int)min_i64(max_i64(cells, 0), canvas->room);
    canvas->spaces += cells;
    canvas->room -= cells;
}

int canvas_put_up_to(struct canvas *canvas, const char *style, const char *text, int max)
{
    char safe[4096];
    str_copy(safe, sizeof safe, text);
    str_sanitize(safe);
    int cells = (int)min_i64(max, canvas->room);
    size_t bytes = text_fit(safe, &cells);
    if (bytes == 0)
        return 0;
    size_t blanks = 0;
    while (blanks < bytes && safe[bytes - 1 - blanks] == ' ')
        blanks++;
    bool is_styled = *style && canvas->display.has_colour && !canvas->is_highlighted;
    fprintf(canvas->out, "%*s%s%.*s%s", canvas->spaces, "", is_styled ? style : "", (int)(bytes - blanks),
            safe, is_styled ? RESET : "");
    canvas->spaces = (int)blanks;
    canvas->room -= cells;
    return cells;
}

int canvas_put(struct canvas *canvas, const char *style, const char *text)
{
    return canvas_put_up_to(canvas, style, text, INT_MAX);
}

void canvas_highlight_line(struct canvas *canvas)
{
    fputs(INVERSE, canvas->out);
    canvas->is_highlighted = true;
}

bool canvas_start_line(struct canvas *canvas)
{
    const struct display *display = &canvas->display;
    if (canvas->is_highlighted)
        fprintf(canvas->out, "%*s" RESET, canvas->spaces + canvas->room, "");
    canvas->is_highlighted = false;
    canvas->room = canvas->spaces = 0;
    if (display->is_live && canvas->lines == display->size.rows)
        return false;
    canvas->lines++;
    if (display->is_live)
        fprintf(canvas->out, "\033[%d;1H\033[K", canvas->lines);
    else if (canvas->lines > 1)
        fputc('\n', canvas->out);
    canvas->room = display->size.columns ? display->size.columns : INT_MAX;
    return true;
}

void canvas_clear_lines(struct canvas *canvas, int up_to)
{
    while (canvas->lines < up_to && canvas_start_line(canvas)) {
    }
}

const char *canvas_ellipsis(const struct canvas *canvas)
{
    return canvas->display.has_unicode ? "\u2026" : "~";
}
