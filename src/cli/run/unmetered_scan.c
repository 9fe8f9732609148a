#include "cli/run/unmetered_scan.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "nvidia/rm_ioctl.h"
#include "util/array.h"
#include "util/file.h"
#include "util/hash.h"

enum {
    EAGER_CALLS = 30, /* after these, only one call in CALLS_PER_SCAN scans */
    CALLS_PER_SCAN = 5,
    WARNINGS_MAX = 4,
    DESCRIPTORS_MAX = 1024, /* of one process */
};

static bool read_link(const char *path, char target[LEDGER_PATH])
{
    ssize_t length = readlink(path, target, LEDGER_PATH - 1);
    target[length > 0 ? length : 0] = '\0';
    return length > 0;
}

bool unmetered_scan_init(struct unmetered_scan *scan, const char *library)
{
    char path[32];
    int fd = open(CONTROL_DEVICE, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    str_format(path, sizeof path, "/proc/self/fd/%d", fd);
    read_link(path, scan->device);
    close(fd);
    scan->library = strrchr(library, '/');
    return true;
}

struct task_list {
    size_t count;
    struct task_state *items;
};

static bool add_task(int32_t pid, void *context)
{
    struct task_list *list = context;
    struct task_state task, *added;
    if (read_task(pid, &task) && (added = ARRAY_PUSH(list->items, list->count)))
        *added = task;
    return true;
}

struct device_search {
    const char *device;
    char directory[32];
    int seen;
    bool is_found;
};

static bool check_descriptor(int32_t fd, void *context)
{
    struct device_search *search = context;
    char path[64], target[LEDGER_PATH];
    str_format(path, sizeof path, "%s/%d", search->directory, fd);
    search->is_found = read_link(path, target) && strcmp(target, search->device) == 0;
    return !search->is_found && ++search->seen < DESCRIPTORS_MAX;
}

static bool has_device_open(const struct unmetered_scan *scan, int32_t pid)
{
    struct device_search search = {.device = scan->device};
    str_format(search.directory, sizeof search.directory, "/proc/%d/fd", pid);
    proc_walk(search.directory, check_descriptor, &search);
    return search.is_found;
}

/* An exiting process has no mappings at all, not even a stack, and gets no warning. */
static bool lacks_library(const struct unmetered_scan *scan, int32_t pid)
{
    char path[64], *line = NULL;
    size_t capacity = 0;
    str_format(path, sizeof path, "/proc/%d/maps", pid);
    FILE *maps = fopen(path, "re");
    bool has_library = false, has_stack = false;
    while (maps && !has_library && getline(&line, &capacity, maps) > 0) {
        has_library = strstr(line, scan->library) != NULL;
        has_stack |= strstr(line, "[stack]") != NULL;
    }
    free(line);
    if (maps)
        fclose(maps);
    return has_stack && !has_library;
}

static void check_process(struct unmetered_scan *scan, const struct task_state *task)
{
    uint64_t key = hash_bytes(&(uint64_t[]){task->pid, task->start_ticks}, 2 * sizeof(uint64_t));
    uint64_t *checked = &scan->checked[task->pid % CHECKED_MAX];
    if (*checked == key || scan->warnings >= WARNINGS_MAX || !has_device_open(scan, task->pid))
        return;
    *checked = key;
    char path[64], name[64] = "";
    str_format(path, sizeof path, "/proc/%d/comm", task->pid);
    if (!lacks_library(scan, task->pid) || file_read(path, name, sizeof name) <= 0)
        return;
    scan->warnings++;
    log_msg(
        "warning: PID %d (%s) uses a GPU unmetered: the library is not loaded in it, so the quota neither "
        "counts nor limits it. It is static, or was started without LD_PRELOAD",
        task->pid, str_trim(name));
}

void unmetered_scan_run(struct unmetered_scan *scan)
{
    char self[LEDGER_PATH];
    if ((++scan->calls > EAGER_CALLS && scan->calls % CALLS_PER_SCAN) || !read_link("/proc/self", self))
        return;
    struct task_list list = {0};
    proc_walk("/proc", add_task, &list);
    struct task_state *tasks = list.items;
    size_t count = list.count, found = 0;
    /* A breadth-first search, with the descendants found so far at the front of the list. */
    int32_t parent = (int32_t)strtol(self, NULL, 10);
    for (size_t next = 0;; parent = tasks[next++].pid) {
        for (size_t i = found; i < count; i++) {
            struct task_state task = tasks[i];
            if (task.parent != parent)
                continue;
            tasks[i] = tasks[found];
            tasks[found++] = task;
            check_process(scan, &task);
        }
        if (next == found)
            break;
    }
    free(tasks);
}
