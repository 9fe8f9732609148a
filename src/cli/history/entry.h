/* What `run` leaves in the history: a summary, and what `explain` had to say. */
#pragma once
#include "node/quotas.h"

enum {
    HISTORY_COMMAND = 4096
};

/* Without a directory it is not to be written. Times are nanoseconds since 1970, and 0 until they come. */
struct history_entry {
    char directory[LEDGER_PATH], command[HISTORY_COMMAND];
    char path[LEDGER_PATH];
    bool is_named, is_first_run; /* of its quota */
    uint32_t random;
    struct process_id run;
    int64_t submitted_at, started_at, ended_at;
    int wait_status;
};

void history_entry_init(struct history_entry *entry, const struct ledger *ledger, bool is_named,
                        char *const *command);
void history_entry_end(struct history_entry *entry, int wait_status);

/* Writes the entry, or replaces it. It changes the snapshots. If there are none, `problem` says why. */
void history_entry_write(const struct history_entry *entry, struct quota_list *ancestors,
                         const char *problem);

/* For a command that never started. */
void history_entry_write_unstarted(const struct history_entry *entry, const char *why);
