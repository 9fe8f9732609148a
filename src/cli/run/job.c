#include "cli/run/job.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "cli/cli.h"
#include "util/clock.h"

enum {
    BATCH_MAX = 256,
    OBSERVER_TIMEOUT_MS = 50,
};

/* timeout(1) signals its child and then the group, and service managers signal each process in turn. A signal
 * to `run` alone waits this long for such a second one, which would reach the command by itself. */
#define GROUP_SIGNAL_WAIT (20 * MILLISECOND)

struct signal_counts {
    uint16_t of[NSIG];
};

void close_descriptors(bool (*keep)(int fd, const void *context), const void *context)
{
    DIR *listing = opendir("/proc/self/fd");
    for (struct dirent *entry; listing && (entry = readdir(listing));) {
        int fd = (int)strtol(entry->d_name, NULL, 10);
        if (*entry->d_name == '.' || fd == dirfd(listing) || keep(fd, context))
            continue;
        close(fd);
        if (fd <= STDERR_FILENO)
            open("/dev/null", O_RDWR | O_CLOEXEC); /* takes the lowest free number */
    }
    if (listing)
        closedir(listing);
}

void set_signal_blocked(int number, bool is_blocked)
{
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, number);
    sigprocmask(is_blocked ? SIG_BLOCK : SIG_UNBLOCK, &set, NULL);
}

bool process_is_stopped(pid_t pid)
{
    struct task_state task;
    return read_task(pid, &task) && task.state == 'T';
}

static bool take_signal(siginfo_t *info)
{
    sigset_t all;
    sigfillset(&all);
    return sigtimedwait(&all, info, &(struct timespec){0}) > 0;
}

static bool is_observers(int fd, const void *context)
{
    const struct job *job = context;
    return fd == job->observer_socket || fd == job->run_end;
}

/* Answers each byte from `run` with the signals received since the last. Its title has the command's words
 * but not "gpuquota", so that pkill selects it only together with the command. */
static _Noreturn void observe_signals(const struct job *job)
{
    prctl(PR_SET_PDEATHSIG, SIGCONT); /* in case it is stopped at that moment */
    set_process_title("gq-signals", job->command);
    close_descriptors(is_observers, job);
    for (char request; read(job->observer_socket, &request, 1) == 1;) {
        struct signal_counts counts = {{0}};
        siginfo_t info;
        for (int i = 0; i < BATCH_MAX && take_signal(&info); i++)
            counts.of[info.si_signo] += info.si_signo != SIGCONT || info.si_pid != job->run;
        send(job->observer_socket, &counts, sizeof counts, MSG_NOSIGNAL);
    }
    send(job->run_end, &(char){MESSAGE_RUN_KILLED}, 1, MSG_NOSIGNAL);
    _exit(0);
}

/* Adds the observer's counts. If it has been killed, every signal looks as if it was for `run` alone. */
static void ask_observer(const struct job *job, struct signal_counts *total)
{
    struct signal_counts counts;
    if (send(job->observer_socket, "", 1, MSG_NOSIGNAL) != 1)
        return;
    while (poll(&(struct pollfd){job->observer_socket, POLLIN, 0}, 1, OBSERVER_TIMEOUT_MS) == 0)
        kill(job->observer, SIGCONT); /* the group may have been stopped, and only `run` continued */
    if (read(job->observer_socket, &counts, sizeof counts) == sizeof counts)
        for (int number = 1; number < NSIG; number++)
            total->of[number] += counts.of[number];
}

static void block_all(sigset_t *previous)
{
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, previous);
}

static bool make_socket_pair(int *one, int *other, struct error *error)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0)
        return fail(error, "cannot create a socket: %s", strerror(errno));
    *one = ends[0];
    *other = ends[1];
    return true;
}

bool job_init(struct job *job, char **command, struct error *error)
{
    *job = (struct job){.command = command, .run = getpid(), .group = getpgrp(), .session = getsid(0)};
    return make_socket_pair(&job->run_end, &job->keeper_end, error);
}

bool job_start_observer(struct job *job, struct error *error)
{
    int run_end = -1;
    sigset_t previous;
    if (!make_socket_pair(&run_end, &job->observer_socket, error))
        return false;
    block_all(&previous);
    pid_t observer = fork();
    if (observer == 0)
        observe_signals(job);
    if (observer < 0)
        return fail(error, "cannot start a process: %s", strerror(errno));
    sigprocmask(SIG_SETMASK, &previous, NULL);
    close(job->observer_socket);
    job->observer = observer;
    job->observer_socket = run_end;
    return true;
}

void job_block_signals(struct job *job)
{
    block_all(&job->inherited_mask);
    job->inherited_sigchld = signal(SIGCHLD, SIG_DFL);
}

/* systemd names the process that is to take its sockets and answer its watchdog. */
static void inherit_service_pids(pid_t run)
{
    static const char *const names[] = {"LISTEN_PID", "WATCHDOG_PID"};
    static char entries[COUNT_OF(names)][32];
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        char runs[32];
        str_format(runs, sizeof runs, "%s=%d", names[i], (int)run);
        str_format(entries[i], sizeof entries[i], "%s=%d", names[i], (int)getpid());
        for (char **entry = environ; *entry; entry++)
            *entry = strcmp(*entry, runs) == 0 ? entries[i] : *entry;
    }
}

bool job_spawn(struct job *job)
{
    /* vfork hands this core to the child; after fork it would wait for another to wake. */
    // NOLINTBEGIN(clang-analyzer-security.insecureAPI.vfork,clang-analyzer-unix.Vfork)
    pid_t child = vfork();
    if (child != 0)
        return (job->pid = child) > 0;
    if (getpgrp() != job->group && setpgid(0, job->group) != 0)
        _exit(EXIT_NOT_RUN); /* the whole group has been killed */
    /* Earlier signals to the group have missed this process. Once the observer has forgotten them, `run`
     * forwards them. */
    ask_observer(job, &(struct signal_counts){{0}});
    signal(SIGCHLD, job->inherited_sigchld);
    sigprocmask(SIG_SETMASK, &job->inherited_mask, NULL);
    inherit_service_pids(job->run);
    execvp(job->command[0], job->command);
    log_msg("cannot run %s: %s", job->command[0], strerror(errno));
    _exit(errno == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_EXECUTE);
    // NOLINTEND(clang-analyzer-security.insecureAPI.vfork,clang-analyzer-unix.Vfork)
}

static bool is_stop_signal(int number)
{
    return number == SIGTSTP || number == SIGTTIN || number == SIGTTOU;
}

/* If `run` leads its group, the command would have led it without `run`. Then setpgid would have changed
 * nothing, and setsid(1) would have forked a detached process. */
static void forward(const struct job *job, const siginfo_t *info, bool to_group)
{
    int number = info->si_signo;
    bool run_is_leader = job->run == job->group, has_own_session = getsid(job->pid) != job->session;
    bool has_own_group = !has_own_session && getpgid(job->pid) == job->pid;
    if (run_is_leader && has_own_session) {
        /* Ctrl-C still has to end the wait of a user who has it in the foreground. */
        if (info->si_code == SI_KERNEL ? number == SIGINT || number == SIGQUIT
                                       : !to_group && number != SIGKILL)
            kill(job->pid, number);
        return;
    }
    /* Its own group is orphaned, as the keeper is in another session, and so ignores the other stop signals.
     */
    if (has_own_group && is_stop_signal(number) && job->run != job->session)
        number = SIGSTOP;
    if (!to_group && info->si_code == SI_QUEUE)
        sigqueue(job->pid, number, info->si_value);
    else if (!to_group)
        kill(job->pid, number);
    else if (run_is_leader && has_own_group)
        killpg(job->pid, number);
}

void job_forward_sigkill(const struct job *job, bool to_group)
{
    forward(job, &(siginfo_t){.si_signo = SIGKILL}, to_group && getpgid(job->pid) != job->group);
}

struct signal_batch {
    size_t count;
    siginfo_t received[BATCH_MAX];
    struct signal_counts to_group;
};

/* True if it has added any. */
static bool take_signals(struct signal_batch *batch)
{
    size_t before = batch->count;
    for (siginfo_t *info; batch->count < BATCH_MAX && take_signal(info = &batch->received[batch->count]);)
        batch->count += info->si_signo != SIGCHLD || info->si_code <= 0; /* not about a child of ours */
    return batch->count > before;
}

/* The kernel signals a group's newest process first, so the observer has each signal before `run` does. */
static void synchronize(const struct job *job, struct signal_batch *batch)
{
    do
        ask_observer(job, &batch->to_group);
    while (take_signals(batch));
}

static bool is_worth_waiting(const struct signal_batch *batch)
{
    for (const siginfo_t *info = batch->received; info < batch->received + batch->count; info++)
        if (is_stop_signal(info->si_signo) || info->si_signo == SIGCONT)
            return false; /* a delay could change their order */
    for (const siginfo_t *info = batch->received; info < batch->received + batch->count; info++)
        if (info->si_code == SI_USER && !batch->to_group.of[info->si_signo])
            return true;
    return false;
}

static bool is_from_within(const struct job *job, const siginfo_t *info)
{
    return info->si_code <= 0 && info->si_pid &&
           (info->si_pid == job->pid || info->si_pid == job->run || info->si_pid == job->keeper);
}

/* SIGCONT and the stop signals discard each other while they are pending, also in the observer. */
static bool is_superseded(const struct signal_batch *batch, const siginfo_t *info)
{
    for (const siginfo_t *later = info + 1; later < batch->received + batch->count; later++)
        if (info->si_signo == SIGCONT ? is_stop_signal(later->si_signo)
                                      : is_stop_signal(info->si_signo) && later->si_signo == SIGCONT)
            return true;
    return false;
}

bool job_forward_signals(const struct job *job, bool should_flush)
{
    static struct signal_batch batch;
    batch.count = 0;
    batch.to_group = (struct signal_counts){{0}};
    if (!take_signals(&batch) && !should_flush)
        return false;
    synchronize(job, &batch);
    if (is_worth_waiting(&batch)) {
        sleep_ns(GROUP_SIGNAL_WAIT);
        synchronize(job, &batch);
    }
    bool is_done[NSIG] = {false};
    for (const siginfo_t *info = batch.received; info < batch.received + batch.count; info++) {
        int number = info->si_signo;
        bool to_group = batch.to_group.of[number] > 0;
        if (is_done[number] || is_from_within(job, info) || is_superseded(&batch, info))
            continue;
        /* Standard signals merge while they are pending. But a SIGSTOP may have come between two SIGCONT. */
        is_done[number] = number < SIGRTMIN && number != SIGCONT;
        batch.to_group.of[number] -= to_group;
        forward(job, info, to_group);
    }
    return batch.count > 0;
}
