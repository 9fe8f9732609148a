/* Sets up the quota that `run` puts its command in. */
#pragma once
#include "cli/cli.h"
#include "cli/run/claim.h"
#include "cli/run/preload_link.h"

struct job_quota {
    const char *name; /* NULL for one of this run's own */
    struct settings settings;
    bool will_be_placed;
    bool reserves_its_limit; /* unless the settings give a reservation */
    struct ledger ledger;
    struct job_claim claim;
    struct preload_link link;
};

/* Opens or creates the quota inside the caller's own, and sets the environment so that every child of this
 * process is in it. The caller's variables supply the settings that the flags have left out. */
bool job_quota_enter(struct job_quota *quota, const struct cli_context *caller, struct error *error);

/* Opens an existing quota, and changes nothing. */
bool job_quota_open(struct job_quota *quota, struct error *error);

/* Whether the ledger's path no longer leads to the file that is open. */
bool ledger_was_deleted(const struct ledger *ledger);
