/* Watches the descendants of `run` for one that has the driver open without the library. It reads /proc
 * alone. */
#pragma once
#include "ledger/ledger.h"

enum {
    CHECKED_MAX = 1024
};

struct unmetered_scan {
    char device[LEDGER_PATH]; /* the control device, as /proc names it */
    const char *library;      /* the last part of its path */
    unsigned calls, warnings;
    uint64_t checked[CHECKED_MAX]; /* by PID, so that each process's mappings are read once */
};

/* Takes the library's absolute path. False if this machine has no NVIDIA driver. */
bool unmetered_scan_init(struct unmetered_scan *scan, const char *library);

/* To be called about once a second. */
void unmetered_scan_run(struct unmetered_scan *scan);
