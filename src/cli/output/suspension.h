/* What `status` and `explain` say about a quota's suspension. */
#pragma once
#include <stdio.h>

#include "ledger/snapshot.h"

/* Indented lines on what it waits for, its swaps, and why it was last not suspended; often none. */
void print_suspension(FILE *out, const struct quota_snapshot *quota);

/* To follow a process's command: " (suspended, 4 GiB on the host)", or "". */
struct short_text suspension_remark(const struct process_snapshot *process);
