/* The values of --dir and --pod-logs. */
#pragma once
#include "ledger/ledger.h"

enum {
    SEARCH_DIRS_MAX = 32
};

/* Where to look besides the standard places. */
struct search_dirs {
    size_t count;
    char directories[SEARCH_DIRS_MAX][LEDGER_PATH];
    const char *pod_logs; /* NULL for POD_LOGS */
};

/* These print a message if they return false. */
bool search_dirs_add(struct search_dirs *dirs, const char *directory);
bool search_dirs_set_pod_logs(struct search_dirs *dirs, const char *directory);
