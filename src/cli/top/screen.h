/* Draws top's screen, on a terminal or as plain text. */
#pragma once
#include "cli/top/canvas.h"
#include "cli/top/order.h"

enum screen_mode {
    SCREEN_LIST,
    SCREEN_FILTER,  /* the filter is being typed */
    SCREEN_CONFIRM, /* a question about the selected row awaits its answer */
    SCREEN_PAGE,    /* help or an explanation covers the list */
};

enum question {
    QUESTION_KILL,
    QUESTION_SUSPEND,
    QUESTION_RESUME
};

struct screen {
    struct display display;
    enum screen_mode mode;
    enum question question;
    struct sort_order order;
    bool with_ended;
    char filter[64];
    char message[512];  /* until the next key */
    uint64_t selection; /* a row's key, or 0 */
    size_t position;    /* of the selected row in rows->shown, or of the last one that was selected */
    char *page;
    size_t first_row, first_line; /* of the list and of the page; screen_draw clamps them */
};

/* NULL if no row is selected, or if it is no longer shown. Updates the position. */
const struct row *screen_selection(struct screen *screen, const struct rows *rows);

/* One line of what the row's columns may lack. */
void screen_describe(const struct rows *rows, const struct row *row, char *text, size_t size);

void screen_draw(FILE *out, struct screen *screen, const struct overview *overview, const struct rows *rows);
