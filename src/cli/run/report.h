/* What `run --report` says when the command has ended: exact peaks, refusals and GPU time. */
#pragma once
#include <stdio.h>

#include "node/quotas.h"

void report_as_text(FILE *out, const struct quota_list *ancestors, double seconds);
void report_as_json(FILE *out, const struct quota_list *ancestors, double seconds);
