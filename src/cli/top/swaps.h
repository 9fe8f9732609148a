/* Suspends and resumes from top. Those take seconds, or wait for room, so they run beside the screen. */
#pragma once
#include "cli/top/rows.h"

/* What the key would do to the row. */
bool swap_is_resume(const struct row *row);

/* The message is the question to confirm, or else says why the row can be neither suspended nor resumed. */
bool swap_is_possible(const struct row *row, char *message, size_t size);

void swap_start(const struct row *row, bool is_resume, char *message, size_t size);

/* Returns whether a command has said something new, which is then the message. */
bool swaps_report(char *message, size_t size);
bool swaps_are_running(void);
