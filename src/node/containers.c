#include "node/containers.h"

#include <dirent.h>
#include <stdlib.h>
#include <string.h>

#include "util/str.h"

enum {
    UID_DIGITS = 32
};

bool is_pod_directory(const char *dir)
{
    size_t length = strspn(dir, "0123456789abcdef-");
    return length >= UID_DIGITS && dir[length] == '_';
}

static void copy_sanitized(char *to, size_t size, const char *from, size_t length)
{
    str_format(to, size, "%.*s", (int)length, from);
    str_sanitize(to);
}

void container_from_directory(struct container *container, const char *dir, uint64_t key)
{
    *container = (struct container){.key = key};
    const char *gap = strchr(dir, '_'), *name = gap ? gap + 1 : dir;
    copy_sanitized(container->name, sizeof container->name, name, strlen(name));
    if (gap)
        copy_sanitized(container->pod_uid, sizeof container->pod_uid, dir, (size_t)(gap - dir));
    str_copy(container->pod, sizeof container->pod, container->pod_uid);
}

void container_find_pod(struct container *container, struct pod_names *names)
{
    if (!*container->pod_uid)
        return;
    if (!names->is_read)
        names->count = scandir(names->dir, &names->entries, NULL, NULL);
    names->is_read = true;
    for (int i = 0; i < names->count; i++) {
        const char *entry = names->entries[i]->d_name, *last = strrchr(entry, '_');
        if (!last || strcmp(last + 1, container->pod_uid) != 0)
            continue;
        const char *first = strchr(entry, '_');
        if (first == last)
            continue;
        copy_sanitized(container->namespace, sizeof container->namespace, entry, (size_t)(first - entry));
        copy_sanitized(container->pod, sizeof container->pod, first + 1, (size_t)(last - first - 1));
        return;
    }
}

void pod_names_free(struct pod_names *names)
{
    for (int i = 0; i < names->count; i++)
        free(names->entries[i]);
    free(names->entries);
}
