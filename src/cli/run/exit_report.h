/* What `run` prints and writes once the command has ended. */
#pragma once
#include <stdio.h>

#include "cli/profile/profile.h"

struct output {
    const char *path; /* NULL if it was not asked for */
    FILE *file;
};

struct exit_report {
    bool prints_report;
    struct output json, profile;
    struct recorder recorder;
    int64_t started_at; /* nanoseconds since 1970 */
};

/* Opens the files before the command starts, so that a bad path costs no run. */
bool exit_report_open(struct exit_report *report, struct error *error);

/* Turns on in the ledger what the outputs need. */
bool exit_report_prepare(struct exit_report *report, struct ledger *ledger, struct error *error);

/* False if a file could not be written; it has said so. */
bool exit_report_write(struct exit_report *report, const struct ledger *ledger, int wait_status);
