#include "cli/output/record_json.h"

#include <math.h>

#include "cli/output/quota_json.h"
#include "node/proc.h"
#include "util/math.h"

static void json_who(struct json *json, const struct record *record)
{
    char command[LEDGER_RUN_COMMAND];
    record_command(record, command, sizeof command);
    json_text(json, "name", record->header.name);
    json_text(json, "user", user_text(record->owner).text);
    json_count(json, "uid", record->owner);
    json_index(json, "pid", record_pid(record) ? record_pid(record) : -1);
    json_text_or_null(json, "command", command);
    int32_t priority = record->header.priority;
    json_text(json, "priority", priority_word(PRIORITY_NORMAL + (priority > 0) - (priority < 0)));
}

static void json_waiter(struct json *json, const struct record *record, int64_t now)
{
    const struct record_gpu *end = record->gpus + record->header.gpu_count;
    uint64_t most = 0;
    bool is_exclusive = false;
    for (const struct record_gpu *gpu = record->gpus; gpu < end; gpu++) {
        most = max_u64(most, gpu->reserved);
        is_exclusive |= gpu->flags & RECORD_GPU_EXCLUSIVE;
    }
    json_begin(json, NULL, '{');
    json_who(json, record);
    json_count(json, "gpus", record->header.gpus_wanted);
    json_count(json, "reserved_bytes", most);
    json_bool(json, "exclusive", is_exclusive);
    json_number(json, "waiting_seconds", (double)max_i64(now - record->header.queued_at, 0) / SECOND);
    json_bool(json, "stopped", record_is_stopped(&record->header, now));
    json_bool(json, "waking", record->header.flags & RECORD_IS_WAKING);
    json_begin(json, "candidates", '[');
    for (const struct record_gpu *gpu = record->gpus; gpu < end; gpu++) {
        json_begin(json, NULL, '{');
        json_gpu_id(json, &gpu->id);
        json_count(json, "reserved_bytes", gpu->reserved);
        json_end(json, '}');
    }
    json_end(json, ']');
    json_end(json, '}');
}

void json_queue(struct json *json, const struct record_list *records)
{
    int64_t now = clock_host_ns();
    json_begin(json, "queue", '[');
    for (size_t i = 0; i < records->count && record_is_queued(&records->items[i].header); i++)
        json_waiter(json, &records->items[i], now);
    json_end(json, ']');
}

void json_record(struct json *json, const struct record *record)
{
    bool gives_use = !(record->header.flags & RECORD_OF_PROCESS);
    json_begin(json, NULL, '{');
    json_who(json, record);
    json_text(json, "state", record_state_name(record));
    json_time(json, "started_at", record->header.started_at);
    json_idle(json, record_active_at(record));
    json_begin(json, "gpus", '[');
    for (const struct record_gpu *gpu = record->gpus; gpu < record->gpus + record->header.gpu_count; gpu++) {
        json_begin(json, NULL, '{');
        json_gpu_id(json, &gpu->id);
        json_count(json, "limit_bytes", gpu->limit);
        json_count(json, "used_bytes", gives_use ? gpu->used : UINT64_MAX);
        json_count(json, "peak_bytes", gives_use ? gpu->peak : UINT64_MAX);
        json_count(json, "reserved_bytes", gpu->reserved);
        json_count(json, "held_bytes", gives_use ? gpu->held : UINT64_MAX);
        json_count(json, "suspended_bytes", gives_use ? gpu->suspended : UINT64_MAX);
        json_bool(json, "exclusive", gpu->flags & RECORD_GPU_EXCLUSIVE);
        json_end(json, '}');
    }
    json_end(json, ']');
    json_end(json, '}');
}
