/* The sweep: refunds what dead members and abandoned shares hold on one GPU. */
#pragma once
#include "ledger/slot.h"

/* Without a writer, it takes a seat for the moment if it finds work. */
void ledger_reap(struct ledger *ledger, int gpu, const struct ledger_slot *writer,
                 const struct ctl_file *ctl);

/* Testing a member takes longer the more there are. So where there are many, one process in the whole quota
 * sweeps every tenth of a second, unless a refusal hangs on it. True if it is the caller's turn. */
bool ledger_reap_is_due(struct ledger *ledger, int gpu);

/* The bytes held by members that are exiting, among the first few holders. */
uint64_t ledger_exiting_bytes(const struct ledger *ledger, int gpu, const struct ledger_slot *rm);
