/* Sets up the quota that `run` puts its command in. */
#pragma once
#include "cli/cli.h"
#include "cli/run/preload_link.h"

/* Opens or creates the named quota inside the caller's own, and sets the environment so that every child of
 * this process is in it. The variables supply what the flags leave out. */
bool enter_quota(const struct cli_context *caller, struct ledger *ledger, struct preload_link *link,
                 const char *name, struct settings *flags, struct error *error);
