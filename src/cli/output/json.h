/* Writes indented JSON as a stream. The key is NULL for the root and inside an array. Strings are sanitized.
 */
#pragma once
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

struct json {
    FILE *out;
    int depth;
    bool has_items;
    bool is_signed; /* for jansson, which rejects a count above INT64_MAX */
};

void json_begin(struct json *json, const char *key, char bracket);
void json_end(struct json *json, char bracket);

void json_bool(struct json *json, const char *key, bool value);
void json_text(struct json *json, const char *key, const char *value);        /* NULL is null */
void json_text_or_null(struct json *json, const char *key, const char *text); /* null for "" */
void json_count(struct json *json, const char *key, uint64_t value);          /* UINT64_MAX is null */
void json_index(struct json *json, const char *key, int64_t value);           /* a negative one is null */
void json_number(struct json *json, const char *key, double value);           /* NaN is null */
void json_time(struct json *json, const char *key, int64_t nanoseconds);      /* as seconds; 0 is null */
