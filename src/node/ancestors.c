#include "node/ancestors.h"

#include "util/math.h"

bool lineage_read(struct quota_list *lineage, const char *path, struct error *error)
{
    *lineage = (struct quota_list){0};
    if (!quotas_add(lineage, path, SNAPSHOT_FAILURES, error))
        return false;
    char parent[LEDGER_PATH];
    struct error ignored;
    do
        str_copy(parent, sizeof parent, lineage->views[lineage->count - 1].parent);
    while (*parent && lineage->count < LEVELS_MAX &&
           quotas_add(lineage, parent, SNAPSHOT_FAILURES, &ignored));
    return true;
}

uint64_t lineage_limit(const struct quota_list *lineage, size_t first, const struct gpu_id *id)
{
    uint64_t limit = NO_LIMIT;
    for (size_t level = first; level < lineage->count; level++)
        for (size_t i = 0; i < lineage->views[level].gpu_count; i++)
            if (gpu_id_equal(&lineage->views[level].gpus[i].id, id))
                limit = min_u64(limit, lineage->views[level].gpus[i].limit);
    return limit;
}
