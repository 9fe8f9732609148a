#include "lib/hooks/exec_env.h"

#include <dlfcn.h>
#include <string.h>

#include "config/env.h"
#include "hami/env.h"
#include "quota/paths.h"

#define VARIABLE "LD_PRELOAD="
#define SEPARATORS ": "
#define FULL_LINK_SUFFIX LEDGER_SUFFIX LINK_SUFFIX

/* One library in a preload list; an empty one ends the list. */
struct item {
    const char *name;
    size_t length;
};

static const char *inherited; /* the preload list, if it has a quota's link */
static struct item innermost;
static struct item next_preload; /* the preload that our ioctl calls, if any */
static bool has_hami_quota;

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

void exec_env_init(const void *next_ioctl)
{
    for (char *const *entry = environment_remembered(); *entry; entry++)
        has_hami_quota |= hami_variable_names_a_quota(*entry);
    const char *list = environment_get("LD_PRELOAD");
    if (!list || !link_from(first_item(list)).length || !(inherited = str_keep(list)))
        return;
    innermost = link_from(first_item(inherited));
    if (next_item(first_item(inherited)).length) /* dladdr is slow: it reads all of libc's symbols */
        next_preload = item_for(next_ioctl);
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

static bool lacks_hami_variables(char *const *environment)
{
    for (; has_hami_quota && environment && *environment; environment++)
        if (hami_variable_names_a_quota(*environment))
            return false;
    return has_hami_quota;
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
    if (!inherited && !has_hami_quota)
        return 0;
    const char *list = preload_list_of(environment);
    if (!lacks_preload(list) && !lacks_hami_variables(environment))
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

static bool has_variable_of(const char *entry, char *const *environment)
{
    size_t length = strcspn(entry, "=") + 1;
    while (environment && *environment && strncmp(*environment, entry, length) != 0)
        environment++;
    return environment && *environment;
}

/* A pod's mode and headroom belong with its limits; a GPUQUOTA_ limit or path defines a separate quota. */
static bool belongs_to_hami_quota(const char *entry)
{
    return !str_starts_with(entry, "GPUQUOTA_MEMORY=") && !str_starts_with(entry, "GPUQUOTA_COMPUTE=") &&
           !str_starts_with(entry, "GPUQUOTA_LEDGER=");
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
    if (lacks_hami_variables(environment))
        for (char *const *entry = environment_remembered(); *entry; entry++)
            if (belongs_to_hami_quota(*entry) && !has_variable_of(*entry, environment))
                *end++ = *entry;
    *end = NULL;
    return restored;
}

void exec_env_visit_ledgers(void (*visit)(const char *path, void *context), void *context)
{
    char path[LEDGER_PATH];
    for (struct item link = innermost; link.length; link = link_from(next_item(link))) {
        size_t length = link.length - strlen(LINK_SUFFIX);
        if (length >= sizeof path)
            continue;
        *(char *)mempcpy(path, link.name, length) = '\0';
        visit(path, context);
    }
}
