#include "cli/top/keys.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "cli/top/actions.h"
#include "cli/top/swaps.h"
#include "util/math.h"

enum {
    KEY_CONTROL_U = 'U' - '@',
    KEY_DELETE = 0x7F,
};

/* It fits 80x24. */
#define HELP(bar, held, low, high)                                                                \
    "Keys\n"                                                                                      \
    "  Up, Down, k, j   Select a row; also Page Up, Page Down, Home and End\n"                    \
    "  e, Enter         Explain the selected job, and show its whole command\n"                   \
    "  K                Kill the selected quota, process or waiter, after asking\n"               \
    "  z                Suspend the selected quota, or resume it, after asking\n"                 \
    "  /                Filter by name, user, PID, state or command\n"                            \
    "  Esc              Clear the filter, or else the selection\n"                                \
    "  s, r, a          Sort by the next key; reverse; show or hide ended quotas\n"               \
    "  q                Quit\n"                                                                   \
    "\n"                                                                                          \
    "Columns (a wider terminal has more)\n"                                                       \
    "  NAME      A quota or a PID. A quota with one process takes one row.\n"                     \
    "  USED      GPU memory. In a bar, " bar " is used and " held " is held for a reservation.\n" \
    "  LIMIT     The quota's limit or the card's size. * marks a reservation.\n"                  \
    "  REFUSED   Requests for memory that a limit refused\n"                                      \
    "  GPU%      Busy time; for a job, only if it has a compute share or is timed\n"              \
    "  AGE       Time since it started, or since it began to wait\n"                              \
    "  IDLE      Time since its last CUDA call; - if that is unknown\n"                           \
    "  STATE     run, idle (for a minute or more), stop (as by Ctrl-Z), wait,\n"                  \
    "            susp (suspended), wake (waiting for room, or being restored) or\n"               \
    "            ended. " high " is high priority and " low " is low.\n"                          \
    "  COMMAND   Cut to what tells it from similar ones. ! marks a problem, which\n"              \
    "            is described below the list when the row is selected.\n"

/* Moves within 0..last, and returns false for a key that does not move. */
static bool move(const struct screen *screen, int key, size_t *position, size_t last)
{
    size_t page = max_u64(saturating_sub(screen->display.size.rows, 6), 1);
    if (key == KEY_UP || key == 'k' || key == KEY_PAGE_UP)
        *position = saturating_sub(*position, key == KEY_PAGE_UP ? page : 1);
    else if (key == KEY_DOWN || key == 'j' || key == KEY_PAGE_DOWN)
        *position = min_u64(*position + (key == KEY_PAGE_DOWN ? page : 1), last);
    else if (key == KEY_HOME || key == KEY_END)
        *position = key == KEY_HOME ? 0 : last;
    else
        return false;
    return true;
}

/* With nothing selected, a single step selects the row where the selection was last. */
static void move_selection(struct screen *screen, const struct rows *rows, int key)
{
    bool stays =
        !screen_selection(screen, rows) && (key == KEY_UP || key == KEY_DOWN || key == 'j' || key == 'k');
    if (!rows->shown_count || !(stays || move(screen, key, &screen->position, rows->shown_count - 1)))
        return;
    screen->position = min_u64(screen->position, rows->shown_count - 1);
    screen->selection = rows->shown[screen->position]->key;
}

static enum key_result open_page(struct screen *screen, char *text)
{
    free(screen->page);
    screen->page = text;
    screen->first_line = 0;
    screen->mode = SCREEN_PAGE;
    return text ? RESULT_DRAW : RESULT_NO_MEMORY;
}

static enum key_result act_on_selection(struct screen *screen, const struct rows *rows, int key)
{
    const struct row *row = screen_selection(screen, rows);
    if (!row || row->depth == 0) {
        str_copy(screen->message, sizeof screen->message, "First select a job with the arrow keys.");
    } else if (key != 'K' && key != 'z') {
        return open_page(screen, action_explain(rows, row, screen->display.size.columns));
    } else if ((key == 'K' ? action_can_kill : swap_is_possible)(row, screen->message,
                                                                 sizeof screen->message)) {
        screen->mode = SCREEN_CONFIRM;
        screen->question = key == 'K'            ? QUESTION_KILL
                           : swap_is_resume(row) ? QUESTION_RESUME
                                                 : QUESTION_SUSPEND;
        terminal_discard_input(); /* what was pasted or typed ahead is no answer */
    }
    return RESULT_DRAW;
}

static enum key_result apply_in_list(struct screen *screen, struct rows *rows, int key)
{
    if (key == 'q')
        return RESULT_QUIT;
    if (key == '?' || key == 'h')
        return open_page(screen,
                         strdup(screen->display.has_unicode ? HELP("\u25A0", "\u25A1", "\u2193", "\u2191")
                                                            : HELP("#", "=", "-", "+")));
    if (key == 'e' || key == '\n' || key == '\r' || key == 'K' || key == 'z')
        return act_on_selection(screen, rows, key);
    if (key == 'a') {
        screen->with_ended = !screen->with_ended;
        return RESULT_READ_AGAIN;
    }
    if (key == '/')
        screen->mode = SCREEN_FILTER;
    else if (key == 's')
        screen->order.key = (screen->order.key + 1) % SORT_KEYS;
    else if (key == 'r')
        screen->order.is_reversed = !screen->order.is_reversed;
    else if (key == KEY_ESCAPE && *screen->filter)
        *screen->filter = '\0';
    else if (key == KEY_ESCAPE)
        screen->selection = screen->position = screen->first_row = 0;
    else
        move_selection(screen, rows, key);
    return rows_arrange(rows, screen->order, screen->filter) ? RESULT_DRAW : RESULT_NO_MEMORY;
}

/* Returns false for a key that does not edit. */
static bool edit(char *text, size_t size, int key)
{
    size_t length = strlen(text);
    if (key == KEY_ESCAPE || key == KEY_CONTROL_U) {
        length = 0;
    } else if (key == KEY_DELETE || key == '\b') {
        while (length > 0 && (text[--length] & 0xC0) == 0x80) {
        }
    } else if (key >= ' ' && key < KEY_TIMEOUT && length + 1 < size) {
        text[length++] = (char)key;
    } else {
        return false;
    }
    text[length] = '\0';
    return true;
}

static enum key_result apply_in_filter(struct screen *screen, struct rows *rows, int key)
{
    if (key == '\n' || key == '\r' || key == KEY_ESCAPE)
        screen->mode = SCREEN_LIST;
    if (!edit(screen->filter, sizeof screen->filter, key)) {
        move_selection(screen, rows, key > KEY_ESCAPE ? key : KEY_UNKNOWN);
        return RESULT_DRAW;
    }
    if (!rows_arrange(rows, screen->order, screen->filter))
        return RESULT_NO_MEMORY;
    screen->selection = screen->position = screen->first_row = 0;
    for (size_t i = 0; *screen->filter && !screen->selection && i < rows->shown_count; i++)
        if (row_matches(rows->shown[i], screen->filter))
            screen->selection = rows->shown[i]->key;
    return RESULT_DRAW;
}

static int signal_of(int key)
{
    return key == 'y' || key == 'Y' ? SIGTERM : key == '2' ? SIGINT : key == '9' ? SIGKILL : 0;
}

bool key_confirms(const struct screen *screen, int key)
{
    return screen->mode == SCREEN_CONFIRM &&
           (screen->question == QUESTION_KILL ? signal_of(key) != 0 : key == 'y' || key == 'Y');
}

static enum key_result apply_in_confirmation(struct screen *screen, const struct rows *rows, int key)
{
    const struct row *row = screen_selection(screen, rows);
    bool is_confirmed = key_confirms(screen, key);
    screen->mode = SCREEN_LIST;
    if (!is_confirmed)
        return RESULT_DRAW;
    if (!row)
        str_copy(screen->message, sizeof screen->message,
                 "That job is no longer in the list, so nothing was sent.");
    else if (screen->question == QUESTION_KILL)
        action_kill(row, signal_of(key), screen->message, sizeof screen->message);
    else
        swap_start(row, screen->question == QUESTION_RESUME, screen->message, sizeof screen->message);
    return RESULT_DRAW;
}

enum key_result key_apply(struct screen *screen, struct rows *rows, int key)
{
    if (key == KEY_TIMEOUT || key == KEY_REDRAW)
        return RESULT_DRAW;
    *screen->message = '\0';
    if (screen->mode == SCREEN_FILTER)
        return apply_in_filter(screen, rows, key);
    if (screen->mode == SCREEN_CONFIRM)
        return apply_in_confirmation(screen, rows, key);
    if (screen->mode == SCREEN_LIST)
        return apply_in_list(screen, rows, key);
    if (!move(screen, key == ' ' ? KEY_PAGE_DOWN : key, &screen->first_line, SIZE_MAX))
        screen->mode = SCREEN_LIST;
    return RESULT_DRAW;
}
