#include "util/host_limits.h"

#include <sched.h>
#include <stdlib.h>

#include "util/file.h"
#include "util/math.h"
#include "util/str.h"

#define CGROUP_ROOT "/sys/fs/cgroup"

enum {
    PATH_SIZE = 1024
};

struct field {
    const char *key;
    uint64_t value;
};

static bool parse_field(char *line, void *context)
{
    struct field *field = context;
    if (!str_starts_with(line, field->key))
        return false;
    char *start = line + strlen(field->key), *end;
    uint64_t value = strtoull(start, &end, 10);
    field->value = end == start ? field->value : value;
    return true;
}

/* The number after the key, on the first line that begins with it. */
static uint64_t read_field(const char *directory, const char *name, const char *key, uint64_t fallback)
{
    char path[PATH_SIZE + 32];
    struct field field = {key, fallback};
    str_format(path, sizeof path, "%s/%s", directory, name);
    file_find_line(path, parse_field, &field);
    return field.value;
}

uint64_t machine_memory_available(void)
{
    uint64_t kib = read_field("/proc", "meminfo", "MemAvailable:", UINT64_MAX);
    return kib == UINT64_MAX ? kib : kib << 10;
}

struct cgroup {
    const char *controller; /* of version 1; "" for version 2 */
    char path[PATH_SIZE];
};

static bool parse_cgroup(char *line, void *context)
{
    struct cgroup *cgroup = context;
    char *controllers = strchr(line, ':'), *path = controllers ? strchr(++controllers, ':') : NULL;
    if (!path)
        return false;
    *path++ = '\0';
    return strcmp(controllers, cgroup->controller) == 0 &&
           str_format(cgroup->path, sizeof cgroup->path, CGROUP_ROOT "/%s%s", controllers, path);
}

/* The least over the process's cgroup and those above it. In a container, only the last ones may exist. */
static uint64_t least_in_cgroups(const char *controller, uint64_t (*read)(const char *directory))
{
    struct cgroup cgroup = {.controller = controller};
    uint64_t least = UINT64_MAX;
    bool is_found = file_find_line("/proc/self/cgroup", parse_cgroup, &cgroup);
    for (; is_found && strlen(cgroup.path) >= strlen(CGROUP_ROOT); *strrchr(cgroup.path, '/') = '\0')
        least = min_u64(least, read(cgroup.path));
    return least;
}

static uint64_t room_below(uint64_t limit, uint64_t used, uint64_t cache)
{
    return limit == UINT64_MAX ? limit : saturating_sub(limit, saturating_sub(used, cache));
}

static uint64_t memory_in_v2(const char *directory)
{
    return room_below(min_u64(read_field(directory, "memory.max", "", UINT64_MAX),
                              read_field(directory, "memory.high", "", UINT64_MAX)),
                      read_field(directory, "memory.current", "", 0),
                      read_field(directory, "memory.stat", "inactive_file ", 0) +
                          read_field(directory, "memory.stat", "active_file ", 0));
}

static uint64_t memory_in_v1(const char *directory)
{
    return room_below(read_field(directory, "memory.limit_in_bytes", "", UINT64_MAX),
                      read_field(directory, "memory.usage_in_bytes", "", 0),
                      read_field(directory, "memory.stat", "total_inactive_file ", 0) +
                          read_field(directory, "memory.stat", "total_active_file ", 0));
}

uint64_t cgroup_memory_available(void)
{
    return min_u64(least_in_cgroups("", memory_in_v2), least_in_cgroups("memory", memory_in_v1));
}

static uint64_t cpus_in_v2(const char *directory)
{
    char path[PATH_SIZE + 32], text[64], *end;
    str_format(path, sizeof path, "%s/cpu.max", directory);
    if (file_read(path, text, sizeof text) <= 0)
        return UINT64_MAX;
    uint64_t quota = strtoull(text, &end, 10), period = strtoull(end, NULL, 10);
    return quota && period ? quota / period : UINT64_MAX;
}

unsigned usable_cpu_count(void)
{
    cpu_set_t cpus;
    uint64_t count = sched_getaffinity(0, sizeof cpus, &cpus) == 0 ? (uint64_t)CPU_COUNT(&cpus) : CPU_SETSIZE;
    return (unsigned)max_u64(min_u64(count, least_in_cgroups("", cpus_in_v2)), 1);
}
