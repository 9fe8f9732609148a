/* Writes lines of styled text that never exceed the terminal. All text is sanitised on the way. */
#pragma once
#include <stdbool.h>
#include <stdio.h>

#include "cli/top/terminal.h"

#define PLAIN ""
#define BOLD "\033[1m"
#define DIM "\033[2m"
#define INVERSE "\033[7m"
#define RED "\033[31m"
#define GREEN "\033[32m"
#define YELLOW "\033[33m"
#define CYAN "\033[36m"

struct display {
    struct terminal_size size; /* 0 by 0 for plain text, which is never cut */
    bool is_live, has_colour, has_unicode;
};

struct canvas {
    FILE *out;
    struct display display;
    int lines;
    int room;   /* left on this line */
    int spaces; /* held back until more text follows, so that no line ends in spaces */
    bool is_highlighted;
};

/* False once a live screen is full. */
bool canvas_start_line(struct canvas *canvas);
void canvas_clear_lines(struct canvas *canvas, int up_to);

/* Makes this line inverse, also without colour, since nothing else would show a selection. */
void canvas_highlight_line(struct canvas *canvas);

/* Both return the cells taken. */
int canvas_put(struct canvas *canvas, const char *style, const char *text);
int canvas_put_up_to(struct canvas *canvas, const char *style, const char *text, int max);
void canvas_skip(struct canvas *canvas, int cells);

const char *canvas_ellipsis(const struct canvas *canvas);

/* Makes widths follow the user's locale. Returns whether its encoding is UTF-8. */
bool use_locale(void);

int text_width(const char *text);

/* Returns how many bytes fit into the cells, and sets *cells to the number that they take. */
size_t text_fit(const char *text, int *cells);
