#include "node/tree.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "node/quotas.h"

static int compare_with_path(const void *path, const void *item)
{
    return strcmp(path, (*(const struct found_quota *const *)item)->snapshot.path);
}

static const struct found_quota *at_path(const struct scan *scan, const char *path)
{
    struct found_quota **found = bsearch(path, scan->quotas, scan->count, sizeof(void *), compare_with_path);
    return found ? *found : NULL;
}

/* The parent's path is the container's own, so here it is looked for beside the child. A container's files
 * are neighbours in the list. */
static const struct found_quota *parent_in_container(const struct scan *scan, size_t place)
{
    const struct found_quota *quota = scan->quotas[place], *own = NULL;
    const char *file = strrchr(quota->snapshot.parent, '/');
    if (quota->is_container_quota)
        return NULL;
    while (place > 0 && scan->quotas[place - 1]->container.key == quota->container.key)
        place--;
    for (; place < scan->count && scan->quotas[place]->container.key == quota->container.key; place++) {
        const struct found_quota *other = scan->quotas[place];
        if (file && other != quota && str_ends_with(other->snapshot.path, file))
            return other;
        if (other->is_container_quota && (!own || quota_sorts_before(&other->snapshot, &own->snapshot)))
            own = other;
    }
    return own;
}

/* A link is the child's word. It stands if the parent is the same user's, or has seen that
 * user's processes. */
static bool admits(const struct quota_snapshot *parent, uint32_t user)
{
    for (const struct gpu_snapshot *gpu = parent->gpus; gpu < parent->gpus + parent->gpu_count; gpu++)
        for (size_t i = 0; i < gpu->process_count; i++)
            if (gpu->processes[i].id.uid == user)
                return true;
    return parent->owner == user;
}

/* A stored parent that is not believed, or a system quota that was not found, is passed over. */
static const struct found_quota *parent_on_host(const struct scan *scan, const struct found_quota *quota)
{
    struct system_quotas system;
    char path[LEDGER_PATH];
    const struct quota_snapshot *child = &quota->snapshot;
    const struct found_quota *stored = at_path(scan, child->parent);
    bool is_believed =
        stored && stored != quota && !stored->container.key && admits(&stored->snapshot, child->owner);
    config_system_quotas(&ctx->config, child->owner, &system);
    str_copy(path, sizeof path, child->path);
    for (const char *link = is_believed ? child->parent : ""; hierarchy_parent(&system, path, link, path);
         link = "")
        if (at_path(scan, path))
            return at_path(scan, path);
    return NULL;
}

static bool is_too_deep(const struct found_quota *quota)
{
    for (int level = 0; quota && level <= LEVELS_MAX; level++)
        quota = quota->parent;
    return quota != NULL;
}

void link_nested_quotas(struct scan *scan)
{
    if (scan->count == 0)
        return;
    for (size_t i = 0; i < scan->count; i++) {
        struct found_quota *quota = scan->quotas[i];
        const struct found_quota *parent =
            quota->container.key ? parent_in_container(scan, i) : parent_on_host(scan, quota);
        /* A live process keeps every level open, so an ended quota encloses no active one. */
        quota->parent = parent && (parent->snapshot.active || !quota->snapshot.active) ? parent : NULL;
    }
    for (size_t i = 0; i < scan->count; i++)
        if (is_too_deep(scan->quotas[i]))
            scan->quotas[i]->parent = NULL;
}

const struct gpu_snapshot *quota_on_gpu(const struct found_quota *quota, const struct gpu_id *id)
{
    for (size_t i = 0; i < quota->snapshot.gpu_count; i++)
        if (gpu_id_equal(&quota->snapshot.gpus[i].id, id))
            return &quota->snapshot.gpus[i];
    return NULL;
}

bool gpu_was_used(const struct gpu_snapshot *gpu)
{
    return gpu->peak || gpu->refusals || gpu->driver_failures;
}

double share_on_gpu(const struct gpu_snapshot *gpu)
{
    return gpu->compute ? (double)gpu->compute / SHARE_WHOLE : NAN;
}
