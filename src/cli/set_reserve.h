/* Changes the limits of a running quota together with its reservation, for `set`. */
#pragma once
#include "ledger/ledger.h"

/* Takes or gives up the memory that the change asks for, on all GPUs or on none, and then stores the change.
 * A lower memory limit also lowers the reservation. */
bool change_limits_and_reserve(struct ledger *ledger, const struct limits *change, struct error *error);
