#include "node/scan.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "hami/read.h"
#include "node/pids.h"
#include "node/quotas.h"
#include "node/tree.h"
#include "util/clock.h"
#include "util/file.h"
#include "util/hash.h"
#include "util/hashtable.h"

#define DIRECTORY_FLAGS (O_RDONLY | O_DIRECTORY | O_CLOEXEC)
#define TENANT_CPU_TIME SECOND

enum {
    TENANT_LEDGERS = 2048,
    TENANT_PROCESSES = 65536,
    LEVELS_DOWN = 2,
    ENTRIES_PER_CLOCK_READING = 256,
};

/* A user or a container. Each has an allowance of its own, so that none can crowd out another. */
struct tenant {
    struct hashtable_node node;
    int64_t cpu_time;
    size_t ledgers, processes;
    bool is_cut_short;
};

struct search {
    struct scan *scan;
    struct hashtable tenants, files;
    int64_t clock;
};

struct dir {
    int fd;
    char path[LEDGER_PATH];
    int levels_left;
    struct tenant *tenant; /* NULL if it is root's, and so may hold anyone's files */
    struct container container;
    bool is_containers_top;
};

static bool resolve_directory(const char *flag, const char *directory, char path[PATH_MAX])
{
    int fd = realpath(directory, path) ? open(path, DIRECTORY_FLAGS) : -1;
    if (fd < 0)
        log_msg("%s %s: %s", flag, directory, strerror(errno));
    else
        close(fd);
    return fd >= 0;
}

bool search_dirs_add(struct search_dirs *dirs, const char *directory)
{
    char path[PATH_MAX];
    if (!resolve_directory("--dir", directory, path))
        return false;
    if (dirs->count < SEARCH_DIRS_MAX && str_copy(dirs->directories[dirs->count++], LEDGER_PATH, path))
        return true;
    log_msg("--dir takes up to %d directories, with paths of up to %d bytes", SEARCH_DIRS_MAX,
            LEDGER_PATH - 1);
    return false;
}

bool search_dirs_set_pod_logs(struct search_dirs *dirs, const char *directory)
{
    char path[PATH_MAX];
    dirs->pod_logs = directory;
    return resolve_directory("--pod-logs", directory, path);
}

static struct tenant *tenant_for(struct search *search, uint64_t key)
{
    struct tenant *tenant = hashtable_find(&search->tenants, key);
    if (!tenant && (tenant = calloc(1, sizeof *tenant)))
        hashtable_insert(&search->tenants, &tenant->node, key);
    return tenant;
}

/* The time since the last call goes to this tenant, or to nobody. */
static void charge_time(struct search *search, struct tenant *tenant)
{
    int64_t now = clock_ns(CLOCK_THREAD_CPUTIME_ID);
    if (tenant)
        tenant->cpu_time += now - search->clock;
    search->clock = now;
}

static bool has_allowance(struct search *search, struct tenant *tenant, const char *path)
{
    struct scan *scan = search->scan;
    if (tenant->cpu_time < TENANT_CPU_TIME && tenant->ledgers < TENANT_LEDGERS &&
        tenant->processes < TENANT_PROCESSES)
        return true;
    if (!*scan->warning.text)
        fail(&scan->warning, "%s was not read to its end: one user or container gets %d ledgers and a second",
             path, TENANT_LEDGERS);
    scan->truncated_count += !tenant->is_cut_short;
    tenant->is_cut_short = true;
    return false;
}

/* By folder and name. By inode, a tenant's hard link could take the place of another's ledger. */
static bool is_new(struct search *search, const struct dir *dir, const char *name)
{
    uint64_t parts[] = {file_identity(dir->fd), hash_bytes(name, strlen(name))};
    uint64_t key = hash_bytes(parts, sizeof parts);
    struct hashtable_node *node = hashtable_find(&search->files, key) ? NULL : malloc(sizeof *node);
    if (node)
        hashtable_insert(&search->files, node, key);
    return node != NULL;
}

/* The library never lists a GPU twice. */
static bool check_gpus(const struct quota_snapshot *snapshot, struct error *error)
{
    for (size_t i = 0; i < snapshot->gpu_count; i++)
        for (size_t j = 0; j < i; j++)
            if (gpu_id_equal(&snapshot->gpus[i].id, &snapshot->gpus[j].id))
                return fail(error, "the ledger %s is damaged: it lists a GPU twice", snapshot->path);
    return true;
}

static bool keep(struct scan *scan, struct found_quota *quota, struct error *error)
{
    size_t count = scan->count;
    if ((count & (count - 1)) == 0) { /* 0 or a power of two: full */
        struct found_quota **quotas = realloc(scan->quotas, (count ? 2 * count : 1) * sizeof(void *));
        if (!quotas)
            return fail(error, "no memory to read %s", quota->snapshot.path);
        scan->quotas = quotas;
    }
    scan->quotas[scan->count++] = quota;
    return true;
}

/* Read from within the open folder, so that swapping the folder for a link leads nowhere. */
static struct found_quota *read_quota(struct scan *scan, const struct dir *dir, const char *name,
                                      struct error *error)
{
    struct found_quota *quota = calloc(1, sizeof *quota);
    if (!quota || fchdir(dir->fd) != 0 || strlen(dir->path) + 1 + strlen(name) >= LEDGER_PATH) {
        fail(error, "cannot read %s: the path is too long or closed to this user, or memory is short", name);
    } else if (snapshot_read(&quota->snapshot, locate_ledger(name), control_file(), SNAPSHOT_NO_PIDS,
                             error)) {
        if (check_gpus(&quota->snapshot, error) && keep(scan, quota, error))
            return quota;
        snapshot_free(&quota->snapshot);
    }
    free(quota);
    return NULL;
}

static void visit_ledger(struct search *search, const struct dir *dir, const char *name)
{
    struct stat status;
    struct error error;
    struct scan *scan = search->scan;
    if (fstatat(dir->fd, name, &status, AT_SYMLINK_NOFOLLOW) != 0 ||
        (is_named_as_a_cache(name) && !cache_holds_ledger(dir->fd, name)))
        return;
    struct tenant *tenant = dir->tenant ? dir->tenant : tenant_for(search, status.st_uid);
    if (!tenant || !has_allowance(search, tenant, dir->path) || !is_new(search, dir, name))
        return;
    charge_time(search, dir->tenant);
    tenant->ledgers++;
    struct found_quota *quota = read_quota(scan, dir, name, &error);
    charge_time(search, tenant);
    if (quota) {
        str_format(quota->snapshot.path, LEDGER_PATH, "%s/%s", dir->path, name);
        quota->name = quota_name(name);
        quota->inode = status.st_ino;
        quota->container = dir->container;
        quota->is_container_quota = dir->is_containers_top && is_container_quota_file(name);
        quota->last_launch = cache_last_launch(dir->fd, name);
        for (size_t i = 0; i < quota->snapshot.gpu_count; i++)
            tenant->processes += quota->snapshot.gpus[i].process_count;
    } else if (!S_ISREG(status.st_mode) || faccessat(dir->fd, name, R_OK, 0) == 0) {
        /* Another user's private ledger is no trouble, nor is one that was cleaned up meanwhile. */
        scan->unreadable++;
        if (!*scan->warning.text)
            fail(&scan->warning, "in %s: %s", dir->path, error.text);
    }
}

static bool is_a_containers(const struct dir *dir, const char *name)
{
    static const char parent[] = "/containers/";
    size_t start = (size_t)(name - dir->path), length = strlen(parent);
    struct stat status;
    return (start >= length && str_starts_with(name - length, parent)) || is_pod_directory(name) ||
           fstatat(dir->fd, CDI_LEDGER, &status, AT_SYMLINK_NOFOLLOW) == 0;
}

/* The outermost claim stands: what a tenant calls its own subfolders means nothing. */
static void find_tenant(struct search *search, struct dir *dir, bool may_be_a_containers)
{
    struct stat status;
    const char *name = strrchr(dir->path, '/') + 1;
    dir->is_containers_top = may_be_a_containers && !dir->container.key && is_a_containers(dir, name);
    if (dir->is_containers_top) {
        container_from_directory(&dir->container, name, file_identity(dir->fd));
        dir->tenant = tenant_for(search, dir->container.key);
    } else if (!dir->tenant && fstat(dir->fd, &status) == 0 && status.st_uid != 0) {
        dir->tenant = tenant_for(search, status.st_uid);
    }
}

static void visit_folder(struct search *search, const struct dir *dir,
                         void (*visit)(struct search *, const struct dir *, const struct dirent *))
{
    DIR *listing = fdopendir(dir->fd);
    if (!listing) {
        close(dir->fd);
        return;
    }
    size_t entries = 0;
    for (struct dirent *entry; (entry = readdir(listing));) {
        if (++entries % ENTRIES_PER_CLOCK_READING == 0)
            charge_time(search, dir->tenant);
        if (dir->tenant && !has_allowance(search, dir->tenant, dir->path))
            break;
        visit(search, dir, entry);
    }
    closedir(listing);
    charge_time(search, dir->tenant);
}

static void visit_entry(struct search *search, const struct dir *dir, const struct dirent *entry);

static void descend(struct search *search, const struct dir *parent, const char *name, bool is_a_users)
{
    struct dir dir = *parent;
    dir.levels_left = is_a_users ? 0 : parent->levels_left - 1;
    if (!str_format(dir.path, sizeof dir.path, "%s/%s", parent->path, name) ||
        (dir.fd = openat(parent->fd, name, DIRECTORY_FLAGS | O_NOFOLLOW)) < 0)
        return;
    find_tenant(search, &dir, !is_a_users);
    visit_folder(search, &dir, visit_entry);
}

static void visit_entry(struct search *search, const struct dir *dir, const struct dirent *entry)
{
    bool may_be_folder = entry->d_type == DT_DIR || entry->d_type == DT_UNKNOWN;
    if (str_ends_with(entry->d_name, LEDGER_SUFFIX) ||
        (is_named_as_a_cache(entry->d_name) && entry->d_type != DT_DIR))
        visit_ledger(search, dir, entry->d_name);
    else if (may_be_folder && dir->levels_left > 0 && entry->d_name[0] != '.')
        descend(search, dir, entry->d_name, false);
}

/* Of all that lies in /dev/shm: the users' directories, and the config file's quotas. */
static void visit_root_entry(struct search *search, const struct dir *dir, const struct dirent *entry)
{
    if (!str_starts_with(entry->d_name, USER_DIRECTORY_PREFIX))
        return;
    const char *rest = entry->d_name + strlen(USER_DIRECTORY_PREFIX);
    if (str_ends_with(rest, LEDGER_SUFFIX))
        visit_ledger(search, dir, entry->d_name);
    else if (!rest[strspn(rest, "0123456789")])
        descend(search, dir, entry->d_name, true);
}

static bool open_place(struct search *search, struct dir *dir, const char *path, int levels)
{
    *dir = (struct dir){.fd = open(path, DIRECTORY_FLAGS), .levels_left = levels};
    str_copy(dir->path, sizeof dir->path, path);
    if (dir->fd >= 0)
        find_tenant(search, dir, levels > 0);
    return dir->fd >= 0;
}

static void visit_place(struct search *search, const char *path, int levels)
{
    struct dir dir;
    if (open_place(search, &dir, path, levels))
        visit_folder(search, &dir, visit_entry);
}

static void visit_file(struct search *search, const char *path)
{
    char directory[LEDGER_PATH];
    struct dir dir;
    const char *slash = strrchr(path, '/');
    if (!slash)
        return;
    str_format(directory, sizeof directory, "%.*s", slash == path ? 1 : (int)(slash - path), path);
    if (open_place(search, &dir, directory, 0)) {
        visit_ledger(search, &dir, slash + 1);
        close(dir.fd);
    }
}

/* Anyone could make /tmp/vgpu and fill it with pods that do not exist. */
static bool is_trusted(const char *path)
{
    struct stat status;
    return lstat(path, &status) == 0 && (status.st_uid == 0 || status.st_uid == geteuid());
}

static void visit_all(struct search *search, const struct search_dirs *dirs)
{
    static const char *const runtimes[] = {"/run/gpuquota", "/usr/local/vgpu", "/usr/local/vgpu/vgpu",
                                           "/tmp/vgpu"};
    char path[LEDGER_PATH];
    struct dir root;
    if (open_place(search, &root, quota_root(), 0))
        visit_folder(search, &root, visit_root_entry);
    for (size_t i = 0; i < COUNT_OF(runtimes); i++) {
        str_format(path, sizeof path, "%s/containers", runtimes[i]);
        if (is_trusted(runtimes[i]) && is_trusted(path))
            visit_place(search, path, LEVELS_DOWN);
    }
    for (size_t i = 0; i < dirs->count; i++)
        visit_place(search, dirs->directories[i], LEVELS_DOWN);
    if (*ctx->config.environment.dir)
        visit_place(search, ctx->config.environment.dir, 0);
    if (config_file_ledger(&ctx->config, path))
        visit_file(search, path);
    if (own_ledger(path))
        visit_file(search, path);
}

static void drop_node(void *node, void *table)
{
    hashtable_remove(table, node);
    free(node);
}

static void drop_table(struct hashtable *table)
{
    hashtable_visit(table, drop_node, table);
    hashtable_release(table);
}

static int compare_paths(const void *left, const void *right)
{
    const struct found_quota *const *a = left, *const *b = right;
    return strcmp((*a)->snapshot.path, (*b)->snapshot.path);
}

/* A folder that is replaced during the search can yield one path twice. */
static void sort_and_drop_twins(struct scan *scan)
{
    if (scan->count)
        qsort(scan->quotas, scan->count, sizeof(void *), compare_paths);
    size_t kept = 0;
    for (size_t i = 0; i < scan->count; i++) {
        struct found_quota *quota = scan->quotas[i];
        if (kept == 0 || compare_paths(&scan->quotas[kept - 1], &quota) != 0) {
            scan->quotas[kept++] = quota;
        } else {
            snapshot_free(&quota->snapshot);
            free(quota);
        }
    }
    scan->count = kept;
}

void scan_quotas(struct scan *scan, const struct search_dirs *dirs)
{
    *scan = (struct scan){0};
    struct search search = {.scan = scan, .clock = clock_ns(CLOCK_THREAD_CPUTIME_ID)};
    int start = open(".", O_PATH | O_DIRECTORY | O_CLOEXEC);
    visit_all(&search, dirs);
    if ((start < 0 || fchdir(start) != 0) && chdir("/") != 0)
        fail(&scan->warning, "cannot leave a ledger's directory: %s", strerror(errno));
    if (start >= 0)
        close(start);
    drop_table(&search.tenants);
    drop_table(&search.files);

    sort_and_drop_twins(scan);
    find_pids(scan);
    link_nested_quotas(scan);
    struct pod_names pods = {.dir = dirs->pod_logs ? dirs->pod_logs : POD_LOGS};
    for (size_t i = 0; i < scan->count; i++)
        container_find_pod(&scan->quotas[i]->container, &pods);
    pod_names_free(&pods);
}

void scan_free(struct scan *scan)
{
    for (size_t i = 0; i < scan->count; i++) {
        snapshot_free(&scan->quotas[i]->snapshot);
        free(scan->quotas[i]);
    }
    free(scan->quotas);
    *scan = (struct scan){0};
}
