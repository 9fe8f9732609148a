/* The metrics, as docs/monitoring.md lists them, in Prometheus's text format or as JSON. */
#pragma once
#include <stdio.h>

#include "node/overview.h"

struct sample_style {
    bool as_json, with_hami_names;
};

/* False if memory ran out. */
bool write_samples(FILE *out, const struct overview *overview, struct sample_style style);
