/* Draws top's rows, on a terminal or as plain text. */
#pragma once
#include <stdio.h>

#include "cli/top/rows.h"
#include "cli/top/terminal.h"

struct screen {
    struct terminal_size size; /* 0 by 0 for plain text, which is never cut */
    bool is_live, has_colour, has_unicode;
    struct sort_order order;
    size_t first_row; /* clamped by screen_draw */
};

void screen_draw(FILE *out, struct screen *screen, const struct overview *overview, const struct rows *rows);
