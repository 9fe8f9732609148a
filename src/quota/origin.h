/* Without `run`, a process's variables and user decide its quota, so a child that changes them has another.
 * The first process of such a job therefore names its quota in a variable that its children inherit. */
#pragma once
#include "ledger/ledger.h"

/* For the library's constructor. Does nothing if the process has inherited the variable. */
void origin_remember(void);

/* Warns if this ledger, which the process's variables have led to, is not its job's first. */
void origin_check(const struct ledger *ledger);
