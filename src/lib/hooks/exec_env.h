/* What a process hands down to the programs that it starts, whatever environment it gives them: the preload
 * of `run`, and a scheduler's variables. After exec_env_init, all is safe after vfork and in a signal
 * handler. */
#pragma once
#include <stdbool.h>
#include <stddef.h>

/* At start-up. The argument is the next ioctl, whose library is handed down too if it was a preload. */
void exec_env_init(const void *next_ioctl);

/* The bytes that a mended copy of the environment needs, or 0 if it lacks nothing. It may be NULL. */
size_t exec_env_size(char *const *environment);

/* Builds that copy in the room. */
char **exec_env_restore(char *const *environment, void *room);

/* With the path of each ledger whose link was preloaded. */
void exec_env_visit_ledgers(void (*visit)(const char *path, void *context), void *context);
