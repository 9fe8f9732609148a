/* HAMi's DRA driver names a cache file's directory after the claim. Only the mounts of a process in the
 * container connect that with a pod: the kubelet mounts a file from pods/UID/containers/NAME into each. */
#include <stdio.h>
#include <string.h>

#include "node/scan.h"
#include "util/file.h"
#include "util/proc.h"

struct mounts {
    struct scan *scan;
    size_t unknown;             /* quotas that still lack their pod */
    struct container container; /* of the process being read */
    char claim[64];
};

static bool lacks_pod(const struct container *container)
{
    return container->is_claim && !*container->pod_uid;
}

static bool read_mount(char *line, void *context)
{
    struct mounts *mounts = context;
    struct container *container = &mounts->container;
    char source[512], uid[sizeof container->pod_uid], name[sizeof container->name], directory[256];
    if (sscanf(line, "%*s %*s %*s %511s", source) != 1)
        return false;
    const char *pod = strstr(source, "/pods/"), *claim = strstr(source, CLAIMS_DIR);
    if (pod && sscanf(pod, "/pods/%63[^/]/containers/%127[^/]", uid, name) == 2) {
        str_format(directory, sizeof directory, "%s_%s", uid, name);
        container_from_directory(container, directory, 0);
    } else if (claim && !pod) {
        str_copy(mounts->claim, sizeof mounts->claim, claim + strlen(CLAIMS_DIR));
    }
    return *container->pod_uid && *mounts->claim;
}

static bool read_process(int32_t pid, void *context)
{
    struct mounts *mounts = context;
    char path[32];
    str_format(path, sizeof path, "/proc/%d/mountinfo", pid);
    *mounts->container.pod_uid = *mounts->claim = '\0';
    bool has_claim = file_find_line(path, read_mount, mounts);
    for (size_t i = 0; has_claim && i < mounts->scan->count; i++) {
        struct container *container = &mounts->scan->quotas[i]->container;
        if (lacks_pod(container) && strcmp(container->name, mounts->claim) == 0) {
            mounts->container.key = container->key;
            *container = mounts->container;
            mounts->unknown--;
        }
    }
    return mounts->unknown > 0;
}

void scan_find_claim_pods(struct scan *scan)
{
    struct mounts mounts = {.scan = scan};
    for (size_t i = 0; i < scan->count; i++)
        mounts.unknown += lacks_pod(&scan->quotas[i]->container);
    if (mounts.unknown)
        proc_walk("/proc", read_process, &mounts);
}
