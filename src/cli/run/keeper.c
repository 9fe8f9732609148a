#include "cli/run/keeper.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/cli.h"
#include "cli/run/gc.h"
#include "quota/keeper_socket.h"
#include "quota/paths.h"
#include "util/clock.h"

enum {
    RESUME_RETRY_MS = 10,
    CHECK_INTERVAL_MS = 1000,
};

enum {
    POLL_CHILDREN,
    POLL_RUN,
    POLL_REQUESTS,
    POLL_COUNT
};

struct keeper {
    struct job_quota *quota;
    struct job *job; /* its pid is 0 once the command has been reaped */
    pid_t followed;  /* 0 if the job is the keeper's descendants */
    struct pollfd polled[POLL_COUNT];
    int unreported_stop; /* a signal */
    bool command_is_stopped, run_is_stopping;
};

static void send_event(const struct keeper *keeper, struct keeper_event event)
{
    send(keeper->job->keeper_end, &event, sizeof event, MSG_NOSIGNAL);
}

/* The ledgers, the library and the driver's clients are files and devices that we opened ourselves. */
static bool is_keepers(int fd, const void *context)
{
    const struct keeper *keeper = context;
    struct stat status;
    for (int i = 0; i < POLL_COUNT; i++)
        if (fd == keeper->polled[i].fd)
            return true;
    return claim_has_descriptor(&keeper->quota->claim, fd) ||
           (fcntl(fd, F_GETFD) == FD_CLOEXEC && fstat(fd, &status) == 0 &&
            (S_ISREG(status.st_mode) || S_ISCHR(status.st_mode)));
}

/* The command has to inherit the session of `run`, so the keeper can leave that only afterwards. Meanwhile a
 * group of its own shields it from SIGSTOP and SIGKILL to the job. A group in another PID namespace has the
 * number 0 here, and could not be rejoined. */
static bool spawn_and_leave_session(struct job *job, bool should_spawn)
{
    bool is_shielded = should_spawn && job->group && setpgid(0, 0) == 0;
    if (should_spawn && !job_spawn(job))
        return false;
    if (is_shielded)
        setpgid(0, job->group); /* the leader of a group cannot start a session */
    setsid();
    return true;
}

static void detach(struct keeper *keeper)
{
    close_descriptors(is_keepers, keeper);
    dup2(keeper->job->keeper_end, STDERR_FILENO);
    if (chdir("/") != 0)
        log_msg("warning: the keeper stays in the job's working directory");
    set_process_title("gq-keeper", (char *[]){quota_name(keeper->quota->ledger.path).text, NULL});
    set_signal_blocked(SIGBUS, false); /* its handler covers a truncated ledger */
}

void record_command_end(struct job_quota *quota, int wait_status, bool has_survivors)
{
    ledger_note_run_end(&quota->ledger, wait_status);
    history_entry_end(&quota->history, wait_status);
    if (has_survivors)
        preload_link_repair(&quota->link, &quota->settings);
    else
        preload_link_release(&quota->link);
}

/* The ledger is still open if `run` has been killed, or has ended before the job's last process. */
static _Noreturn void finish(struct keeper *keeper)
{
    if (ledger_is_open(&keeper->quota->ledger)) {
        job_quota_write_history(keeper->quota);
        preload_link_release(&keeper->quota->link);
        job_quota_close(keeper->quota, false);
    }
    _exit(0);
}

/* A needless SIGCONT would discard a stop signal that `run` has yet to forward. */
static void continue_run(const struct keeper *keeper)
{
    if (getppid() == keeper->job->run && process_is_stopped(keeper->job->run))
        kill(keeper->job->run, SIGCONT);
}

/* Exits with the last descendant. If that is the command, `run` cleans up. */
static void reap_children(struct keeper *keeper)
{
    int status, command_status = -1;
    pid_t pid;
    while ((pid = waitpid(-1, &status, WNOHANG | WUNTRACED | WCONTINUED)) > 0) {
        if (pid != keeper->job->pid)
            continue;
        keeper->command_is_stopped = WIFSTOPPED(status);
        keeper->unreported_stop = WIFSTOPPED(status) ? WSTOPSIG(status) : 0;
        if (WIFCONTINUED(status)) /* `run` may have been stopped together with it */
            continue_run(keeper);
        if (WIFEXITED(status) || WIFSIGNALED(status)) {
            command_status = status;
            keeper->job->pid = 0;
        }
    }
    bool has_survivors = pid == 0, is_runs_turn = command_status >= 0 && keeper->polled[POLL_RUN].fd >= 0;
    if (command_status >= 0)
        record_command_end(keeper->quota, command_status, has_survivors);
    if (!has_survivors && is_runs_turn) {
        if (keeper->quota->claim.reservations.count) /* `run` holds the memory too, until it hears of this */
            continue_run(keeper);
        claim_release(&keeper->quota->claim, false);
        ledger_close(&keeper->quota->ledger);
    }
    if (command_status >= 0)
        send_event(keeper, (struct keeper_event){EVENT_ENDED, command_status, has_survivors});
    if (has_survivors || keeper->run_is_stopping)
        return;
    finish(keeper);
}

/* `run` stops when the command does, so that the shell sees the job stop. A stopped process cannot notice
 * that somebody has continued or killed the command, so the keeper continues it then. */
static void mirror_stop(struct keeper *keeper)
{
    if (keeper->unreported_stop && !keeper->run_is_stopping && keeper->polled[POLL_RUN].fd >= 0) {
        send_event(keeper, (struct keeper_event){.kind = EVENT_STOPPED, .value = keeper->unreported_stop});
        keeper->unreported_stop = 0;
        keeper->run_is_stopping = true;
    }
    if (keeper->run_is_stopping && !keeper->command_is_stopped)
        continue_run(keeper);
}

static void hear_from_run(struct keeper *keeper)
{
    char message = 0;
    if (read(keeper->polled[POLL_RUN].fd, &message, 1) < 0 && errno != ECONNRESET)
        return;
    keeper->run_is_stopping = false;
    if (message == MESSAGE_RUN_RESUMED)
        return;
    /* A reset comes ahead of the messages that were sent before it. */
    while (message != MESSAGE_RUN_KILLED &&
           recv(keeper->polled[POLL_RUN].fd, &message, 1, MSG_DONTWAIT) > 0) {
    }
    if (keeper->job->pid)
        job_forward_sigkill(keeper->job, message != MESSAGE_RUN_KILLED);
    keeper->polled[POLL_RUN].fd = -1;
}

static void serve_request(struct keeper *keeper)
{
    struct preload_link *link = &keeper->quota->link;
    if (keeper_socket_serve(keeper->polled[POLL_REQUESTS].fd, keeper->quota->ledger.path,
                            keeper->followed ? keeper->followed : getpid()) != REQUEST_NOTE_ESCAPE)
        return;
    preload_link_repair(link, &keeper->quota->settings);
    if (!link->has_warned)
        log_msg(
            "warning: the job has started a program where %s is out of reach, as in a sandbox with its own "
            "/dev/shm; the quota neither counts nor limits that program",
            link->path);
    link->has_warned = true;
}

/* The work that is due once a second. */
static void check_periodically(struct keeper *keeper)
{
    if (keeper->followed && kill(keeper->followed, 0) != 0 && errno == ESRCH)
        finish(keeper);
    if (ledger_is_open(&keeper->quota->ledger))
        preload_link_repair(&keeper->quota->link, &keeper->quota->settings);
}

static _Noreturn void keep(struct keeper *keeper)
{
    int64_t due = clock_ns(CLOCK_MONOTONIC) + CHECK_INTERVAL_MS * MILLISECOND;
    for (;;) {
        bool must_retry = keeper->run_is_stopping && !keeper->command_is_stopped;
        claim_poll(&keeper->quota->claim, keeper->polled, POLL_COUNT,
                   must_retry ? clock_ns(CLOCK_MONOTONIC) + RESUME_RETRY_MS * MILLISECOND : due);
        struct signalfd_siginfo info;
        while (read(keeper->polled[POLL_CHILDREN].fd, &info, sizeof info) > 0) {
        }
        if (keeper->polled[POLL_RUN].revents)
            hear_from_run(keeper);
        if (keeper->polled[POLL_REQUESTS].revents)
            serve_request(keeper);
        if (!keeper->followed)
            reap_children(keeper);
        mirror_stop(keeper);
        if (milliseconds_until(due) == 0) {
            check_periodically(keeper);
            due = clock_ns(CLOCK_MONOTONIC) + CHECK_INTERVAL_MS * MILLISECOND;
        }
    }
}

static _Noreturn void become_keeper(struct job_quota *quota, struct job *job, pid_t followed)
{
    sigset_t sigchld;
    sigemptyset(&sigchld);
    sigaddset(&sigchld, SIGCHLD);
    struct keeper keeper = {
        quota, job, followed,
        .polled = {
            [POLL_CHILDREN] = {signalfd(-1, &sigchld, SFD_CLOEXEC | SFD_NONBLOCK), POLLIN, 0},
            [POLL_RUN] = {job->keeper_end, POLLIN, 0},
            [POLL_REQUESTS] = {keeper_socket_listen(quota->ledger.path), POLLIN, 0},
        }};
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    if (!quota->claim.ledger)
        claim_init(&quota->claim, &quota->ledger);
    set_signal_blocked(SIGBUS, false);
    claim_take_over(&quota->claim);
    set_signal_blocked(SIGBUS, true);
    bool has_started = keeper.polled[POLL_CHILDREN].fd >= 0 && spawn_and_leave_session(job, !followed);
    send_event(&keeper,
               (struct keeper_event){.kind = EVENT_STARTED, .value = has_started ? job->pid : -errno});
    if (!has_started)
        _exit(0);
    detach(&keeper);
    keep(&keeper);
}

static bool start(struct job_quota *quota, struct job *job, pid_t followed)
{
    pid_t child = fork();
    if (child == 0)
        become_keeper(quota, job, followed);
    if (child < 0)
        return false;
    job->keeper = child;
    claim_hand_over(&quota->claim);
    close(job->keeper_end);
    struct keeper_event event = {.value = -ESRCH};
    if (read(job->run_end, &event, sizeof event) < 0)
        return false;
    errno = -event.value;
    return (job->pid = event.value) >= 0;
}

bool keeper_start(struct job_quota *quota, struct job *job)
{
    return start(quota, job, 0);
}

bool keeper_follow(struct job_quota *quota, struct job *job, pid_t pid)
{
    return start(quota, job, pid);
}
