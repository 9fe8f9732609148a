/* Writes the log of ledger/profile_format.h. */
#pragma once
#include "ledger/profile_format.h"

/* At start-up, with the ledger of each `run` above this process. */
void profile_prepare(const char *ledger, void *unused);
void profile_start(void);
