/* The metrics, as docs/monitoring.md lists them, in Prometheus's text format or as JSON. */
#pragma once
#include <stdio.h>

#include "node/overview.h"

struct metrics_format {
    bool as_json, with_hami_names;
};

/* False if memory ran out. */
bool metrics_write(FILE *out, const struct overview *overview, struct metrics_format style);
