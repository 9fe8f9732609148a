/* Restores, in the environment of each new program, what keeps it in its quota: this library's entry in
 * LD_PRELOAD, and the variables that set the limits. After exec_env_init, these functions are safe after
 * vfork and in a signal handler. */
#pragma once
#include <stdbool.h>
#include <stddef.h>

/* At start-up. The argument is the next ioctl, whose library is restored too if it is a preload. */
void exec_env_init(const void *next_ioctl);

/* Before a program is started: recreates a deleted link, or warns that the library cannot be preloaded. */
void exec_env_check_preload(void);

/* The bytes that a restored copy of the environment needs, or 0 if it lacks nothing. Accepts NULL. */
size_t exec_env_size(char *const *environment);

/* Builds that copy in the buffer. */
char **exec_env_restore(char *const *environment, void *buffer);

/* Calls visit with the path of each ledger whose link was preloaded. */
void exec_env_visit_ledgers(void (*visit)(const char *path, void *context), void *context);
