#include "quota/scheduler.h"

#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "hami/read.h"
#include "quota/paths.h"
#include "util/file.h"

#define UNNAMED_CACHE "/cudevshr" HAMI_CACHE_SUFFIX
#define CONTAINERS "/containers"

static void cut_last_name(char *path)
{
    *strrchr(path, '/') = '\0';
}

static bool is_container_directory(const char *directory)
{
    const char *slash = strrchr(directory, '/');
    size_t length = strlen(CONTAINERS);
    return slash && strchr(slash, '_') && (size_t)(slash - directory) >= length &&
           strncmp(slash - length, CONTAINERS, length) == 0;
}

/* Inside the container, only the mount table shows which of the node's directories is mounted where. */
static bool is_container_mount(char *line, void *point)
{
    char *rest, *source = strtok_r(line, " ", &rest);
    for (int field = 1; field < 4 && source; field++)
        source = strtok_r(NULL, " ", &rest);
    const char *target = source ? strtok_r(NULL, " ", &rest) : NULL;
    return target && is_container_directory(source) && str_ends_with(target, "/vgpu") &&
           str_copy(point, LEDGER_PATH, target);
}

static bool ledger_of_cache(const char *cache, char ledger[LEDGER_PATH])
{
    return str_format(ledger, LEDGER_PATH, "%s%s", cache, is_named_as_a_cache(cache) ? "" : LEDGER_SUFFIX);
}

static bool kai_cache(const struct hami_env *hami, char cache[LEDGER_PATH])
{
    return *hami->mount && *hami->pod && *hami->container &&
           str_format(cache, LEDGER_PATH, "%s" CONTAINERS "/%s_%s/usage" HAMI_CACHE_SUFFIX, hami->mount,
                      hami->pod, hami->container);
}

static bool names_a_quota(const struct hami_env *hami)
{
    char cache[LEDGER_PATH];
    return hami->gives_limits || *hami->cache || kai_cache(hami, cache);
}

static int is_named_as_hami_core(struct dl_phdr_info *object, size_t size, void *context)
{
    (void)size, (void)context;
    return object->dlpi_name && strstr(object->dlpi_name, "/libvgpu.so");
}

/* The plugins empty the directory before they name a new cache. If an old one is left, the newest
 * is the current one. */
static void use_mounted_cache(struct hami_env *hami, const char *point)
{
    DIR *listing = file_open_directory(point);
    if (!listing)
        return;
    struct stat status;
    time_t newest = 0;
    for (struct dirent *entry; (entry = readdir(listing));) {
        if (!is_named_as_a_cache(entry->d_name) ||
            fstatat(dirfd(listing), entry->d_name, &status, AT_SYMLINK_NOFOLLOW) != 0 ||
            !S_ISREG(status.st_mode) || status.st_mtime < newest)
            continue;
        newest = status.st_mtime;
        str_format(hami->cache, LEDGER_PATH, "%s/%s", point, entry->d_name);
    }
    closedir(listing);
}

bool scheduler_library_is_loaded(void)
{
    return dl_iterate_phdr(is_named_as_hami_core, NULL);
}

bool scheduler_is_likely(const struct hami_env *hami)
{
    return names_a_quota(hami) || scheduler_library_is_loaded();
}

/* Whether the file exists, or else this user may write to the nearest directory on its path that does. */
static bool can_create(const char *path, int missing_directories)
{
    char part[LEDGER_PATH];
    str_copy(part, sizeof part, path);
    for (int cut = 0; cut <= missing_directories + 1 && strchr(part, '/'); cut++) {
        if (access(part, F_OK) == 0)
            return cut == 0 || faccessat(AT_FDCWD, part, W_OK, AT_EACCESS) == 0;
        cut_last_name(part);
    }
    return false;
}

/* Once the container's quota is in the fallback, users who could create the usual cache must join it there.
 */
static void fall_back_if_needed(struct hami_env *hami, const char *fallback, int missing_directories)
{
    if (access(hami->cache, F_OK) == 0 ||
        (access(fallback, F_OK) != 0 && can_create(hami->cache, missing_directories)))
        return;
    hami->is_in_fallback = missing_directories > 0;
    str_copy(hami->cache, LEDGER_PATH, fallback);
}

static void find_unnamed_cache(struct hami_env *hami)
{
    char path[LEDGER_PATH];
    if (kai_cache(hami, hami->cache)) {
        str_format(path, sizeof path, "%s/gpuquota-%.100s_%.100s" HAMI_CACHE_SUFFIX, quota_root(), hami->pod,
                   hami->container);
        fall_back_if_needed(hami, path, 2);
        return;
    }
    *hami->cache = '\0';
    if (file_find_line("/proc/self/mountinfo", is_container_mount, path)) {
        use_mounted_cache(hami, path);
        hami->has_lost_variables = !hami->gives_limits;
    }
    if (*hami->cache || !hami->gives_limits)
        return;
    str_copy(hami->cache, LEDGER_PATH, "/tmp" UNNAMED_CACHE);
    str_format(path, sizeof path, "%s" UNNAMED_CACHE, quota_root());
    fall_back_if_needed(hami, path, 0);
}

void scheduler_find_ledger(struct hami_env *hami)
{
    if (!*hami->cache && scheduler_is_likely(hami))
        find_unnamed_cache(hami);
    if (*hami->cache && !ledger_of_cache(hami->cache, hami->settings.ledger) && hami->is_valid)
        hami->is_valid = fail(&hami->error, "the path of the cache file is too long");
}

/* Open to all, as HAMi makes them: a container's processes may belong to several users. */
static bool make_open_directory(const char *path)
{
    return access(path, F_OK) == 0 || (mkdir(path, 0777) == 0 ? chmod(path, 0777) == 0 : errno == EEXIST);
}

bool scheduler_make_directory(const struct hami_env *hami, struct error *error)
{
    char directory[LEDGER_PATH], containers[LEDGER_PATH];
    if (!kai_cache(hami, directory) || strcmp(directory, hami->cache) != 0)
        return true;
    cut_last_name(directory);
    str_copy(containers, sizeof containers, directory);
    cut_last_name(containers);
    return (make_open_directory(containers) && make_open_directory(directory)) ||
           fail(error, "cannot create %s: %s; the node must let pods write to %s", directory,
                errno_text(errno), containers);
}
