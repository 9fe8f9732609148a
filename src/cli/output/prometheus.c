#include "cli/output/prometheus.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "util/str.h"

#define EXACT_INTEGER_MAX 0x1p53

void labels_add(struct labels *labels, const char *name, const char *value)
{
    if (!*value)
        return;
    size_t length = labels->text ? strlen(labels->text) : 0;
    char *copy = labels->count < LABELS_MAX ? strdup(value) : NULL;
    char *text =
        copy ? realloc(labels->text, length + strlen(name) + 2 * strlen(value) + sizeof ",=\"\"") : NULL;
    if (!text) {
        free(copy);
        labels->is_incomplete = true;
        return;
    }
    str_sanitize(copy);
    char *end = stpcpy(stpcpy(stpcpy(text + length, length ? "," : ""), name), "=\"");
    for (const char *at = copy; *at; at++) {
        if (*at == '"' || *at == '\\')
            *end++ = '\\';
        *end++ = *at;
    }
    stpcpy(end, "\"");
    labels->text = text;
    labels->names[labels->count] = name;
    labels->values[labels->count++] = copy;
}

void labels_add_number(struct labels *labels, const char *name, int64_t value)
{
    char text[24];
    str_format(text, sizeof text, "%" PRId64, value);
    labels_add(labels, name, value < 0 ? "" : text);
}

void labels_free(struct labels *labels)
{
    for (size_t i = 0; i < labels->count; i++)
        free(labels->values[i]);
    free(labels->text);
    *labels = (struct labels){0};
}

struct metric_writer metric_writer_start(FILE *out, bool as_json)
{
    struct metric_writer writer = {.json.out = out, .as_json = as_json};
    if (as_json) {
        json_begin(&writer.json, NULL, '{');
        json_begin(&writer.json, "metrics", '[');
    }
    return writer;
}

static void close_list(struct json *json)
{
    json_end(json, ']');
    json_end(json, '}');
}

void metric_writer_family(struct metric_writer *writer, const char *name, const char *help)
{
    struct json *json = &writer->json;
    const char *type = str_ends_with(name, "_total") ? "counter" : "gauge";
    if (writer->as_json) {
        if (writer->family)
            close_list(json);
        json_begin(json, NULL, '{');
        json_text(json, "name", name);
        json_text(json, "type", type);
        json_text(json, "help", help);
        json_begin(json, "samples", '[');
    } else {
        fprintf(json->out, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, type);
    }
    writer->family = name;
}

static void json_sample(struct json *json, const struct labels *labels, double value)
{
    json_begin(json, NULL, '{');
    json_begin(json, "labels", '{');
    for (size_t i = 0; i < labels->count; i++)
        json_text(json, labels->names[i], labels->values[i]);
    json_end(json, '}');
    json_number(json, "value", value);
    json_end(json, '}');
}

void metric_writer_sample(struct metric_writer *writer, const struct labels *labels, double value)
{
    FILE *out = writer->json.out;
    if (isnan(value))
        return;
    if (writer->as_json) {
        json_sample(&writer->json, labels, value);
        return;
    }
    fputs(writer->family, out);
    if (labels->text)
        fprintf(out, "{%s}", labels->text);
    if (value >= 0 && value < EXACT_INTEGER_MAX && value == (double)(uint64_t)value)
        fprintf(out, " %" PRIu64 "\n", (uint64_t)value); /* much faster than %g */
    else
        fprintf(out, " %.15g\n", value);
}

void metric_writer_end(struct metric_writer *writer)
{
    if (!writer->as_json)
        return;
    if (writer->family)
        close_list(&writer->json);
    close_list(&writer->json);
}
