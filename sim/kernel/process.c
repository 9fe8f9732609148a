/* Each process holds a POSIX lock on its own byte of one file. Linux reports a lock's holder by the PID that
 * it has in the namespace of whoever asks, which is the very translation that the real driver makes. */
#include "process.h"
#include "machine.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

/* No process can learn a host PID from inside a namespace, so those are made up from here on. */
enum {
    MADE_UP_PIDS = 3000000
};

static _Atomic uint64_t own_pid_and_serial;
/* Never closed, since closing any descriptor of the file would drop the lock. */
static _Atomic int process_file = -1;
static _Atomic uint32_t own_namespace;

/* The PID alone would miss a child that is PID 1 of a new namespace, as its parent is of the old. */
static void forget_identity(void)
{
    own_pid_and_serial = 0;
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, forget_identity);
}

static uint32_t own_serial(uint32_t pid)
{
    uint64_t known = own_pid_and_serial;
    if (known >> 32 == pid)
        return (uint32_t)known;
    uint32_t serial = ++machine->last_process;
    struct flock lock = {.l_type = F_RDLCK, .l_whence = SEEK_SET, .l_start = serial, .l_len = 1};
    own_namespace = own_pid_namespace();
    process_file = open_process_file();
    fcntl(process_file, F_SETLK, &lock);
    bool first = atomic_compare_exchange_strong(&own_pid_and_serial, &known, (uint64_t)pid << 32 | serial);
    return first ? serial : (uint32_t)known;
}

struct identity own_identity(void)
{
    struct identity own = {.pid = syscall(SYS_getpid), .thread = syscall(SYS_gettid)};
    own.serial = own_serial(own.pid);
    own.pid_namespace = own_namespace;
    const char *chosen = getenv("GPUSIM_HOST_PID");
    if (chosen)
        own.host_pid = strtoul(chosen, NULL, 10);
    else
        own.host_pid = in_host_namespace(&own) ? own.pid : MADE_UP_PIDS + own.serial;
    return own;
}

bool same_process(const struct identity *one, const struct identity *other)
{
    return one->pid == other->pid && one->pid_namespace == other->pid_namespace;
}

bool in_host_namespace(const struct identity *process)
{
    return process->pid_namespace == machine->host_namespace;
}

uint32_t visible_pid(const struct identity *process, const struct identity *viewer)
{
    if (process->pid_namespace == viewer->pid_namespace)
        return process->pid;
    struct flock lock = {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = process->serial, .l_len = 1};
    if (fcntl(process_file, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK && lock.l_pid > 0)
        return lock.l_pid;
    return in_host_namespace(viewer) ? process->host_pid : 0;
}

uint32_t translated_pid(const struct identity *process, const struct identity *viewer)
{
    if (process->pid_namespace == viewer->pid_namespace && translation_gives_thread(driver_version()))
        return process->thread;
    return visible_pid(process, viewer);
}

uint32_t host_pid(const struct identity *process, const struct identity *viewer)
{
    return in_host_namespace(viewer) ? visible_pid(process, viewer) : process->host_pid;
}
