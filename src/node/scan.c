#include "node/scan.h"

#include <errno.h>
#include <limits.h>
#include <sys/stat.h>
#include <unistd.h>

#include "hami/read.h"
#include "node/walk.h"
#include "util/array.h"
#include "util/clock.h"
#include "util/file.h"
#include "util/hash.h"
#include "util/hashtable.h"

#define BUDGET_CPU_TIME SECOND

enum {
    BUDGET_LEDGERS = 2048,
    BUDGET_PROCESSES = 65536,
    DEPTH_MAX = 2,
    ENTRIES_PER_CLOCK_READING = 256,
};

/* What has been read of one user's or one container's files. Each has a budget of its own, so that none can
 * keep the scan from reaching another's. */
struct budget {
    struct hashtable_node node;
    int64_t cpu_time;
    size_t ledgers, processes;
    bool is_exhausted;
};

struct directory {
    const char *path;
    struct budget *budget; /* NULL if it is root's, and so may hold anyone's files */
    struct container container;
    bool is_container_top;
};

struct scanner {
    struct scan *scan;
    struct hashtable budgets, seen_files;
    struct budget *paying; /* for the CPU time since `clock` */
    int64_t clock;
    size_t entries;
    bool is_quota_root, finds_containers;  /* of the current walk */
    struct directory stack[DEPTH_MAX + 1]; /* by depth */
};

static struct budget *budget_for(struct scanner *scanner, uint64_t key)
{
    struct budget *budget = hashtable_find(&scanner->budgets, key);
    if (!budget && (budget = calloc(1, sizeof *budget)))
        hashtable_insert(&scanner->budgets, &budget->node, key);
    return budget;
}

/* From now on, CPU time counts against this budget, which may be NULL. */
static void switch_budget(struct scanner *scanner, struct budget *budget)
{
    int64_t now = clock_ns(CLOCK_THREAD_CPUTIME_ID);
    if (scanner->paying)
        scanner->paying->cpu_time += now - scanner->clock;
    scanner->clock = now;
    scanner->paying = budget;
}

static bool is_within_budget(struct scan *scan, struct budget *budget, const char *path)
{
    if (budget->cpu_time < BUDGET_CPU_TIME && budget->ledgers < BUDGET_LEDGERS &&
        budget->processes < BUDGET_PROCESSES)
        return true;
    if (!*scan->warning.text)
        fail(&scan->warning,
             "%s was not read to its end: the limit for one user or container is %d ledgers or one second",
             path, BUDGET_LEDGERS);
    scan->truncated_count += !budget->is_exhausted;
    budget->is_exhausted = true;
    return false;
}

/* Goes by directory and name. If it went by inode, a user's hard link could hide another's ledger. */
static bool is_new(struct scanner *scanner, const struct walk_entry *file)
{
    uint64_t parts[] = {file_identity(file->dir_fd), hash_bytes(file->name, strlen(file->name))};
    uint64_t key = hash_bytes(parts, sizeof parts);
    struct hashtable_node *node = hashtable_find(&scanner->seen_files, key) ? NULL : malloc(sizeof *node);
    if (node)
        hashtable_insert(&scanner->seen_files, node, key);
    return node != NULL;
}

static bool has_unique_gpus(const struct quota_snapshot *snapshot, struct error *error)
{
    for (size_t i = 0; i < snapshot->gpu_count; i++)
        if (snapshot_gpu(snapshot, &snapshot->gpus[i].id) != &snapshot->gpus[i])
            return fail(error, "the ledger %s is damaged: it lists a GPU twice", snapshot->path);
    return true;
}

/* Opens the file through its directory's descriptor, in case the directory was just swapped for a link. */
static bool read_ledger(struct quota_snapshot *snapshot, const struct walk_entry *file, struct error *error)
{
    if (strlen(file->path) >= LEDGER_PATH)
        return fail(error, "cannot read the ledger %s: its path is too long", file->name);
    int fd = openat(file->dir_fd, file->name, O_RDONLY | O_CLOEXEC | O_UNTRUSTED);
    if (fd < 0)
        return fail(error, "cannot read the ledger %s: %s", file->path, strerror(errno));
    bool is_read =
        snapshot_read_fd(snapshot, fd, locate_ledger(file->path), control_file(), SNAPSHOT_NO_PIDS, error);
    close(fd);
    return is_read && has_unique_gpus(snapshot, error);
}

static void free_quota(struct found_quota *quota)
{
    if (quota)
        snapshot_free(&quota->snapshot);
    free(quota);
}

static struct found_quota *add_quota(struct scan *scan, const struct walk_entry *file, struct error *error)
{
    struct found_quota *quota = calloc(1, sizeof *quota), **item;
    fail(error, "no memory to read %s", file->path);
    if (quota && read_ledger(&quota->snapshot, file, error) && (item = ARRAY_PUSH(scan->quotas, scan->count)))
        return *item = quota;
    free_quota(quota);
    return NULL;
}

static void visit_ledger(const struct walk_entry *file, void *context)
{
    struct scanner *scanner = context;
    struct scan *scan = scanner->scan;
    const struct directory *directory = &scanner->stack[file->depth];
    struct stat status;
    struct error error;
    if (fstatat(file->dir_fd, file->name, &status, AT_SYMLINK_NOFOLLOW) != 0 ||
        (is_named_as_a_cache(file->name) && !cache_holds_ledger(file->dir_fd, file->name)))
        return;
    struct budget *budget = directory->budget ? directory->budget : budget_for(scanner, status.st_uid);
    if (!budget || !is_within_budget(scan, budget, directory->path) || !is_new(scanner, file))
        return;
    switch_budget(scanner, budget);
    budget->ledgers++;
    struct found_quota *quota = add_quota(scan, file, &error);
    switch_budget(scanner, directory->budget);
    if (quota) {
        quota->name = quota_name(file->name);
        quota->inode = status.st_ino;
        quota->container = directory->container;
        quota->is_container_quota = directory->is_container_top && is_container_quota_file(file->name);
        quota->last_launch = cache_last_launch(file->dir_fd, file->name);
        for (size_t i = 0; i < quota->snapshot.gpu_count; i++)
            budget->processes += quota->snapshot.gpus[i].process_count;
    } else if (!S_ISREG(status.st_mode) || faccessat(file->dir_fd, file->name, R_OK, 0) == 0) {
        /* Another user's private ledger is not an error, nor is one that has just been removed. */
        scan->unreadable++;
        if (!*scan->warning.text)
            scan->warning = error;
    }
}

static bool has_parent(const char *path, const char *name, const char *parent)
{
    return (size_t)(name - path) >= strlen(parent) && str_starts_with(name - strlen(parent), parent);
}

static bool is_container_directory(int fd, const char *path, const char *name)
{
    struct stat status;
    return has_parent(path, name, "/containers/") || has_parent(path, name, CLAIMS_DIR) ||
           is_pod_directory(name) || fstatat(fd, CDI_LEDGER, &status, AT_SYMLINK_NOFOLLOW) == 0;
}

/* Only the outermost container directory counts, because a container chooses the names below it. */
static void enter_directory(int fd, const char *path, int depth, void *context)
{
    struct scanner *scanner = context;
    struct directory *directory = &scanner->stack[depth];
    struct stat status;
    const char *name = basename(path);
    *directory = depth ? directory[-1] : (struct directory){0};
    directory->path = path;
    directory->is_container_top =
        scanner->finds_containers && !directory->container.key && is_container_directory(fd, path, name);
    if (directory->is_container_top) {
        container_from_directory(&directory->container, name, file_identity(fd));
        directory->container.is_claim = has_parent(path, name, CLAIMS_DIR);
        directory->budget = budget_for(scanner, directory->container.key);
    } else if (!directory->budget && fstat(fd, &status) == 0 && status.st_uid != 0) {
        directory->budget = budget_for(scanner, status.st_uid);
    }
}

/* /dev/shm also holds other programs' files. Ours are the config file's quotas and the users' directories. */
static bool is_ours(const char *name)
{
    if (!str_starts_with(name, USER_DIRECTORY_PREFIX))
        return false;
    const char *rest = name + strlen(USER_DIRECTORY_PREFIX);
    return str_ends_with(rest, LEDGER_SUFFIX) || !rest[strspn(rest, "0123456789")];
}

static enum walk_action filter_entry(const struct walk_entry *entry, void *context)
{
    struct scanner *scanner = context;
    const struct directory *directory = &scanner->stack[entry->depth];
    if (scanner->paying != directory->budget || ++scanner->entries % ENTRIES_PER_CLOCK_READING == 0)
        switch_budget(scanner, directory->budget);
    if (directory->budget && !is_within_budget(scanner->scan, directory->budget, directory->path))
        return WALK_LEAVE_DIRECTORY;
    if (scanner->is_quota_root && entry->depth == 0)
        return is_ours(entry->name) ? WALK_TAKE : WALK_SKIP;
    /* A hidden directory is passed over, but a quota's name may begin with a dot. */
    bool is_named_as_a_ledger = str_ends_with(entry->name, LEDGER_SUFFIX) || is_named_as_a_cache(entry->name);
    return *entry->name != '.' || is_named_as_a_ledger ? WALK_TAKE : WALK_SKIP;
}

static void scan_directory(struct scanner *scanner, const char *path, int max_depth)
{
    scanner->finds_containers = max_depth == DEPTH_MAX;
    walk_ledgers(path, &(struct walk){visit_ledger, scanner, max_depth, 0, filter_entry, enter_directory});
}

static void scan_file(struct scanner *scanner, const char *path)
{
    char directory[LEDGER_PATH];
    const char *name = basename(path);
    str_format(directory, sizeof directory, "%.*s", (int)(name - path), path);
    int fd = file_open(directory, O_RDONLY | O_DIRECTORY, 0);
    if (fd < 0)
        return;
    scanner->finds_containers = false;
    enter_directory(fd, directory, 0, scanner);
    visit_ledger(&(struct walk_entry){fd, 0, name, path}, scanner);
    close(fd);
}

/* Anyone could create /tmp/vgpu and fill it with pods that do not exist. */
static bool is_trusted(const char *path)
{
    struct stat status;
    return lstat(path, &status) == 0 && (status.st_uid == 0 || status.st_uid == geteuid());
}

static void scan_everywhere(struct scanner *scanner, const struct search_dirs *dirs)
{
    static const char *const runtimes[] = {"/run/gpuquota", "/usr/local/vgpu", "/usr/local/vgpu/vgpu",
                                           "/tmp/vgpu"};
    char path[LEDGER_PATH];
    scanner->is_quota_root = true;
    scan_directory(scanner, quota_root(), 1);
    scanner->is_quota_root = false;
    for (size_t i = 0; i < COUNT_OF(runtimes); i++) {
        str_format(path, sizeof path, "%s/containers", runtimes[i]);
        if (is_trusted(runtimes[i]) && is_trusted(path))
            scan_directory(scanner, path, DEPTH_MAX);
    }
    scan_directory(scanner, "/usr/local/vgpu/claims", DEPTH_MAX);
    for (size_t i = 0; i < dirs->count; i++)
        scan_directory(scanner, dirs->directories[i], DEPTH_MAX);
    if (*ctx->config.environment.dir)
        scan_directory(scanner, ctx->config.environment.dir, 0);
    if (config_file_ledger(&ctx->config, path))
        scan_file(scanner, path);
    if (own_ledger(path))
        scan_file(scanner, path);
}

static void free_node(void *node, void *table)
{
    hashtable_remove(table, node);
    free(node);
}

static void free_table(struct hashtable *table)
{
    hashtable_visit(table, free_node, table);
    hashtable_release(table);
}

static int compare_paths(const void *left, const void *right)
{
    const struct found_quota *const *a = left, *const *b = right;
    return strcmp((*a)->snapshot.path, (*b)->snapshot.path);
}

/* A directory that is replaced during the scan can yield one path twice. */
static void sort_and_deduplicate(struct scan *scan)
{
    if (scan->count)
        qsort(scan->quotas, scan->count, sizeof(void *), compare_paths);
    size_t kept = 0;
    for (size_t i = 0; i < scan->count; i++) {
        if (kept == 0 || compare_paths(&scan->quotas[kept - 1], &scan->quotas[i]) != 0)
            scan->quotas[kept++] = scan->quotas[i];
        else
            free_quota(scan->quotas[i]);
    }
    scan->count = kept;
}

/* One pass over /proc serves all the quotas. If memory runs out, PIDs stay 0. */
static void find_pids(struct scan *scan)
{
    const struct process_id **ids = NULL, **item;
    size_t count = 0;
    for (size_t i = 0; i < scan->count; i++) {
        struct quota_snapshot *quota = &scan->quotas[i]->snapshot;
        for (struct gpu_snapshot *gpu = quota->gpus; gpu < quota->gpus + quota->gpu_count; gpu++)
            for (size_t j = 0; j < gpu->process_count && (item = ARRAY_PUSH(ids, count)); j++)
                *item = &gpu->processes[j].id;
    }
    int32_t *pids = calloc(count + 1, sizeof *pids);
    if (pids && count)
        process_translate(ids, pids, count);
    static_assert(offsetof(struct process_snapshot, id) == 0, "the cast below");
    for (size_t i = 0; pids && i < count; i++)
        ((struct process_snapshot *)ids[i])->pid = pids[i];
    free(ids);
    free(pids);
}

/* Anyone can create a file at a user's path, so only the user's own gets their name. */
static void set_label(struct found_quota *quota)
{
    const struct container *container = &quota->container;
    const struct quota_snapshot *snapshot = &quota->snapshot;
    if (!quota->is_container_quota)
        str_copy(quota->label, sizeof quota->label,
                 is_users_quota(snapshot) ? quota_label(snapshot->path).text : quota->name.text);
    else if (*container->pod)
        str_format(quota->label, sizeof quota->label, "%s/%s", container->pod, container->name);
    else
        str_format(quota->label, sizeof quota->label, CONTAINER_LABEL_PREFIX "%.12s", container->name);
}

void scan_quotas(struct scan *scan, const struct search_dirs *dirs)
{
    *scan = (struct scan){0};
    struct scanner scanner = {.scan = scan};
    scan_everywhere(&scanner, dirs);
    free_table(&scanner.budgets);
    free_table(&scanner.seen_files);

    sort_and_deduplicate(scan);
    find_pids(scan);
    scan_link_parents(scan);
    scan_find_claim_pods(scan);
    struct pod_names pods = {.dir = dirs->pod_logs ? dirs->pod_logs : POD_LOGS};
    for (size_t i = 0; i < scan->count; i++) {
        container_find_pod(&scan->quotas[i]->container, &pods);
        set_label(scan->quotas[i]);
    }
    pod_names_free(&pods);
}

void label_of_quota(const char *path, char label[QUOTA_LABEL_MAX])
{
    struct scan scan = {0};
    if (is_container_quota_file(basename(path)))
        scan_quotas(&scan, &ctx->lookup.dirs);
    const struct found_quota *quota = scan_at_path(&scan, path);
    str_copy(label, QUOTA_LABEL_MAX, quota ? quota->label : quota_label(path).text);
    scan_free(&scan);
}

void scan_free(struct scan *scan)
{
    for (size_t i = 0; i < scan->count; i++)
        free_quota(scan->quotas[i]);
    free(scan->quotas);
    *scan = (struct scan){0};
}
