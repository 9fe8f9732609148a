/* What `run` checks before it starts a command, since the dynamic linker would only warn and run it
 * unlimited. */
#pragma once
#include <limits.h>

#include "util/error.h"

/* Beside this program, or in the lib directory of its installation. */
bool find_library(char path[PATH_MAX], struct error *error);

/* Loads it with RTLD_LOCAL, so that it intercepts no call of this process. */
bool library_loads(const char *path, struct error *error);

/* Warns if the dynamic linker will not preload anything into this command. */
void warn_if_unlimitable(const char *command);

/* For a job that may queue for hours before it finds that out. The file may yet appear, so it is no error. */
void warn_if_missing(const char *command);
