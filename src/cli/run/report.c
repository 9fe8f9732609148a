#include "cli/run/report.h"

#include <inttypes.h>

#include "cli/explain/explain.h"
#include "cli/output/quota_json.h"
#include "cli/output/text.h"
#include "ledger/ledger.h"
#include "quota/frameworks.h"
#include "quota/paths.h"
#include "util/clock.h"

/* The framework whose pool makes up most of this GPU's peak, or NULL. */
static const struct framework *pool_on(const struct gpu_snapshot *gpu)
{
    for (const struct framework *pool = frameworks; pool < frameworks + framework_count; pool++) {
        uint64_t peaks = 0;
        for (const struct process_snapshot *process = gpu->processes;
             process < gpu->processes + gpu->process_count; process++)
            if (process->flags & pool->flag && process->flags & pool->pool_flag)
                peaks += process->peak;
        if (peaks > gpu->peak / 2)
            return pool;
    }
    return NULL;
}

static void print_gpu(FILE *out, const struct quota_list *ancestors, const struct gpu_snapshot *gpu)
{
    uint64_t limit = ancestors_limit(ancestors, 0, &gpu->id), excess = excess_on(ancestors->items, gpu);
    fprintf(out, "  %s: peak %s (%" PRIu64 " bytes)", gpu_label(&gpu->id).text, size_text(gpu->peak).text,
            gpu->peak);
    if (limit != NO_LIMIT)
        fprintf(out, " of %s", size_text(limit).text);
    if (excess)
        fprintf(out, ", %s over the limit", size_text(excess).text);
    fprintf(out, ", %" PRIu64 " refused", gpu->refusals);
    if (gpu->driver_failures)
        fprintf(out, ", %" PRIu64 " failed in the driver", gpu->driver_failures);
    fprintf(out, ", GPU time %.2f s", (double)gpu->gpu_ns / SECOND);
    if (gpu->wait_ns)
        fprintf(out, ", waited %.2f s", (double)gpu->wait_ns / SECOND);
    fprintf(out, "\n");
    struct process_table table = {out, 4, .columns = COLUMN_RANK | COLUMN_HISTORY};
    for (size_t i = 0; i < gpu->process_count; i++)
        print_process(&table, &gpu->processes[i], "");
    const struct framework *pool = pool_on(gpu);
    if (pool)
        fprintf(out, "    This peak is %s's preallocation, not what the job needs; %s.\n", pool->name,
                pool->pool_advice);
}

void report_as_text(FILE *out, const struct quota_list *ancestors, double seconds)
{
    const struct quota_snapshot *quota = ancestors->items;
    bool used_any = false;
    fprintf(out, "gpuquota report for %s: %.2f s elapsed\n", quota_name(quota->path).text, seconds);
    for (const struct gpu_snapshot *gpu = quota->gpus; gpu < quota->gpus + quota->gpu_count; gpu++)
        if (gpu->process_count || gpu->peak || gpu->driver_failures) {
            print_gpu(out, ancestors, gpu);
            used_any = true;
        }
    print_uncounted(out, quota);
    if (!used_any && !quota->has_uncounted)
        fprintf(out, "  No GPU memory was used.\n");
}

void report_as_json(FILE *out, const struct quota_list *ancestors, double seconds)
{
    const struct quota_snapshot *quota = ancestors->items;
    struct json json = {.out = out};
    json_begin(&json, NULL, '{');
    json_quota(&json, quota, true);
    json_number(&json, "elapsed_seconds", seconds);
    json_begin(&json, "preallocations", '[');
    for (const struct gpu_snapshot *gpu = quota->gpus; gpu < quota->gpus + quota->gpu_count; gpu++) {
        const struct framework *pool = pool_on(gpu);
        if (!pool)
            continue;
        json_begin(&json, NULL, '{');
        json_gpu_id(&json, &gpu->id);
        json_text(&json, "framework", pool->name);
        json_end(&json, '}');
    }
    json_end(&json, ']');
    json_end(&json, '}');
}
