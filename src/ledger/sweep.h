/* The sweep: refunds what dead members and abandoned shares hold on one GPU. */
#pragma once
#include "ledger/member.h"

/* Without a writer, it takes a seat for the moment if it finds work. */
void ledger_sweep(struct ledger *ledger, int gpu, const struct seat *writer, const struct witness *witness);
