/* Runs a command as a child: passes signals on, and reaps orphans as PID 1 must. */
#pragma once
#include <stdbool.h>
#include <sys/types.h>

#include "util/error.h"

/* The child gets this process's environment. If it cannot be executed, it says so and exits 126 or 127. */
pid_t child_start(char **command, struct error *error);

/* Returns its wait status. Meanwhile it calls the watcher, if there is one, about once a second. */
int child_wait(pid_t child, void (*watcher)(void *context), void *context);

/* Whether the command has left processes behind. */
bool child_has_survivors(void);

/* Ends this process as the child ended, by the same signal if that is possible. Else returns the
 * exit code. */
int child_imitate(int wait_status);
