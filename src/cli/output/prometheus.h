/* Writes families of labelled numbers in Prometheus's text format, or as JSON. */
#pragma once
#include <stddef.h>

#include "cli/output/json.h"

enum {
    LABELS_MOST = 12
};

/* Rendered once, since the same labels go with many numbers. A zeroed set is empty. */
struct labels {
    size_t count;
    const char *names[LABELS_MOST];
    char *values[LABELS_MOST];
    char *text;
    bool is_incomplete; /* memory ran out */
};

/* The value is copied and defused. An empty one is left out, which to Prometheus is the same. */
void labels_add(struct labels *labels, const char *name, const char *value);
void labels_add_number(struct labels *labels, const char *name, int64_t value); /* unless it is negative */
void labels_free(struct labels *labels);

struct exposition {
    struct json json;
    bool as_json;
    const char *family; /* the open one */
};

struct exposition exposition_start(FILE *out, bool as_json);

/* A name that ends in _total is a counter's, any other a gauge's. */
void exposition_family(struct exposition *exposition, const char *name, const char *help);

/* NaN stands for a figure that is unknown or does not apply, and writes nothing. */
void exposition_sample(struct exposition *exposition, const struct labels *labels, double value);
void exposition_end(struct exposition *exposition);
