#include "cli/output/quota_json.h"

#include <math.h>
#include <sys/wait.h>

#include "config/parse.h"
#include "config/settings.h"
#include "node/quotas.h"
#include "quota/paths.h"
#include "util/clock.h"
#include "util/math.h"

void json_gpu_id(struct json *json, const struct gpu_id *id)
{
    json_text(json, "uuid", uuid_text(id->uuid, 32).text);
    json_index(json, "index", id->index);
    json_index(json, "mig_instance", (int64_t)id->instance - 1);
}

void json_kinds(struct json *json, const uint64_t bytes[KIND_COUNT])
{
    json_count(json, "context_bytes", bytes[KIND_CONTEXT]);
    json_count(json, "data_bytes", bytes[KIND_DATA]);
    json_count(json, "shared_bytes", bytes[KIND_SHARED]);
    json_count(json, "managed_bytes", bytes[KIND_MANAGED]);
}

void json_idle(struct json *json, int64_t active_at)
{
    int64_t idle = active_at > 0 ? max_i64(clock_ns(CLOCK_REALTIME) - active_at, 0) : -1;
    json_number(json, "idle_seconds", idle < 0 ? NAN : (double)idle / SECOND);
}

static void json_times(struct json *json, uint64_t gpu_ns, uint64_t wait_ns)
{
    json_number(json, "gpu_seconds", (double)gpu_ns / SECOND);
    json_number(json, "wait_seconds", (double)wait_ns / SECOND);
}

static void json_share(struct json *json, uint32_t share)
{
    json_number(json, "compute_percent", share ? share * 100.0 / SHARE_WHOLE : NAN);
}

static void json_process(struct json *json, const struct process_snapshot *process)
{
    json_begin(json, NULL, '{');
    json_index(json, "pid", process->pid ? process->pid : -1);
    json_index(json, "own_pid", process->id.pid);
    json_text(json, "command", process->command);
    json_index(json, "rank", process->rank);
    json_index(json, "local_rank", process->local_rank);
    json_bool(json, "alive", process->alive);
    json_count(json, "used_bytes", process->used);
    json_count(json, "peak_bytes", process->peak);
    json_count(json, "suspended_bytes", process->suspended);
    json_kinds(json, process->bytes);
    json_count(json, "refusals", process->refusals);
    json_times(json, process->gpu_ns, process->wait_ns);
    json_idle(json, process->alive ? process->active_at : 0);
    json_end(json, '}');
}

static void json_gpu(struct json *json, const struct gpu_snapshot *gpu, bool with_ended)
{
    json_begin(json, NULL, '{');
    json_gpu_id(json, &gpu->id);
    json_count(json, "size_bytes", gpu->id.size);
    json_count(json, "limit_bytes", gpu->limit);
    json_count(json, "used_bytes", gpu->used);
    json_count(json, "free_bytes", gpu->limit == NO_LIMIT ? NO_LIMIT : saturating_sub(gpu->limit, gpu->used));
    json_count(json, "peak_bytes", gpu->peak);
    json_count(json, "reserved_bytes", gpu->reserved);
    json_count(json, "held_bytes", gpu->held);
    json_count(json, "shortfall_bytes", reservation_shortfall(gpu->reserved, gpu->used, gpu->held));
    json_count(json, "suspended_bytes", gpu->suspended);
    json_bool(json, "closed", gpu->is_closed);
    json_kinds(json, gpu->bytes);
    json_count(json, "refusals", gpu->refusals);
    json_count(json, "overruns", gpu->overruns);
    json_count(json, "driver_failures", gpu->driver_failures);
    json_share(json, gpu->compute);
    json_times(json, gpu->gpu_ns, gpu->wait_ns);
    json_begin(json, "processes", '[');
    for (size_t i = 0; i < gpu->process_count; i++)
        if (with_ended || gpu->processes[i].alive)
            json_process(json, &gpu->processes[i]);
    json_end(json, ']');
    json_end(json, '}');
}

static void json_memory_limit(struct json *json, const char *gpu, uint64_t amount)
{
    json_begin(json, NULL, '{');
    json_text(json, "gpu", gpu);
    json_count(json, "bytes", amount < LIMIT_FRACTION ? amount : NO_LIMIT);
    json_number(json, "percent",
                amount & LIMIT_FRACTION ? (double)(amount & ~LIMIT_FRACTION) * 100 / LIMIT_WHOLE : NAN);
    json_end(json, '}');
}

void json_amounts(struct json *json, const char *key, const struct limits *limits)
{
    json_begin(json, key, '[');
    if (limits->memory & ~LIMIT_NONE)
        json_memory_limit(json, NULL, limits->memory);
    for (uint32_t i = 0; i < limits->gpu_limit_count; i++)
        json_memory_limit(json, selector_text(&limits->gpu_limits[i].gpu).text, limits->gpu_limits[i].amount);
    json_end(json, ']');
}

void json_limits(struct json *json, const struct limits *limits)
{
    json_amounts(json, "memory_limits", limits);
    json_count(json, "total_memory_bytes", limits->total ? limits->total : NO_LIMIT);
    if (limits->allowed.is_given) {
        json_begin(json, "allowed_gpus", '[');
        for (uint32_t i = 0; i < limits->allowed.count; i++)
            json_text(json, NULL, selector_text(&limits->allowed.gpus[i]).text);
        json_end(json, ']');
    } else {
        json_text(json, "allowed_gpus", NULL);
    }
    json_count(json, "headroom_bytes", limits->headroom);
    json_share(json, limits->compute);
    json_text(json, "compute_policy",
              option_word(OPTION_COMPUTE_POLICY, limits->options[OPTION_COMPUTE_POLICY]));
    json_number(json, "idle_suspend_seconds",
                limits->idle_suspend ? (double)limits->idle_suspend / SECOND : NAN);
    json_text(json, "mode", option_word(OPTION_MODE, limits->options[OPTION_MODE]));
    json_text(json, "managed", option_word(OPTION_MANAGED, limits->options[OPTION_MANAGED]));
}

static void json_uncounted(struct json *json, const struct quota_snapshot *quota)
{
    if (!quota->has_uncounted) {
        json_text(json, "uncounted", NULL);
        return;
    }
    json_begin(json, "uncounted", '{');
    json_time(json, "time", quota->uncounted.at);
    json_bool(json, "refused", quota->uncounted.was_refused);
    json_text(json, "reason", quota->uncounted.reason);
    json_end(json, '}');
}

static double last_swap_seconds(struct swaps swaps)
{
    return swaps.count ? (double)swaps.last_ns / SECOND : NAN;
}

static void json_suspension(struct json *json, const struct quota_snapshot *quota)
{
    json_bool(json, "awaits_resume", quota->awaits_resume);
    json_bool(json, "waking", quota->is_waking);
    json_count(json, "suspends", quota->suspends.count);
    json_count(json, "wakes", quota->wakes.count);
    json_number(json, "suspend_seconds", (double)quota->suspends.total_ns / SECOND);
    json_number(json, "wake_seconds", (double)quota->wakes.total_ns / SECOND);
    json_number(json, "last_suspend_seconds", last_swap_seconds(quota->suspends));
    json_number(json, "last_wake_seconds", last_swap_seconds(quota->wakes));
    if (!quota->suspend_refusal.at) {
        json_text(json, "suspend_refusal", NULL);
        return;
    }
    json_begin(json, "suspend_refusal", '{');
    json_time(json, "time", quota->suspend_refusal.at);
    json_text(json, "reason", quota->suspend_refusal.reason);
    json_end(json, '}');
}

void json_quota(struct json *json, const struct quota_snapshot *quota, bool with_ended_processes)
{
    int status = quota->wait_status;
    json_text(json, "name", quota_name(quota->path).text);
    json_text(json, "ledger", quota->path);
    json_text(json, "parent", *quota->parent ? quota_name(quota->parent).text : NULL);
    json_bool(json, "active", quota->active);
    json_text(json, "state", quota_state_name(quota));
    json_time(json, "started_at", snapshot_started_at(quota));
    json_idle(json, snapshot_active_at(quota));
    json_text(json, "command", quota->run_started_at || quota->is_waiting ? quota->command : NULL);
    json_index(json, "exit_code", quota->run_ended_at && WIFEXITED(status) ? WEXITSTATUS(status) : -1);
    json_index(json, "signal", quota->run_ended_at && WIFSIGNALED(status) ? WTERMSIG(status) : -1);
    json_limits(json, &quota->limits);
    json_text(json, "priority", priority_word(quota->limits.options[OPTION_PRIORITY]));
    json_uncounted(json, quota);
    json_suspension(json, quota);
    json_begin(json, "gpus", '[');
    for (size_t i = 0; i < quota->gpu_count; i++)
        json_gpu(json, &quota->gpus[i], with_ended_processes);
    json_end(json, ']');
}
