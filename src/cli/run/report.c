#include "cli/run/report.h"

#include <inttypes.h>

#include "cli/explain/explain.h"
#include "cli/output/quota_json.h"
#include "ledger/ledger.h"
#include "quota/paths.h"
#include "util/clock.h"

static const struct pool {
    uint32_t framework, sign;
    const char *name, *remedy;
} pools[] = {
    {FRAMEWORK_JAX, SLOT_PREALLOCATED, "JAX", "set XLA_PYTHON_CLIENT_PREALLOCATE=false to measure that"},
    {FRAMEWORK_TENSORFLOW, SLOT_PREALLOCATED, "TensorFlow",
     "set TF_FORCE_GPU_ALLOW_GROWTH=true to measure that"},
    {FRAMEWORK_VLLM, SLOT_HELD_BULK, "vLLM", "it fills --gpu-memory-utilization of the total with cache"},
};

/* The framework whose pool makes up most of this GPU's peak, or NULL. */
static const struct pool *pool_on(const struct gpu_snapshot *gpu)
{
    for (const struct pool *pool = pools; pool < pools + COUNT_OF(pools); pool++) {
        uint64_t peaks = 0;
        for (const struct process_snapshot *process = gpu->processes;
             process < gpu->processes + gpu->process_count; process++)
            if (process->flags & pool->framework && process->flags & pool->sign)
                peaks += process->peak;
        if (peaks > gpu->peak / 2)
            return pool;
    }
    return NULL;
}

static void print_processes(FILE *out, const struct gpu_snapshot *gpu)
{
    fprintf(out, "    %8s %4s %10s %8s %10s  COMMAND\n", "PID", "RANK", "PEAK", "REFUSED", "GPU TIME");
    for (const struct process_snapshot *process = gpu->processes;
         process < gpu->processes + gpu->process_count; process++) {
        char rank[16] = "-";
        if (rank_of(process->rank, process->local_rank) >= 0)
            str_format(rank, sizeof rank, "%d", rank_of(process->rank, process->local_rank));
        fprintf(out, "    %8d %4s %10s %8" PRIu64 " %8.2f s  %s\n",
                process->pid ? process->pid : process->id.pid, rank, size_text(process->peak).text,
                process->refusals, (double)process->gpu_ns / SECOND, process->command);
    }
}

static void print_gpu(FILE *out, const struct quota_list *lineage, const struct gpu_snapshot *gpu)
{
    uint64_t limit = ancestors_limit(lineage, 0, &gpu->id), excess = excess_on(lineage->items, gpu);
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
    print_processes(out, gpu);
    const struct pool *pool = pool_on(gpu);
    if (pool)
        fprintf(out, "    This peak is %s's preallocation, not what the job needs; %s.\n", pool->name,
                pool->remedy);
}

void report_as_text(FILE *out, const struct quota_list *lineage, double seconds)
{
    const struct quota_snapshot *quota = lineage->items;
    bool used_any = false;
    fprintf(out, "gpuquota report for %s: %.2f s elapsed\n", quota_name(quota->path).text, seconds);
    for (const struct gpu_snapshot *gpu = quota->gpus; gpu < quota->gpus + quota->gpu_count; gpu++)
        if (gpu->process_count || gpu->peak || gpu->driver_failures) {
            print_gpu(out, lineage, gpu);
            used_any = true;
        }
    if (!used_any)
        fprintf(out, "  No GPU memory was used.\n");
}

void report_as_json(FILE *out, const struct quota_list *lineage, double seconds)
{
    const struct quota_snapshot *quota = lineage->items;
    struct json json = {.out = out};
    json_begin(&json, NULL, '{');
    json_quota(&json, quota, true);
    json_number(&json, "elapsed_seconds", seconds);
    json_begin(&json, "preallocations", '[');
    for (const struct gpu_snapshot *gpu = quota->gpus; gpu < quota->gpus + quota->gpu_count; gpu++) {
        const struct pool *pool = pool_on(gpu);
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
