#include "cli/run/unmetered_scan.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "nvidia/rm_ioctl.h"
#include "util/file.h"
#include "util/hash.h"

enum {
    EAGER_CALLS = 30, /* after these, only every so many calls look */
    CALLS_PER_LOOK = 5,
    MOST_WARNINGS = 4,
    MOST_DESCRIPTORS = 1024, /* of one process */
};

static bool read_link(const char *path, char target[LEDGER_PATH])
{
    ssize_t length = readlink(path, target, LEDGER_PATH - 1);
    target[length > 0 ? length : 0] = '\0';
    return length > 0;
}

bool lookout_start(struct lookout *lookout, const char *library)
{
    char path[32];
    int fd = open(CONTROL_DEVICE, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    str_format(path, sizeof path, "/proc/self/fd/%d", fd);
    read_link(path, lookout->device);
    close(fd);
    lookout->library = strrchr(library, '/');
    return true;
}

static struct task_state *list_tasks(size_t *count)
{
    struct task_state *tasks = NULL, task;
    DIR *proc = opendir("/proc");
    *count = 0;
    for (struct dirent *entry; proc && (entry = readdir(proc));) {
        bool is_process = entry->d_name[0] >= '1' && entry->d_name[0] <= '9';
        struct task_state *more = is_process && read_task_state(entry->d_name, &task)
                                      ? realloc(tasks, (*count + 1) * sizeof task)
                                      : NULL;
        if (more) {
            tasks = more;
            tasks[(*count)++] = task;
        }
    }
    if (proc)
        closedir(proc);
    return tasks;
}

static bool has_device_open(const struct lookout *lookout, int32_t pid)
{
    char path[320], target[LEDGER_PATH];
    str_format(path, sizeof path, "/proc/%d/fd", pid);
    DIR *listing = opendir(path);
    if (!listing)
        return false;
    bool found = false;
    struct dirent *entry;
    for (int seen = 0; !found && seen < MOST_DESCRIPTORS && (entry = readdir(listing)); seen++) {
        str_format(path, sizeof path, "/proc/%d/fd/%s", pid, entry->d_name);
        found = read_link(path, target) && strcmp(target, lookout->device) == 0;
    }
    closedir(listing);
    return found;
}

/* A process that is ending has no mappings, and is given the benefit of the doubt. */
static bool lacks_library(const struct lookout *lookout, int32_t pid)
{
    char path[64], *line = NULL;
    size_t room = 0;
    str_format(path, sizeof path, "/proc/%d/maps", pid);
    FILE *maps = fopen(path, "re");
    bool has_library = false, is_whole = false;
    while (maps && !has_library && getline(&line, &room, maps) > 0) {
        has_library = strstr(line, lookout->library) != NULL;
        is_whole |= strstr(line, "[stack]") != NULL;
    }
    free(line);
    if (maps)
        fclose(maps);
    return is_whole && !has_library;
}

static void judge(struct lookout *lookout, const struct task_state *task)
{
    uint64_t key = hash_bytes(&(uint64_t[]){task->pid, task->start_ticks}, 2 * sizeof(uint64_t));
    uint64_t *judged = &lookout->judged[task->pid % LOOKOUT_REMEMBERS];
    if (*judged == key || lookout->warnings >= MOST_WARNINGS || !has_device_open(lookout, task->pid))
        return;
    *judged = key;
    char path[64], name[64] = "";
    str_format(path, sizeof path, "/proc/%d/comm", task->pid);
    if (!lacks_library(lookout, task->pid) || file_read(path, name, sizeof name) <= 0)
        return;
    lookout->warnings++;
    log_msg(
        "warning: PID %d (%s) uses a GPU unmetered: the library is not loaded in it, so the quota neither "
        "counts nor limits it. It is static, or was started without LD_PRELOAD",
        task->pid, str_trim(name));
}

void lookout_look(struct lookout *lookout)
{
    char self[LEDGER_PATH];
    if ((++lookout->calls > EAGER_CALLS && lookout->calls % CALLS_PER_LOOK) || !read_link("/proc/self", self))
        return;
    size_t count, found = 0;
    struct task_state *tasks = list_tasks(&count);
    /* Descendants gather at the front, where each gets its turn as a parent. */
    int32_t parent = (int32_t)strtol(self, NULL, 10);
    for (size_t next = 0;; parent = tasks[next++].pid) {
        for (size_t i = found; i < count; i++) {
            struct task_state task = tasks[i];
            if (task.parent != parent)
                continue;
            tasks[i] = tasks[found];
            tasks[found++] = task;
            judge(lookout, &task);
        }
        if (next == found)
            break;
    }
    free(tasks);
}
