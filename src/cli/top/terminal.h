/* Puts the terminal in full-screen mode, and restores it on exit, on a fatal signal and on Ctrl-Z. */
#pragma once
#include <stdint.h>

/* Any other key is its byte. */
enum key {
    KEY_TIMEOUT = 256,
    KEY_REDRAW, /* after a resize or a pause */
    KEY_HANGUP,
    KEY_UNKNOWN,
    KEY_ESCAPE,
    KEY_UP,
    KEY_DOWN,
    KEY_PAGE_UP,
    KEY_PAGE_DOWN,
    KEY_HOME,
    KEY_END,
};

struct terminal_size {
    int columns, rows;
};

void terminal_enter(void);
void terminal_restore(void); /* does nothing unless terminal_enter was called */
struct terminal_size terminal_size(void);

void terminal_discard_input(void);

/* The deadline is on the monotonic clock. */
int terminal_wait_for_key(int64_t deadline);
