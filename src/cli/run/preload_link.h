/* The link to the library that lies beside a ledger. Its name in LD_PRELOAD puts a process in that quota. */
#pragma once
#include <limits.h>

#include "config/settings.h"

struct link {
    char path[LEDGER_PATH], library[PATH_MAX];
    bool has_warned;
};

bool link_can_lie_in(const char *directory, struct error *error);
bool link_place(const struct link *link, struct error *error);

/* Puts it back if it has been deleted, since a program that starts without it is in no quota. */
void link_keep(struct link *link, const struct settings *settings);
