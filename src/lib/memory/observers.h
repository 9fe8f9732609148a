/* For parts that keep a record of their own beside the ledger. */
#pragma once
#include "lib/memory/allocation.h"

/* Called after a block has been charged or refunded, on the thread that did it, with the session
 * lock held. */
typedef void observer(const struct allocation *block, bool is_charge);

void observers_add(observer *function);
void observers_tell(const struct allocation *block, bool is_charge);
