/* Watches the descendants of `run` for one that has the driver open without the library. It reads /proc
 * alone. */
#pragma once
#include "ledger/ledger.h"

enum {
    LOOKOUT_REMEMBERS = 1024
};

struct lookout {
    char device[LEDGER_PATH]; /* the control device, as /proc names it */
    const char *library;      /* the last part of its path */
    unsigned calls, warnings;
    uint64_t judged[LOOKOUT_REMEMBERS]; /* by PID, so that nobody's mappings are read twice */
};

/* Takes the library's absolute path. False if this machine has no NVIDIA driver. */
bool lookout_start(struct lookout *lookout, const char *library);

/* To be called about once a second. */
void lookout_look(struct lookout *lookout);
