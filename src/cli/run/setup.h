/* Sets up the quota that `run` puts its command in. */
#pragma once
#include "cli/run/preload_link.h"
#include "quota/hierarchy.h"

/* Opens or makes the named quota inside the caller's own, and sets the environment so that every child of
 * this process is in it. The variables supply what the flags leave out. */
bool enter_quota(struct ledger *ledger, struct link *link, const char *name, struct settings *flags,
                 struct error *error);
