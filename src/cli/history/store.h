/* The directory that holds a user's past runs, one JSON file each. A file appears whole, by rename, so no
 * writer waits for another, and a kill damages nothing. docs/design.md has the format. */
#pragma once
#include <jansson.h>

#include "ledger/ledger.h"

enum {
    HISTORY_VERSION = 1,
    HISTORY_KEPT = 1000,
};

/* False if neither XDG_STATE_HOME nor HOME gives one. */
bool history_directory(char directory[LEDGER_PATH], struct error *error);

/* Creates the directory if need be. It must be this user's alone. */
bool history_is_writable(struct error *error);

/* The names sort by the time of submission. */
struct short_text history_file_name(int64_t submitted_at, uint32_t random);

/* Creates or replaces a file, and now and then removes the oldest ones. A failure is silent. */
void history_store(const char *directory, const char *name, const char *text, size_t size);

/* Visits the entries, the newest first, for as long as the visitor returns true. It leaves out runs that are
 * in progress, and warns of files that it cannot read. False if there is no history to read. */
bool history_walk(bool (*visit)(json_t *entry, void *context), void *context, struct error *error);

/* A member of the entry's summary: "" or NaN if it is null. */
const char *run_text(const json_t *entry, const char *key);
double run_number(const json_t *entry, const char *key);

bool run_is_out_of_memory(const json_t *entry);

/* When the entry was last brought up to date, in seconds since 1970. */
double run_last_seen(const json_t *entry);

struct process_id process_from_json(const json_t *object);

/* On stdout, in the style of the other commands. */
void print_json_value(const json_t *value);
