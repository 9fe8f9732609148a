/* Writes families of labelled numbers in Prometheus's text format, or as JSON. */
#pragma once
#include <stddef.h>

#include "cli/output/json.h"

enum {
    LABELS_MAX = 12
};

/* Rendered once, since the same labels go with many numbers. A zeroed set is empty. */
struct labels {
    size_t count;
    const char *names[LABELS_MAX];
    char *values[LABELS_MAX];
    char *text;
    bool is_incomplete; /* memory ran out */
};

/* The value is copied and sanitized. An empty one is left out, which to Prometheus is the same. */
void labels_add(struct labels *labels, const char *name, const char *value);
void labels_add_number(struct labels *labels, const char *name, int64_t value); /* unless it is negative */
void labels_free(struct labels *labels);

struct metric_writer {
    struct json json;
    bool as_json;
    const char *family; /* the one being written */
};

struct metric_writer metric_writer_start(FILE *out, bool as_json);

/* The type is counter if the name ends in _total, and gauge otherwise. */
void metric_writer_family(struct metric_writer *writer, const char *name, const char *help);

/* NaN stands for a figure that is unknown or does not apply, and writes nothing. */
void metric_writer_sample(struct metric_writer *writer, const struct labels *labels, double value);
void metric_writer_end(struct metric_writer *writer);
