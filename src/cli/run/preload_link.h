/* A symbolic link to the library, beside a ledger. Its name in LD_PRELOAD puts a process in that quota. */
#pragma once
#include <limits.h>

#include "config/settings.h"

struct preload_link {
    char path[LEDGER_PATH], library[PATH_MAX];
    bool has_warned;
};

bool preload_link_check_directory(const char *directory, struct error *error);
bool preload_link_create(const struct preload_link *link, struct error *error);

/* Puts it back if it has been deleted, since a program that starts without it is in no quota. */
void preload_link_repair(struct preload_link *link, const struct settings *settings);
