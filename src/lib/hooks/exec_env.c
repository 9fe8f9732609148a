#include "lib/hooks/exec_env.h"

#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "config/env.h"
#include "hami/env.h"
#include "quota/keeper_socket.h"
#include "quota/origin.h"
#include "quota/paths.h"

#define VARIABLE "LD_PRELOAD="
#define SEPARATORS ": "
#define FULL_LINK_SUFFIX LEDGER_SUFFIX LINK_SUFFIX

/* One library in a preload list; an empty one ends the list. */
struct item {
    const char *name;
    size_t length;
};

static const char *inherited;    /* the preload list, if the quota depends on it */
static struct item innermost;    /* the first of the quotas' links */
static struct item own_preload;  /* this library, where there is no link */
static const char *link_target;  /* of the innermost link */
static struct item next_preload; /* the preload that our ioctl calls, if any */
static bool has_hami_quota;
static bool has_own_quota; /* which variables define, and no link */

/* The path of the ledger that a link belongs to. */
static bool ledger_of(struct item link, char path[LEDGER_PATH])
{
    size_t length = link.length - strlen(LINK_SUFFIX);
    if (length < LEDGER_PATH)
        *(char *)mempcpy(path, link.name, length) = '\0';
    return length < LEDGER_PATH;
}

static char *path_of(struct item item, char path[PATH_MAX])
{
    *(char *)mempcpy(path, item.name, item.length < PATH_MAX ? item.length : 0) = '\0';
    return path;
}

static struct item first_item(const char *list)
{
    list += strspn(list, SEPARATORS);
    return (struct item){list, strcspn(list, SEPARATORS)};
}

static struct item next_item(struct item item)
{
    return first_item(item.name + item.length);
}

static bool is_link(struct item item)
{
    size_t length = strlen(FULL_LINK_SUFFIX);
    return item.length > length && memcmp(item.name + item.length - length, FULL_LINK_SUFFIX, length) == 0;
}

static struct item link_from(struct item item)
{
    while (item.length && !is_link(item))
        item = next_item(item);
    return item;
}

static bool is_same(struct item a, struct item b)
{
    return a.length == b.length && memcmp(a.name, b.name, a.length) == 0;
}

static bool is_listed(struct item wanted, const char *list)
{
    struct item item = first_item(list);
    while (item.length && !is_same(item, wanted))
        item = next_item(item);
    return item.length != 0;
}

/* A preload that was found by a search is listed without its directory. */
static struct item item_for(const void *function)
{
    Dl_info info;
    if (!dladdr(function, &info) || !info.dli_fname)
        return (struct item){0};
    const char *slash = strrchr(info.dli_fname, '/');
    struct item item = first_item(inherited);
    while (item.length && !is_same(item, first_item(info.dli_fname)) &&
           !(slash && is_same(item, first_item(slash + 1))))
        item = next_item(item);
    return item;
}

static bool defines_own_quota(const char *entry)
{
    return str_starts_with(entry, "GPUQUOTA_MEMORY=") || str_starts_with(entry, "GPUQUOTA_COMPUTE=") ||
           str_starts_with(entry, "GPUQUOTA_RESERVE=") || str_starts_with(entry, "GPUQUOTA_LEDGER=");
}

static void remember_link_target(void)
{
    char link[PATH_MAX], target[PATH_MAX];
    ssize_t length = readlink(path_of(innermost, link), target, sizeof target - 1);
    if (length > 0) {
        target[length] = '\0';
        link_target = str_keep(target);
    }
}

void exec_env_init(const void *next_ioctl)
{
    for (char *const *entry = environment_remembered(); *entry; entry++) {
        has_hami_quota |= hami_variable_names_a_quota(*entry);
        has_own_quota |= defines_own_quota(*entry);
    }
    const char *list = environment_get("LD_PRELOAD");
    bool has_link = list && link_from(first_item(list)).length;
    has_own_quota &= !has_link;
    if (has_own_quota)
        origin_remember();
    if (!list || !(has_hami_quota || has_own_quota || has_link) || !(inherited = str_keep(list)))
        return;
    innermost = link_from(first_item(inherited));
    if (innermost.length)
        remember_link_target();
    else if (!(own_preload = item_for((const void *)exec_env_init)).length)
        inherited = NULL; /* /etc/ld.so.preload loads the library into every program */
    /* dladdr is slow: it reads all of libc's symbols */
    if (inherited && next_item(first_item(inherited)).length)
        next_preload = item_for(next_ioctl);
}

/* Recreates a deleted link, if its quota still exists and is this user's. */
static void restore_link(const char *link)
{
    char ledger[LEDGER_PATH];
    struct stat status;
    if (link_target && ledger_of(innermost, ledger) && lstat(ledger, &status) == 0 &&
        status.st_uid == geteuid())
        (void)!symlink(link_target, link);
}

void exec_env_check_preload(void)
{
    struct item preload = innermost.length ? innermost : own_preload;
    if (!preload.length || !memchr(preload.name, '/', preload.length))
        return;
    char path[PATH_MAX];
    int saved_errno = errno;
    if (access(path_of(preload, path), R_OK) != 0) {
        restore_link(path);
        if (access(path, R_OK) != 0) {
            WARN_ONCE("programs started from here are outside the quota, because %s cannot be loaded: %s",
                      path, errno_text(errno));
            if (innermost.length && ledger_of(innermost, path))
                keeper_note_escape(path);
        }
    }
    errno = saved_errno;
}

/* If the variable is set twice, the dynamic linker takes the last value. */
static const char *preload_list_of(char *const *environment)
{
    const char *list = "";
    for (; environment && *environment; environment++)
        if (str_starts_with(*environment, VARIABLE))
            list = *environment + strlen(VARIABLE);
    return list;
}

/* The first link decides the quota. An unknown link ahead of ours belongs to a nested `run`. */
static bool keeps_the_quota(const char *list)
{
    struct item first = link_from(first_item(list));
    if (!innermost.length)
        return first.length || is_listed(own_preload, list);
    return is_same(first, innermost) || (is_listed(innermost, list) && !is_listed(first, inherited));
}

static bool lacks_next_preload(const char *list)
{
    return next_preload.length && !is_listed(next_preload, list);
}

static bool lacks_preload(const char *list)
{
    return inherited && (!keeps_the_quota(list) || lacks_next_preload(list));
}

static bool has_variable_of(const char *entry, char *const *environment)
{
    size_t length = strcspn(entry, "=") + 1;
    while (environment && *environment && strncmp(*environment, entry, length) != 0)
        environment++;
    return environment && *environment;
}

/* Under `run` the link defines the quota, and so GPUQUOTA_ limits and paths are not needed. */
static bool is_missing(const char *entry, char *const *environment)
{
    bool is_needed = has_own_quota || (has_hami_quota && !defines_own_quota(entry));
    return is_needed && !has_variable_of(entry, environment);
}

static bool lacks_variables(char *const *environment)
{
    for (char *const *entry = environment_remembered(); *entry; entry++)
        if (is_missing(*entry, environment))
            return true;
    return false;
}

static size_t count_of(char *const *entries)
{
    size_t count = 0;
    while (entries && entries[count])
        count++;
    return count;
}

static size_t max_entries(char *const *environment)
{
    return count_of(environment) + count_of(environment_remembered()) + 2;
}

size_t exec_env_size(char *const *environment)
{
    if (!inherited && !has_hami_quota && !has_own_quota)
        return 0;
    const char *list = preload_list_of(environment);
    if (!lacks_preload(list) && !lacks_variables(environment))
        return 0;
    size_t text =
        sizeof VARIABLE + strlen(list) + 1 + (inherited ? strlen(inherited) + next_preload.length + 2 : 0);
    return max_entries(environment) * sizeof(char *) + text;
}

static char *append(char *end, struct item item)
{
    end = mempcpy(end, item.name, item.length);
    *end = ':';
    return end + 1;
}

static char *write_preload(char *entry, const char *list)
{
    char *end = stpcpy(entry, VARIABLE);
    bool restores_links = !keeps_the_quota(list);
    if (restores_links && own_preload.length)
        end = append(end, own_preload);
    for (struct item link = innermost; restores_links && link.length; link = link_from(next_item(link)))
        end = append(end, link);
    for (struct item item = first_item(list); item.length; item = next_item(item))
        if (!restores_links || !is_link(item) || !is_listed(item, inherited))
            end = append(end, item);
    if (lacks_next_preload(list) && !is_link(next_preload))
        end = append(end, next_preload);
    end[-1] = '\0';
    return entry;
}

char **exec_env_restore(char *const *environment, void *buffer)
{
    char **restored = buffer, **end = restored;
    const char *list = preload_list_of(environment);
    bool sets_preload = lacks_preload(list);
    for (char *const *entry = environment; entry && *entry; entry++)
        if (!sets_preload || !str_starts_with(*entry, VARIABLE))
            *end++ = *entry;
    if (sets_preload)
        *end++ = write_preload((char *)(restored + max_entries(environment)), list);
    for (char *const *entry = environment_remembered(); *entry; entry++)
        if (is_missing(*entry, environment))
            *end++ = *entry;
    *end = NULL;
    return restored;
}

void exec_env_visit_ledgers(void (*visit)(const char *path, void *context), void *context)
{
    char path[LEDGER_PATH];
    for (struct item link = innermost; link.length; link = link_from(next_item(link)))
        if (ledger_of(link, path))
            visit(path, context);
}
