#include "util/proc.h"

#include <dirent.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "util/file.h"
#include "util/str.h"

#define HOST_PID_NAMESPACE UINT64_C(0xEFFFFFFC)

enum {
    MAX_NAMESPACE_DEPTH = 33,
    TASK_FLAG_EXITING = 0x4,
};

bool read_task_state(const char *name, struct task_state *task)
{
    char path[64], text[1024];
    str_format(path, sizeof path, "/proc/%s/stat", name);
    char *field = file_read(path, text, sizeof text) > 0 ? strrchr(text, ')') : NULL;
    if (!field || strlen(field) < 4)
        return false;
    task->state = field[2];
    field += 3;
    uint64_t values[23];
    for (int number = 4; number <= 22; number++) /* numbered as in proc(5) */
        values[number] = strtoull(field, &field, 10);
    task->pid = (int32_t)strtol(text, NULL, 10);
    task->parent = (int32_t)values[4];
    task->flags = values[9];
    task->threads = values[20];
    task->start_ticks = values[22];
    return true;
}

static uint64_t namespace_of(const char *name)
{
    char path[300];
    struct stat status;
    str_format(path, sizeof path, "/proc/%s/ns/pid", name);
    return stat(path, &status) == 0 ? status.st_ino : 0;
}

static uint64_t process_namespace(void)
{
    return namespace_of("self");
}

bool process_namespace_is_the_hosts(void)
{
    return process_namespace() == HOST_PID_NAMESPACE;
}

struct process_id process_self(void)
{
    struct task_state task = {0};
    read_task_state("self", &task);
    return (struct process_id){
        .namespace = process_namespace(), .start_ticks = task.start_ticks, .pid = getpid(), .uid = geteuid()};
}

void process_command(int32_t pid, char *text, size_t size)
{
    char path[32];
    str_format(path, sizeof path, "/proc/%d/cmdline", pid);
    ssize_t length = file_read(pid ? path : "/proc/self/cmdline", text, size);
    while (length > 0 && text[length - 1] == '\0')
        length--;
    for (ssize_t i = 0; i < length; i++)
        if (text[i] == '\0')
            text[i] = ' ';
    text[length > 0 ? length : 0] = '\0';
}

/* The main thread can end long before the others. */
static bool has_running_thread(int32_t pid)
{
    char name[48];
    str_format(name, sizeof name, "/proc/%d/task", pid);
    DIR *threads = opendir(name);
    if (!threads)
        return false;
    bool found = false;
    for (struct dirent *entry; !found && (entry = readdir(threads));) {
        struct task_state task;
        found = entry->d_name[0] != '.' && str_format(name, sizeof name, "%d/task/%s", pid, entry->d_name) &&
                read_task_state(name, &task) && !(task.flags & TASK_FLAG_EXITING);
    }
    closedir(threads);
    return found;
}

bool process_is_exiting(const struct process_id *id)
{
    char name[16];
    struct task_state task;
    str_format(name, sizeof name, "%d", id->pid);
    if (!read_task_state(name, &task) || task.start_ticks != id->start_ticks)
        return false;
    bool finished = (task.state == 'Z' || task.state == 'X') && task.threads <= 1;
    return (task.flags & TASK_FLAG_EXITING) && !finished &&
           (task.threads <= 1 || !has_running_thread(id->pid));
}

/* A process's PIDs, from the namespace of /proc inwards. */
static int read_pid_chain(const char *name, int32_t pids[MAX_NAMESPACE_DEPTH])
{
    char path[300], text[4096];
    str_format(path, sizeof path, "/proc/%s/status", name);
    char *field = file_read(path, text, sizeof text) > 0 ? strstr(text, "\nNSpid:") : NULL;
    if (!field)
        return 0;
    field += strlen("\nNSpid:");
    int depth = 0;
    while (depth < MAX_NAMESPACE_DEPTH && *field == '\t')
        pids[depth++] = (int32_t)strtol(field, &field, 10);
    return depth;
}

static void translate_inner_namespaces(const struct process_id *const *ids, int32_t *pids, size_t count)
{
    int32_t chain[MAX_NAMESPACE_DEPTH];
    int own_depth = read_pid_chain("self", chain);
    DIR *proc = own_depth ? opendir("/proc") : NULL;
    if (!proc)
        return;
    for (struct dirent *entry; (entry = readdir(proc));) {
        bool is_process = entry->d_name[0] >= '1' && entry->d_name[0] <= '9';
        uint64_t namespace = is_process ? namespace_of(entry->d_name) : 0;
        int depth = -1;
        for (size_t i = 0; namespace && i < count; i++) {
            if (pids[i] || ids[i]->namespace != namespace)
                continue;
            if (depth < 0)
                depth = read_pid_chain(entry->d_name, chain);
            if (depth > own_depth && chain[depth - 1] == ids[i]->pid)
                pids[i] = chain[own_depth - 1];
        }
    }
    closedir(proc);
}

void process_translate(const struct process_id *const *ids, int32_t *pids, size_t count)
{
    uint64_t own = count ? process_namespace() : 0;
    bool any_foreign = false;
    for (size_t i = 0; i < count; i++) {
        pids[i] = ids[i]->namespace == own ? ids[i]->pid : 0;
        any_foreign |= ids[i]->namespace != own;
    }
    if (any_foreign)
        translate_inner_namespaces(ids, pids, count);
}
