/* A quota in JSON, as docs/monitoring.md describes it. Keys may be added, but never removed or changed. */
#pragma once
#include "cli/output/json.h"
#include "ledger/snapshot.h"

/* Each writes keys into the object that is open. */
void json_gpu_id(struct json *json, const struct gpu_id *id);
void json_idle(struct json *json, int64_t active_at); /* null for 0 */
void json_kinds(struct json *json, const uint64_t bytes[KIND_COUNT]);
void json_quota(struct json *json, const struct quota_snapshot *quota, bool with_ended_processes);

/* The keys for all settings but the priority and the reservation; and the memory limits alone. */
void json_limits(struct json *json, const struct limits *limits);
void json_amounts(struct json *json, const char *key, const struct limits *limits);
