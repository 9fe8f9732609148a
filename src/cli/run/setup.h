/* Sets up the quota that `run` puts its command in. */
#pragma once
#include "cli/cli.h"
#include "cli/history/entry.h"
#include "cli/run/claim.h"
#include "cli/run/preload_link.h"

struct job_quota {
    const char *name; /* NULL for one of this run's own */
    struct settings settings;
    bool will_be_placed;
    bool reserves_its_limit; /* unless the settings give a reservation */
    struct ledger ledger;
    int ledger_fd; /* once the command starts; still readable if the ledger is deleted */
    struct history_entry history;
    struct job_claim claim;
    struct preload_link link;
};

/* Opens or creates the quota inside the caller's own, and sets the environment so that every child of this
 * process is in it. The caller's variables supply the settings that the flags have left out. */
bool job_quota_enter(struct job_quota *quota, const struct cli_context *caller, struct error *error);

/* Opens an existing quota, and changes nothing. */
bool job_quota_open(struct job_quota *quota, struct error *error);

/* Reads it and its ancestors, or it alone if its ledger has been deleted. The caller frees the list. */
bool job_quota_read(const struct job_quota *quota, struct quota_list *quotas, struct error *error);

/* Brings the run's entry in the history up to date. */
void job_quota_write_history(const struct job_quota *quota);

/* Whether the ledger's path no longer leads to the file that is open. */
bool ledger_was_deleted(const struct ledger *ledger);
