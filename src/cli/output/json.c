#include "cli/output/json.h"

#include <inttypes.h>
#include <math.h>

#include "util/clock.h"
#include "util/math.h"
#include "util/str.h"

static void start_item(struct json *json, const char *key)
{
    if (json->depth > 0)
        fprintf(json->out, "%s\n%*s", json->has_items ? "," : "", 2 * json->depth, "");
    if (key)
        fprintf(json->out, "\"%s\": ", key);
    json->has_items = true;
}

void json_begin(struct json *json, const char *key, char bracket)
{
    start_item(json, key);
    fputc(bracket, json->out);
    json->depth++;
    json->has_items = false;
}

void json_end(struct json *json, char bracket)
{
    json->depth--;
    if (json->has_items)
        fprintf(json->out, "\n%*s", 2 * json->depth, "");
    fprintf(json->out, "%c%s", bracket, json->depth ? "" : "\n");
    json->has_items = true;
}

void json_bool(struct json *json, const char *key, bool value)
{
    start_item(json, key);
    fputs(value ? "true" : "false", json->out);
}

void json_text(struct json *json, const char *key, const char *value)
{
    if (!value) {
        start_item(json, key);
        fputs("null", json->out);
        return;
    }
    char text[4096];
    str_copy(text, sizeof text, value);
    str_sanitize(text);
    start_item(json, key);
    fputc('"', json->out);
    for (const char *at = text; *at; at++) {
        if (*at == '"' || *at == '\\')
            fputc('\\', json->out);
        fputc(*at, json->out);
    }
    fputc('"', json->out);
}

void json_text_or_null(struct json *json, const char *key, const char *text)
{
    json_text(json, key, *text ? text : NULL);
}

void json_count(struct json *json, const char *key, uint64_t value)
{
    start_item(json, key);
    if (value == UINT64_MAX)
        fputs("null", json->out);
    else
        fprintf(json->out, "%" PRIu64, json->is_signed ? min_u64(value, INT64_MAX) : value);
}

void json_index(struct json *json, const char *key, int64_t value)
{
    json_count(json, key, value < 0 ? UINT64_MAX : (uint64_t)value);
}

void json_number(struct json *json, const char *key, double value)
{
    start_item(json, key);
    if (isfinite(value))
        fprintf(json->out, "%.15g", value);
    else
        fputs("null", json->out);
}

void json_time(struct json *json, const char *key, int64_t nanoseconds)
{
    json_number(json, key, nanoseconds ? (double)nanoseconds / SECOND : NAN);
}
