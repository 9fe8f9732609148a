/* Works out which of the quotas found lie inside which, so that sums count each byte once. */
#include <stdlib.h>
#include <string.h>

#include "node/scan.h"

static int compare_with_path(const void *path, const void *item)
{
    return strcmp(path, (*(const struct found_quota *const *)item)->snapshot.path);
}

const struct found_quota *scan_at_path(const struct scan *scan, const char *path)
{
    struct found_quota **found =
        scan->count ? bsearch(path, scan->quotas, scan->count, sizeof(void *), compare_with_path) : NULL;
    return found ? *found : NULL;
}

bool scan_has_ledger(const struct scan *scan, const struct record *record)
{
    for (size_t i = 0; i < scan->count; i++)
        if (scan->quotas[i]->snapshot.identity == record->header.quota)
            return true;
    return false;
}

static bool is_in_container(const struct scan *scan, size_t index, uint64_t key)
{
    return index < scan->count && scan->quotas[index]->container.key == key;
}

static size_t first_of_container(const struct scan *scan, size_t index)
{
    while (is_in_container(scan, index - 1, scan->quotas[index]->container.key))
        index--;
    return index;
}

const struct found_quota *scan_container_quota(const struct scan *scan, size_t index)
{
    const struct found_quota *current = NULL;
    uint64_t key = scan->quotas[index]->container.key;
    for (size_t i = first_of_container(scan, index); is_in_container(scan, i, key); i++)
        if (scan->quotas[i]->is_container_quota &&
            (!current || quota_sorts_before(&scan->quotas[i]->snapshot, &current->snapshot)))
            current = scan->quotas[i];
    return current;
}

/* The stored path of the parent is valid only inside the container, so the parent is found by file name. */
static const struct found_quota *parent_in_container(const struct scan *scan, size_t index)
{
    const struct found_quota *quota = scan->quotas[index];
    const char *file = strrchr(quota->snapshot.parent, '/');
    if (quota->is_container_quota)
        return NULL;
    for (size_t i = first_of_container(scan, index); file && is_in_container(scan, i, quota->container.key);
         i++)
        if (i != index && str_ends_with(scan->quotas[i]->snapshot.path, file))
            return scan->quotas[i];
    return scan_container_quota(scan, index);
}

/* A ledger can name any parent. That is trusted if the parent has the same owner, or lists a process of the
 * ledger's owner. */
static bool admits(const struct quota_snapshot *parent, uint32_t user)
{
    for (const struct gpu_snapshot *gpu = parent->gpus; gpu < parent->gpus + parent->gpu_count; gpu++)
        for (size_t i = 0; i < gpu->process_count; i++)
            if (gpu->processes[i].id.uid == user)
                return true;
    return parent->owner == user;
}

/* A stored parent that is not trusted, or a system quota that was not found, is passed over. */
static const struct found_quota *parent_on_host(const struct scan *scan, const struct found_quota *quota)
{
    struct system_quotas system;
    char path[LEDGER_PATH];
    const struct quota_snapshot *child = &quota->snapshot;
    const struct found_quota *stored = scan_at_path(scan, child->parent);
    bool is_trusted =
        stored && stored != quota && !stored->container.key && admits(&stored->snapshot, child->owner);
    config_system_quotas(&ctx->config, child->owner, &system);
    str_copy(path, sizeof path, child->path);
    for (const char *link = is_trusted ? child->parent : ""; hierarchy_parent(&system, path, link, path);
         link = "")
        if (scan_at_path(scan, path))
            return scan_at_path(scan, path);
    return NULL;
}

static bool is_too_deep(const struct found_quota *quota)
{
    for (int level = 0; quota && level <= LEVELS_MAX; level++)
        quota = quota->parent;
    return quota != NULL;
}

void scan_link_parents(struct scan *scan)
{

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

bool quota_is_inside(const struct found_quota *quota, uint64_t identity)
{
    while ((quota = quota->parent))
        if (quota->snapshot.identity == identity)
            return true;
    return false;
}

bool find_suspended_ancestor(const char *path, char label[QUOTA_LABEL_MAX])
{
    struct quota_list ancestors;
    struct error ignored;
    *label = '\0';
    ancestors_read(&ancestors, path, &ignored);
    for (size_t level = 1; level < ancestors.count; level++)
        if (ancestors.items[level].awaits_resume)
            label_of_quota(ancestors.items[level].path, label);
    quotas_free(&ancestors);
    return *label;
}
