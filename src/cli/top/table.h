/* Lays out top's columns for the terminal's width, and draws rows in them. */
#pragma once
#include "cli/top/canvas.h"
#include "cli/top/rows.h"

enum column {
    COLUMN_NAME,
    COLUMN_PID,
    COLUMN_USER,
    COLUMN_BAR,
    COLUMN_USED,
    COLUMN_LIMIT,
    COLUMN_HELD,
    COLUMN_PEAK,
    COLUMN_REFUSED,
    COLUMN_BUSY,
    COLUMN_SHARE,
    COLUMN_AGE,
    COLUMN_IDLE,
    COLUMN_STATE,
    COLUMN_GRAPH,
    COLUMN_COUNT
};

struct table {
    struct canvas *canvas;
    const struct rows *rows;
    int widths[COLUMN_COUNT]; /* 0 for one that is left out */
    int gpu_name_width;
    bool is_wide;
};

struct table table_lay_out(struct canvas *canvas, const struct rows *rows);

/* Each fills the line that the caller has started. */
void table_put_titles(const struct table *table);
void table_put_row(const struct table *table, const struct row *row);

/* Writes the row's command in the rest of the line, shortened to what tells it from similar rows. */
void put_row_command(struct canvas *canvas, const char *style, const struct rows *rows,
                     const struct row *row);
