#include "node/pids.h"

#include <stdlib.h>

/* Returns how many there are. The list may be NULL. */
static size_t list_processes(struct findings *findings, struct process_snapshot **list)
{
    size_t count = 0;
    for (size_t i = 0; i < findings->count; i++) {
        struct quota_snapshot *view = &findings->quotas[i]->view;
        for (struct gpu_snapshot *gpu = view->gpus; gpu < view->gpus + view->gpu_count; gpu++)
            for (size_t j = 0; j < gpu->process_count; j++, count++)
                if (list)
                    list[count] = &gpu->processes[j];
    }
    return count;
}

void find_pids(struct findings *findings)
{
    size_t count = list_processes(findings, NULL);
    struct process_snapshot **processes = calloc(count + 1, sizeof(void *));
    const struct process_id **ids = calloc(count + 1, sizeof(void *));
    int32_t *pids = calloc(count + 1, sizeof *pids);
    if (processes && ids && pids) {
        count = list_processes(findings, processes);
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
