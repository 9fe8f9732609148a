/* What `run` prints and writes once the command has ended. */
#pragma once
#include "cli/output/file.h"
#include "cli/profile/profile.h"
#include "cli/run/setup.h"

struct exit_report {
    bool prints_report, has_report, has_profile;
    size_t output_count;
    struct run_output {
        struct output_file file;
        bool is_profile;
    } outputs[OUTPUTS_MAX];
    struct recorder recorder;
    int64_t started_at; /* nanoseconds since 1970 */
};

/* For --report and --profile. A report without a path goes to stderr. Prints a message on failure. */
bool exit_report_add(struct exit_report *report, const char *path, bool is_profile);

/* Checks the files before the command starts, so that a bad path costs no run. */
bool exit_report_check(struct exit_report *report, char *const *command, struct error *error);

/* Turns on in the ledger what the outputs need. */
bool exit_report_prepare(struct exit_report *report, struct ledger *ledger, struct error *error);

/* Returns false, after a message, if a file could not be written. */
bool exit_report_write(struct exit_report *report, const struct job_quota *quota, int wait_status);
