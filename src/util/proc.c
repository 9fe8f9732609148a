#include "util/proc.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "util/file.h"
#include "util/str.h"

#define HOST_PID_NAMESPACE UINT64_C(0xEFFFFFFC)

enum {
    ANCESTORS_MAX = 64,
    NAMESPACE_DEPTH_MAX = 33,
    TASK_FLAG_EXITING = 0x4,
};

bool proc_walk(const char *directory, bool (*visit)(int32_t number, void *context), void *context)
{
    DIR *listing = file_open_directory(directory);
    if (!listing)
        return true;
    bool goes_on = true;
    for (struct dirent *entry; goes_on && (entry = readdir(listing));)
        if (entry->d_name[0] >= '0' && entry->d_name[0] <= '9')
            goes_on = visit((int32_t)strtol(entry->d_name, NULL, 10), context);
    closedir(listing);
    return goes_on;
}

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

bool read_task(int32_t pid, struct task_state *task)
{
    char name[16];
    return pid > 0 && str_format(name, sizeof name, "%d", pid) && read_task_state(name, task);
}

bool proc_walk_ancestors(bool (*visit)(int32_t pid, void *context), void *context)
{
    struct task_state task;
    char name[16] = "self";
    for (int depth = 0; depth < ANCESTORS_MAX && read_task_state(name, &task) && task.parent > 0; depth++) {
        if (!visit(task.parent, context))
            return false;
        str_format(name, sizeof name, "%d", task.parent);
    }
    return true;
}

static bool has_ending(char *line, void *ending)
{
    return str_ends_with(line, ending);
}

bool process_maps_file(int32_t pid, const char *ending)
{
    char path[32];
    str_format(path, sizeof path, "/proc/%d/maps", pid);
    return file_find_line(path, has_ending, (void *)ending);
}

static uint64_t namespace_of(const char *name)
{
    char path[64];
    struct stat status;
    str_format(path, sizeof path, "/proc/%s/ns/pid", name);
    return stat(path, &status) == 0 ? status.st_ino : 0;
}

uint64_t process_namespace(void)
{
    return namespace_of("self");
}

bool process_namespace_is_the_hosts(void)
{
    return process_namespace() == HOST_PID_NAMESPACE;
}

bool proc_is_own(void)
{
    struct task_state task;
    return read_task_state("self", &task) && task.pid == getpid();
}

struct process_id process_self(void)
{
    struct task_state task = {0};
    read_task_state("self", &task);
    return (struct process_id){
        .namespace = process_namespace(), .start_ticks = task.start_ticks, .pid = getpid(), .uid = geteuid()};
}

/* A column, counted from 0, of a line near the start of /proc/PID/status. */
static bool read_status(int32_t pid, const char *key, int column, uint32_t *value)
{
    char path[64], text[2048];
    str_format(path, sizeof path, "/proc/%d/status", pid);
    char *field = file_read(path, text, sizeof text) > 0 ? strstr(text, key) : NULL;
    if (!field)
        return false;
    field += strlen(key);
    for (; column >= 0; column--)
        *value = (uint32_t)strtoul(field, &field, 10);
    return true;
}

uint32_t process_user(int32_t pid)
{
    uint32_t user;
    return read_status(pid, "\nUid:\t", 1, &user) ? user : UNKNOWN_USER;
}

int32_t process_of_thread(int32_t thread)
{
    uint32_t pid;
    return read_status(thread, "\nTgid:\t", 0, &pid) ? (int32_t)pid : thread;
}

bool process_is_running(int32_t pid, uint64_t *start_ticks)
{
    struct task_state task = {0};
    bool is_visible = read_task(pid, &task);
    *start_ticks = task.start_ticks;
    if (is_visible)
        return (task.state != 'Z' && task.state != 'X') || task.threads > 1;
    return pid > 0 && kill(pid, 0) != 0 && errno == EPERM;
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

static bool thread_is_exiting(int32_t thread, void *unused)
{
    (void)unused;
    struct task_state task;
    return !read_task(thread, &task) || task.flags & TASK_FLAG_EXITING;
}

bool process_is_exiting(const struct process_id *id)
{
    char name[32];
    struct task_state task;
    if (!read_task(id->pid, &task) || task.start_ticks != id->start_ticks)
        return false;
    bool finished = (task.state == 'Z' || task.state == 'X') && task.threads <= 1;
    /* The main thread can end long before the others. */
    str_format(name, sizeof name, "/proc/%d/task", id->pid);
    return (task.flags & TASK_FLAG_EXITING) && !finished &&
           (task.threads <= 1 || proc_walk(name, thread_is_exiting, NULL));
}

/* A process's PIDs, from the namespace of /proc inwards. */
struct pid_chain {
    int depth;
    int32_t pids[NAMESPACE_DEPTH_MAX];
};

static bool parse_pid_chain(char *line, void *context)
{
    struct pid_chain *chain = context;
    if (!str_starts_with(line, "NSpid:"))
        return false;
    for (line += strlen("NSpid:"); chain->depth < NAMESPACE_DEPTH_MAX && *line == '\t';)
        chain->pids[chain->depth++] = (int32_t)strtol(line, &line, 10);
    return true;
}

static struct pid_chain read_pid_chain(const char *name)
{
    char path[64];
    struct pid_chain chain = {0};
    str_format(path, sizeof path, "/proc/%s/status", name);
    file_find_line(path, parse_pid_chain, &chain);
    return chain;
}

struct translation {
    const struct process_id *const *ids;
    int32_t *pids;
    size_t count;
    int own_depth;
};

static bool translate_one(int32_t pid, void *context)
{
    const struct translation *job = context;
    char name[16];
    str_format(name, sizeof name, "%d", pid);
    uint64_t namespace = namespace_of(name);
    struct pid_chain chain = {.depth = -1};
    for (size_t i = 0; namespace && i < job->count; i++) {
        if (job->pids[i] || job->ids[i]->namespace != namespace)
            continue;
        if (chain.depth < 0)
            chain = read_pid_chain(name);
        if (chain.depth > job->own_depth && chain.pids[chain.depth - 1] == job->ids[i]->pid)
            job->pids[i] = chain.pids[job->own_depth - 1];
    }
    return true;
}

void process_translate(const struct process_id *const *ids, int32_t *pids, size_t count)
{
    uint64_t own = count ? process_namespace() : 0;
    bool any_foreign = false;
    for (size_t i = 0; i < count; i++) {
        pids[i] = ids[i]->namespace == own ? ids[i]->pid : 0;
        any_foreign |= ids[i]->namespace != own;
    }
    struct translation job = {ids, pids, count, any_foreign ? read_pid_chain("self").depth : 0};
    if (job.own_depth)
        proc_walk("/proc", translate_one, &job);
}
