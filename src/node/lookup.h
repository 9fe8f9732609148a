/* The parts of find_quota. Private to this folder. */
#pragma once
#include "node/records.h"
#include "node/scan.h"

/* Everything that `top` lists: the ledgers that the caller can read, and all users' records. */
struct listing {
    struct scan scan;
    struct record_list records;
};

/* by_name.c. The error is left alone if nothing has the name. */
bool find_listed_name(const struct listing *listing, const char *name, char path[LEDGER_PATH], bool *is_known,
                      struct error *error);

/* by_pid.c */
bool find_quota_of_process(const struct listing *listing, int32_t pid, char path[LEDGER_PATH],
                           struct error *error);

/* The ledger of a record that the scan has not found, if the caller may see what its processes map. */
bool find_ledger_of_record(const struct record *record, char path[LEDGER_PATH], struct error *error);
