#include "hami/paths.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/stat.h>
#include <unistd.h>

#include "hami/read.h"
#include "quota/paths.h"

#define FALLBACK_CACHE "/tmp/cudevshr" HAMI_CACHE_SUFFIX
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
static bool find_mounted_directory(char point[LEDGER_PATH])
{
    FILE *mounts = fopen("/proc/self/mountinfo", "re");
    if (!mounts)
        return false;
    char *line = NULL;
    size_t room = 0;
    bool found = false;
    while (!found && getline(&line, &room, mounts) > 0) {
        char *rest, *source = strtok_r(line, " ", &rest);
        for (int field = 1; field < 4 && source; field++)
            source = strtok_r(NULL, " ", &rest);
        const char *target = source ? strtok_r(NULL, " ", &rest) : NULL;
        found = target && is_container_directory(source) && str_ends_with(target, "/vgpu") &&
                str_copy(point, LEDGER_PATH, target);
    }
    free(line);
    fclose(mounts);
    return found;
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
static void use_mounted_cache(struct hami_env *hami)
{
    char point[LEDGER_PATH];
    DIR *listing = find_mounted_directory(point) ? opendir(point) : NULL;
    if (!listing)
        return;
    struct stat status;
    time_t newest = 0;
    for (struct dirent *entry; (entry = readdir(listing));) {
        if (!str_ends_with(entry->d_name, HAMI_CACHE_SUFFIX) ||
            fstatat(dirfd(listing), entry->d_name, &status, AT_SYMLINK_NOFOLLOW) != 0 ||
            !S_ISREG(status.st_mode) || status.st_mtime < newest)
            continue;
        newest = status.st_mtime;
        str_format(hami->cache, LEDGER_PATH, "%s/%s", point, entry->d_name);
    }
    closedir(listing);
}

void hami_read(const struct environment *environment, struct hami_env *hami)
{
    hami_env_read(environment, hami);
    /* sudo drops the variables, and a setuid program must not trust them. */
    if (!names_a_quota(hami) && dl_iterate_phdr(is_named_as_hami_core, NULL)) {
        struct environment init = {.overrides = environment->overrides};
        if (!getauxval(AT_SECURE) && variables_read(&init.other, "/proc/1/environ", '\0'))
            hami_env_read(&init, hami);
        variables_free(&init.other);
        if (!names_a_quota(hami))
            use_mounted_cache(hami);
    }
    if (!names_a_quota(hami))
        return;
    if (!*hami->cache && !kai_cache(hami, hami->cache))
        str_copy(hami->cache, LEDGER_PATH, FALLBACK_CACHE);
    if (!ledger_of_cache(hami->cache, hami->settings.ledger) && hami->is_valid)
        hami->is_valid = fail(&hami->error, "the path of the cache file is too long");
}

/* Open to all, as HAMi makes them: a container's processes may belong to several users. */
static bool make_open_directory(const char *path)
{
    return mkdir(path, 0777) == 0 ? chmod(path, 0777) == 0 : errno == EEXIST || access(path, F_OK) == 0;
}

bool hami_make_directory(const struct hami_env *hami, struct error *error)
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
