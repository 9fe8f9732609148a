/* Watches the descendants of `run` for one that has the driver open without the library. It reads /proc
 * alone. */
#pragma once
#include "ledger/ledger.h"

enum {
    LOOKOUT_REMEMBERS = 1024
};

struct lookout {
    char device[LEDGER_PATH];  /* the control device, as /proc names it; "" on a machine without a driver */
    char library[LEDGER_PATH]; /* the file name of ours */
    unsigned calls, warnings;
    uint64_t judged[LOOKOUT_REMEMBERS]; /* by PID, so that nobody's mappings are read twice */
};

/* False if this machine has no NVIDIA driver. */
bool lookout_start(struct lookout *lookout, const struct ledger *ledger);

/* A watcher for child_wait. */
void lookout_look(void *context);
