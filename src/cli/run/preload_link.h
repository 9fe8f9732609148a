/* A symbolic link to the library, beside a ledger. Its name in LD_PRELOAD puts a process in that quota. */
#pragma once
#include <limits.h>

#include "config/settings.h"

struct preload_link {
    char path[LEDGER_PATH], library[PATH_MAX];
    int library_fd;
    bool leads_to_fd; /* because the library has been deleted */
    bool has_warned;
};

bool preload_link_check_directory(const char *directory, struct error *error);

/* Finds the library. */
bool preload_link_init(struct preload_link *link, const char *ledger_path, struct error *error);
bool preload_link_create(struct preload_link *link, struct error *error);

/* A program that starts while the link or the library is missing is in no quota. This restores the link, and
 * warns once. While the library is missing, the link leads to this process's descriptor for it. */
void preload_link_repair(struct preload_link *link, const struct settings *settings);

/* For the end of the job: only warns, and stops leading to a descriptor of this process. */
void preload_link_release(struct preload_link *link);
