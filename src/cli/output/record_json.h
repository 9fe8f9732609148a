/* What the records in the node directory say, as JSON. */
#pragma once
#include "cli/output/json.h"
#include "node/records.h"

/* The key "queue", with the waiters in order. */
void json_queue(struct json *json, const struct record_list *records);

/* An object for a running quota. */
void json_record(struct json *json, const struct record *record);
