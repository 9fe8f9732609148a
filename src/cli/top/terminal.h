/* Takes over the terminal, and gives it back on every way out: exit, a fatal signal, Ctrl-Z. */
#pragma once
#include <stdint.h>

/* Any other key is its byte. */
enum key {
    KEY_TIMEOUT = 256,
    KEY_REDRAW, /* after a resize or a pause */
    KEY_HANGUP,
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
void terminal_restore(void); /* harmless if it was not taken */
struct terminal_size terminal_size(void);

/* The deadline is on the monotonic clock. */
int terminal_wait_for_key(int64_t deadline);
