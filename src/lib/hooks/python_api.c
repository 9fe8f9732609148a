#include "lib/hooks/python_api.h"

#include <stdlib.h>

#include "lib/memory/memory.h"
#include "nvidia/rm_ioctl.h"
#include "quota/paths.h"
#include "util/file.h"

/* The program need not have opened a GPU yet. */
static struct hierarchy *start(struct error *error)
{
    if (!is_bypassed)
        return runtime_start(-1, error);
    fail(error, "another copy of libgpuquota.so is the active one in this process; upgrade that copy");
    return NULL;
}

/* Locked. NULL unless the entry has counts. */
static struct gpu *counted_gpu(const struct ledger *ledger, int entry)
{
    struct gpu_id id;
    return ledger_gpu_is_counted(ledger, entry) && ledger_gpu_id(ledger, entry, &id) ? gpu_register(&id)
                                                                                     : NULL;
}

static void reap(struct hierarchy *hierarchy)
{
    int fd = file_open(CONTROL_DEVICE, O_RDONLY, 0);
    runtime_lock();
    for (int entry = 0; entry < ledger_gpu_count(hierarchy->levels); entry++) {
        struct gpu *gpu = counted_gpu(hierarchy->levels, entry);
        if (gpu)
            gpu_reap(hierarchy, gpu, fd, REAP_NOW);
    }
    runtime_unlock();
    file_close(fd);
}

/* With an interval, the peaks are its own. `gpus` may be NULL. */
static bool read_figures(const struct ledger *ledger, const struct ledger_interval *interval,
                         struct api_figures *figures, struct gpu **gpus, struct error *error)
{
    str_copy(figures->name, sizeof figures->name, quota_name(ledger->path).text);
    figures->gpu_count = 0;
    runtime_lock();
    bool is_valid = ledger_is_intact(ledger);
    for (int entry = 0; is_valid && entry < ledger_gpu_count(ledger); entry++) {
        struct gpu *gpu = counted_gpu(ledger, entry);
        struct totals totals = {0};
        if (!gpu)
            continue;
        is_valid = interval ? ledger_interval_peak(interval, entry, &totals.peak)
                            : ledger_totals(ledger, entry, &totals);
        if (gpus)
            gpus[figures->gpu_count] = gpu;
        struct api_gpu *row = &figures->gpus[figures->gpu_count++];
        *row = (struct api_gpu){.size = gpu->id.size,
                                .used = totals.used,
                                .peak = totals.peak,
                                .index = gpu->id.index,
                                .mig_instance = (int32_t)(gpu->id.instance - 1)};
        str_copy(row->uuid, sizeof row->uuid, uuid_text(gpu->id.uuid, 32).text);
    }
    runtime_unlock();
    return is_valid || fail_for_damage(ledger, error);
}

bool gpuquota_usage(struct api_figures *figures, struct error *error)
{
    struct caller_state caller = runtime_enter();
    struct gpu *gpus[LEDGER_GPUS] = {0};
    struct hierarchy *hierarchy = start(error);
    if (hierarchy)
        reap(hierarchy);
    bool done = hierarchy && read_figures(hierarchy->levels, NULL, figures, gpus, error);
    for (size_t i = 0; done && i < LEDGER_GPUS && gpus[i]; i++) {
        struct api_gpu *row = &figures->gpus[i];
        row->free_bytes = memory_free_in_hierarchy(hierarchy, gpus[i], &row->limit);
        if (row->free_bytes == NO_LIMIT)
            row->limit = NO_LIMIT;
    }
    runtime_leave(caller);
    return done;
}

bool gpuquota_mark(const char *label, struct error *error)
{
    struct caller_state caller = runtime_enter();
    const struct hierarchy *hierarchy = start(error);
    if (hierarchy)
        profile_mark(hierarchy, label);
    runtime_leave(caller);
    return hierarchy != NULL;
}

static struct ledger_interval *open_interval(struct hierarchy *hierarchy, struct error *error)
{
    reap(hierarchy);
    struct ledger_interval *interval = malloc(sizeof *interval);
    runtime_lock();
    bool is_open = interval ? ledger_interval_open(hierarchy->levels, interval, error)
                            : fail(error, "no memory to measure a peak");
    runtime_unlock();
    if (is_open)
        return interval;
    free(interval);
    return NULL;
}

struct ledger_interval *gpuquota_peak_open(struct error *error)
{
    struct caller_state caller = runtime_enter();
    struct hierarchy *hierarchy = start(error);
    struct ledger_interval *interval = hierarchy ? open_interval(hierarchy, error) : NULL;
    runtime_leave(caller);
    return interval;
}

bool gpuquota_peak_read(const struct ledger_interval *interval, struct api_figures *figures,
                        struct error *error)
{
    struct caller_state caller = runtime_enter();
    bool done = read_figures(interval->ledger, interval, figures, NULL, error);
    runtime_leave(caller);
    return done;
}

void gpuquota_peak_close(struct ledger_interval *interval)
{
    struct caller_state caller = runtime_enter();
    runtime_lock();
    ledger_interval_close(interval);
    runtime_unlock();
    free(interval);
    runtime_leave(caller);
}
