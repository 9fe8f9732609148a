#include "node/quotas.h"

#include <fcntl.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "hami/read.h"
#include "node/lookup.h"
#include "node/walk.h"
#include "nvidia/rm_ioctl.h"
#include "quota/paths.h"
#include "quota/total.h"
#include "util/array.h"
#include "util/math.h"

static struct cli_context this_process;
const struct cli_context *const ctx = &this_process;

void context_init(bool is_preloaded)
{
    this_process.is_preloaded = is_preloaded;
    config_read(&this_process.config);
}

struct lookup *context_lookup(void)
{
    return &this_process.lookup;
}

bool lookup_includes(uint32_t owner)
{
    return !ctx->lookup.has_user || ctx->lookup.user == owner;
}

bool is_in_a_quota(const struct cli_context *process)
{
    return process->is_preloaded || *process->config.linked_ledger || *process->config.environment.ledger;
}

bool is_administrator(void)
{
    return geteuid() == 0 && !is_in_a_quota(ctx);
}

bool own_ledger(char path[LEDGER_PATH])
{
    struct error ignored;
    return is_in_a_quota(ctx) && config_own_ledger(&ctx->config, path, &ignored);
}

const struct ctl_file *control_file(void)
{
    static struct ctl_file ctl;
    static bool has_tried;
    if (!has_tried)
        ctl = ctl_file_of(open(CONTROL_DEVICE, O_RDONLY | O_CLOEXEC));
    has_tried = true;
    return &ctl;
}

uint64_t room_in_totals(struct hierarchy *hierarchy, const struct gpu_id *gpu)
{
    char node_dir[LEDGER_PATH];
    node_dir_path(&ctx->config.environment, node_dir);
    hierarchy_reap_totals(hierarchy, control_file());
    return hierarchy_total_room(hierarchy, gpu, node_dir);
}

static bool exists(const char *path)
{
    return access(path, F_OK) == 0;
}

bool default_ledger(char path[LEDGER_PATH])
{
    return !ctx->lookup.has_user && own_ledger(path) && exists(path);
}

bool is_users_quota(const struct quota_snapshot *quota)
{
    uid_t user;
    return user_of_ledger_path(quota->path, &user) && user == quota->owner;
}

bool is_machine_quota(const struct quota_snapshot *quota)
{
    char path[LEDGER_PATH];
    machine_ledger_path(path);
    return strcmp(quota->path, path) == 0 || strcmp(quota->path, ctx->config.file.ledger) == 0;
}

bool is_container_quota_file(const char *name)
{
    return is_named_as_a_cache(name) || strcmp(name, CDI_LEDGER) == 0;
}

bool quota_sorts_before(const struct quota_snapshot *quota, const struct quota_snapshot *other)
{
    return quota->active != other->active ? quota->active : quota->created_at > other->created_at;
}

static int compare_quotas(const void *left, const void *right)
{
    return quota_sorts_before(right, left) - quota_sorts_before(left, right);
}

void quotas_sort(struct quota_list *list)
{
    if (list->count)
        qsort(list->items, list->count, sizeof *list->items, compare_quotas);
}

bool quotas_add(struct quota_list *list, const char *path, unsigned flags, struct error *error)
{
    if (is_named_as_a_cache(path) && access(path, R_OK) == 0 && !cache_holds_ledger(AT_FDCWD, path))
        return fail(error, "%s holds no ledger: nothing has used a GPU under gpuquota with this cache file",
                    path);
    struct quota_snapshot *quota = ARRAY_PUSH(list->items, list->count);
    if (!quota)
        return fail(error, "no memory to read %s", path);
    bool added = snapshot_read(quota, locate_ledger(path), control_file(), flags, error);
    list->count -= !added;
    return added;
}

struct collection {
    struct quota_list *list;
    unsigned flags;
};

/* A ledger that has just been removed gets no warning. */
static void add_or_warn(const struct collection *collection, const char *path)
{
    struct error error;
    if (!quotas_add(collection->list, path, collection->flags, &error) && exists(path)) {
        log_msg("warning: %s", error.text);
        collection->list->unreadable++;
    }
}

static void collect(const struct walk_entry *file, void *collection)
{
    if (!is_named_as_a_cache(file->name))
        add_or_warn(collection, file->path);
}

bool quotas_include(const struct quota_list *list, uint64_t identity)
{
    for (size_t i = 0; i < list->count; i++)
        if (list->items[i].identity == identity)
            return true;
    return false;
}

void quotas_add_scanned(struct quota_list *list, const struct scan *scan, unsigned flags)
{
    for (size_t i = 0; i < scan->count; i++)
        if (lookup_includes(scan->quotas[i]->snapshot.owner))
            add_or_warn(&(struct collection){list, flags}, scan->quotas[i]->snapshot.path);
    struct record_list records;
    struct error ignored;
    char path[LEDGER_PATH];
    records_read_with_pids(&records);
    for (const struct record *record = records.items; record < records.items + records.count; record++)
        if (lookup_includes(record->owner) && !quotas_include(list, record->header.quota) &&
            find_ledger_of_record(record, path, &ignored))
            add_or_warn(&(struct collection){list, flags}, path);
    records_free(&records);
    quotas_sort(list);
}

void quotas_add_all(struct quota_list *list, unsigned flags)
{
    if (ctx->lookup.has_user || ctx->lookup.dirs.count) {
        struct scan scan;
        scan_quotas(&scan, &ctx->lookup.dirs);
        quotas_add_scanned(list, &scan, flags);
        scan_free(&scan);
        return;
    }
    struct collection collection = {list, flags};
    char path[LEDGER_PATH];
    quota_directory(&ctx->config.environment, path);
    walk_ledgers(path, &(struct walk){collect, .context = &collection});
    bool is_missing = config_file_ledger(&ctx->config, path);
    for (size_t i = 0; i < list->count; i++)
        is_missing &= strcmp(list->items[i].path, path) != 0;
    if (is_missing)
        add_or_warn(&collection, path);
    quotas_sort(list);
}

void quotas_free(struct quota_list *list)
{
    for (size_t i = 0; i < list->count; i++)
        snapshot_free(&list->items[i]);
    free(list->items);
    *list = (struct quota_list){0};
}
bool ancestors_read(struct quota_list *ancestors, const char *path, struct error *error)
{
    *ancestors = (struct quota_list){0};
    if (!quotas_add(ancestors, path, SNAPSHOT_FAILURES, error))
        return false;
    struct system_quotas system;
    config_system_quotas(&ctx->config, ancestors->items->owner, &system);
    /* A container that is seen from outside has a config file and a /dev/shm of its own. */
    if ((is_container_quota_file(basename(path)) && strcmp(path, system.paths[SCHEDULER_QUOTA]) != 0) ||
        str_starts_with(path, "/proc/"))
        system = (struct system_quotas){0};
    char level[LEDGER_PATH];
    struct error ignored;
    str_copy(level, sizeof level, path);
    const char *stored_parent = ancestors->items->parent;
    for (int depth = 1; depth < LEVELS_MAX && hierarchy_parent(&system, level, stored_parent, level); depth++)
        stored_parent = quotas_add(ancestors, level, SNAPSHOT_FAILURES, &ignored)
                            ? ancestors->items[ancestors->count - 1].parent
                            : "";
    return true;
}

uint64_t ancestors_limit(const struct quota_list *ancestors, size_t first, const struct gpu_id *id)
{
    uint64_t limit = NO_LIMIT;
    for (size_t level = first; level < ancestors->count; level++) {
        const struct gpu_snapshot *gpu = snapshot_gpu(&ancestors->items[level], id);
        limit = gpu ? min_u64(limit, gpu->limit) : limit;
    }
    return limit;
}

const struct gpu_snapshot *snapshot_gpu(const struct quota_snapshot *quota, const struct gpu_id *id)
{
    for (size_t i = 0; i < quota->gpu_count; i++)
        if (gpu_id_equal(&quota->gpus[i].id, id))
            return &quota->gpus[i];
    return NULL;
}

bool gpu_was_used(const struct gpu_snapshot *gpu)
{
    return gpu->peak || gpu->reserved || gpu->refusals || gpu->driver_failures;
}

/* Memory is held in whole pieces, and the two figures are not read at one instant. */
uint64_t reservation_shortfall(uint64_t reserved, uint64_t used, uint64_t held)
{
    uint64_t missing = saturating_sub(reserved, used + held);
    return missing >= 4 * MIB ? missing : 0;
}

bool has_member_in_state(const struct quota_snapshot *quota, enum member_state first, enum member_state last)
{
    for (const struct gpu_snapshot *gpu = quota->gpus; gpu < quota->gpus + quota->gpu_count; gpu++)
        for (size_t i = 0; i < gpu->process_count; i++)
            if (gpu->processes[i].member_state >= first && gpu->processes[i].member_state <= last)
                return true;
    return false;
}

const char *quota_state_name(const struct quota_snapshot *quota)
{
    return quota->is_waiting     ? "waiting"
           : quota->is_suspended ? "suspended"
           : quota->active       ? "running"
                                 : "ended";
}

double share_on_gpu(const struct gpu_snapshot *gpu)
{
    return gpu->compute ? (double)gpu->compute / SHARE_WHOLE : NAN;
}
