#include "node/containers.h"

#include <dirent.h>
#include <stdlib.h>
#include <string.h>

#include "util/str.h"

enum {
    UID_DIGITS = 32
};

bool names_a_pod(const char *folder)
{
    size_t length = strspn(folder, "0123456789abcdef-");
    return length >= UID_DIGITS && folder[length] == '_';
}

static void take(char *to, size_t size, const char *from, size_t length)
{
    str_format(to, size, "%.*s", (int)length, from);
    str_sanitize(to);
}

void container_from_folder(struct container *container, const char *folder, uint64_t key)
{
    *container = (struct container){.key = key};
    const char *gap = strchr(folder, '_'), *name = gap ? gap + 1 : folder;
    take(container->name, sizeof container->name, name, strlen(name));
    if (gap)
        take(container->pod_uid, sizeof container->pod_uid, folder, (size_t)(gap - folder));
    str_copy(container->pod, sizeof container->pod, container->pod_uid);
}

void container_find_pod(struct container *container, struct pod_names *names)
{
    if (!*container->pod_uid)
        return;
    if (!names->is_read)
        names->count = scandir(names->folder, &names->entries, NULL, NULL);
    names->is_read = true;
    for (int i = 0; i < names->count; i++) {
        const char *entry = names->entries[i]->d_name, *last = strrchr(entry, '_');
        if (!last || strcmp(last + 1, container->pod_uid) != 0)
            continue;
        const char *first = strchr(entry, '_');
        if (first == last)
            continue;
        take(container->namespace, sizeof container->namespace, entry, (size_t)(first - entry));
        take(container->pod, sizeof container->pod, first + 1, (size_t)(last - first - 1));
        return;
    }
}

void pod_names_free(struct pod_names *names)
{
    for (int i = 0; i < names->count; i++)
        free(names->entries[i]);
    free(names->entries);
}
