/* Chooses the quota that `explain` is asked about. */
#pragma once
#include "node/quotas.h"

/* The word is a quota's name, a ledger's path, a directory with ledgers in or just under it, or NULL.
 * Where that leaves several, it takes the one that most needs explaining. */
bool find_suspect(const char *word, char path[LEDGER_PATH], struct error *error);
