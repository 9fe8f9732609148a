/* What each key does to top's screen. */
#pragma once
#include "cli/top/screen.h"

enum key_result {
    RESULT_DRAW,
    RESULT_READ_AGAIN,
    RESULT_QUIT,
    RESULT_NO_MEMORY,
};

bool key_confirms(const struct screen *screen, int key);

/* The rows must have been arranged, and are so afterwards. */
enum key_result key_apply(struct screen *screen, struct rows *rows, int key);
