#include "cli/run/supervise.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "util/clock.h"
#include "util/str.h"

/* A pipe or socket that the command closes must close for its peer too. Closing a regular file could drop a
 * POSIX lock that the caller took for the job. */
static bool is_runs(int fd, const void *context)
{
    (void)context;
    struct stat status;
    return fd == STDERR_FILENO || fcntl(fd, F_GETFD) == FD_CLOEXEC ||
           (fstat(fd, &status) == 0 && S_ISREG(status.st_mode));
}

bool supervise_start(struct job *job, struct job_quota *quota, struct error *error)
{
    job_block_signals(job);
    prctl(PR_SET_CHILD_SUBREAPER, 1); /* if the keeper is killed, the command becomes our child */
    /* PID 1 outlives every other process anyway, and remains the command's parent. */
    if (job->run == 1 ? !keeper_follow(quota, job, 1) || !job_spawn(job) : !keeper_start(quota, job))
        return fail(error, "cannot start a process: %s", strerror(errno));
    close_descriptors(is_runs, NULL);
    return true;
}

static void raise_with_default_action(int number)
{
    signal(number, SIG_DFL);
    kill(getpid(), number);
    set_signal_blocked(number, false);
    set_signal_blocked(number, true);
}

/* The news may be stale: `run` may have been stopped and continued together with the command. */
static void stop_with_command(const struct job *job, int number)
{
    bool is_stopped;
    do /* a stop signal discards a pending SIGCONT, so the last step before it is to take that */
        is_stopped = process_is_stopped(job->pid);
    while (job_forward_signals(job, false));
    if (is_stopped) {
        raise_with_default_action(number);
        job_forward_signals(job, false);
    }
    send(job->run_end, &(char){MESSAGE_RUN_RESUMED}, 1, MSG_NOSIGNAL);
}

/* These two return true once the command has ended. */
static bool hear_from_keeper(const struct job *job, struct pollfd *polled, struct job_result *result)
{
    union {
        struct keeper_event event;
        char line[2048];
    } message;
    ssize_t size = read(polled->fd, &message, sizeof message);
    if (size == 0) {
        polled->fd = -1;
    } else if (size > (ssize_t)sizeof message.event) {
        result->has_warnings = true;
        fwrite(message.line, 1, size, stderr);
    } else if (size > 0 && message.event.kind == EVENT_STOPPED) {
        stop_with_command(job, message.event.value);
    } else if (size > 0) {
        result->wait_status = message.event.value;
        result->has_survivors = message.event.has_survivors;
        return true;
    }
    return false;
}

static bool reap_children(struct job *job, struct job_quota *quota, struct job_result *result)
{
    int status;
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG | WUNTRACED)) > 0;) {
        if (WIFSTOPPED(status)) {
            if (pid == job->pid)
                stop_with_command(job, WSTOPSIG(status));
        } else if (pid == job->observer) {
            job->observer = 0;
        } else if (pid == job->keeper) {
            job->keeper = 0;
            result->has_lost_keeper |= WIFSIGNALED(status);
        } else if (pid == job->pid) {
            if (job->keeper)
                kill(job->keeper, SIGKILL);
            supervise_finish(job, false);
            while ((pid = waitpid(-1, NULL, WNOHANG)) > 0) {
            }
            result->wait_status = status;
            result->has_survivors = pid == 0;
            set_signal_blocked(SIGBUS, false);
            record_command_end(quota, status, result->has_survivors);
            return true;
        }
    }
    return false;
}

static void stand_in_for_keeper(struct job_claim *claim, struct pollfd *polled, size_t count, int64_t due)
{
    set_signal_blocked(SIGBUS, false); /* its handler covers a truncated ledger */
    if (claim->record.header.keeper.pid != getpid())
        claim_take_over(claim);
    claim_poll(claim, polled, count, due);
    set_signal_blocked(SIGBUS, true);
}

/* A run that dies with its keeper, or with the machine, is known by the entry that was written last. */
static bool history_is_due(int64_t seconds)
{
    return seconds == 1 || seconds == 10 || seconds == 60 || seconds % 600 == 0;
}

struct job_result supervise_wait(struct job *job, struct job_quota *quota, struct unmetered_scan *scan)
{
    sigset_t all;
    sigfillset(&all);
    struct pollfd polled[] = {{job->run_end, POLLIN, 0}, {signalfd(-1, &all, SFD_CLOEXEC), POLLIN, 0}};
    struct job_result result = {0};
    int64_t due = clock_ns(CLOCK_MONOTONIC) + SECOND;
    int64_t seconds = 0;
    for (;;) {
        if (result.has_lost_keeper)
            stand_in_for_keeper(&quota->claim, polled, COUNT_OF(polled), due);
        else
            poll(polled, COUNT_OF(polled), milliseconds_until(due));
        if (polled[0].revents && hear_from_keeper(job, &polled[0], &result))
            break;
        bool is_due = milliseconds_until(due) == 0;
        job_forward_signals(job, is_due);
        if (reap_children(job, quota, &result))
            break;
        if (is_due) {
            if (scan)
                unmetered_scan_run(scan);
            if (history_is_due(++seconds))
                job_quota_write_history(quota);
            due = clock_ns(CLOCK_MONOTONIC) + SECOND;
        }
    }
    history_entry_end(&quota->history, result.wait_status);
    if (job->observer)
        kill(job->observer, SIGKILL);  /* it exits while the reports are written */
    set_signal_blocked(SIGBUS, false); /* its handler covers a truncated ledger */
    claim_release(&quota->claim, result.has_survivors && job->keeper);
    return result;
}

void supervise_finish(struct job *job, bool has_survivors)
{
    if (job->observer && kill(job->observer, SIGKILL) == 0)
        waitpid(job->observer, NULL, 0);
    if (job->keeper && !has_survivors)
        waitpid(job->keeper, NULL, 0);
    job->observer = job->keeper = 0;
}

int exit_like(int wait_status)
{
    if (!WIFSIGNALED(wait_status))
        return WEXITSTATUS(wait_status);
    fflush(NULL);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0}); /* the core worth having is the command's */
    prctl(PR_SET_DUMPABLE, 0);
    raise_with_default_action(WTERMSIG(wait_status));
    return 128 + WTERMSIG(wait_status); /* PID 1 cannot signal itself */
}
