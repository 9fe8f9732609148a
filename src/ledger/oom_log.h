/* The last few failed requests, each with who held what at that moment. */
#pragma once
#include "ledger/ledger.h"

/* Counts the failure and records it. The caller leaves the time and the holders out. Returns its number. */
uint64_t ledger_record_failure(struct ledger *ledger, const struct failure_facts *facts);

/* Notes that the member which failed was later granted a request, so that recovery can be told from death. */
void ledger_note_grant(struct ledger *ledger, uint64_t failure_number, uint64_t bytes);
