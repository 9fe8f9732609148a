/* What `run` says and writes once the command has ended. */
#pragma once
#include <stdio.h>

#include "cli/profile/profile.h"

struct output {
    const char *path; /* NULL if it was not asked for */
    FILE *file;
};

struct epilogue {
    bool prints_report;
    struct output report, profile;
    struct recorder recorder;
    int64_t started_at; /* nanoseconds since 1970 */
};

/* Opens the files before the command starts, so that a bad path costs no run. */
bool epilogue_open(struct epilogue *epilogue, struct error *error);

/* Turns on in the ledger what the outputs need. */
bool epilogue_prepare(struct epilogue *epilogue, struct ledger *ledger, struct error *error);

/* False if a file could not be written; it has said so. */
bool epilogue_write(struct epilogue *epilogue, const struct ledger *ledger, int wait_status);
