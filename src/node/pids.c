#include "node/pids.h"

#include <stdlib.h>

/* Returns how many there are. The list may be NULL. */
static size_t list_processes(struct scan *scan, struct process_snapshot **list)
{
    size_t count = 0;
    for (size_t i = 0; i < scan->count; i++) {
        struct quota_snapshot *snapshot = &scan->quotas[i]->snapshot;
        for (struct gpu_snapshot *gpu = snapshot->gpus; gpu < snapshot->gpus + snapshot->gpu_count; gpu++)
            for (size_t j = 0; j < gpu->process_count; j++, count++)
                if (list)
                    list[count] = &gpu->processes[j];
    }
    return count;
}

void find_pids(struct scan *scan)
{
    size_t count = list_processes(scan, NULL);
    struct process_snapshot **processes = calloc(count + 1, sizeof(void *));
    const struct process_id **ids = calloc(count + 1, sizeof(void *));
    int32_t *pids = calloc(count + 1, sizeof *pids);
    if (processes && ids && pids) {
        count = list_processes(scan, processes);
        for (size_t i = 0; i < count; i++)
            ids[i] = &processes[i]->id;
        process_translate(ids, pids, count);
        for (size_t i = 0; i < count; i++)
            processes[i]->pid = pids[i];
    }
    free(processes);
    free(ids);
    free(pids);
}
