/* What top does to a row. For a quota it runs this program's own explain or kill. */
#pragma once
#include "cli/top/screen.h"

/* Starts a subcommand on the row's quota. Returns a pipe with all that it prints, or -1 with errno. */
int action_spawn(const char *verb, const char *option, const struct row *row, pid_t *child);

/* Returns the text of a page, which the caller frees; or NULL if memory runs out. */
char *action_explain(const struct rows *rows, const struct row *row, int columns);

/* The message is the question to confirm, or else says why the row cannot be killed. */
bool action_can_kill(const struct row *row, char *message, size_t size);

/* The message says how it went. */
void action_kill(const struct row *row, int signal, char *message, size_t size);
