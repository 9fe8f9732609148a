#include "cli/run/supervise.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/cli.h"

/* Job control stops the whole process group by itself, and faults are our own. */
static sigset_t awaited_signals(void)
{
    static const int left_alone[] = {SIGTSTP, SIGTTIN, SIGTTOU, SIGSEGV, SIGBUS,
                                     SIGFPE,  SIGILL,  SIGTRAP, SIGSYS};
    sigset_t set;
    sigfillset(&set);
    for (size_t i = 0; i < COUNT_OF(left_alone); i++)
        sigdelset(&set, left_alone[i]);
    return set;
}

pid_t child_start(char **command, struct error *error)
{
    sigset_t awaited = awaited_signals(), inherited_mask;
    sigprocmask(SIG_BLOCK, &awaited, &inherited_mask);
    sighandler_t inherited_action = signal(SIGCHLD, SIG_DFL);
    prctl(PR_SET_CHILD_SUBREAPER, 1); /* so that daemons stay our descendants */
    /* vfork hands this core to the child; after fork it would wait for another to wake. */
    // NOLINTBEGIN(clang-analyzer-security.insecureAPI.vfork,clang-analyzer-unix.Vfork)
    pid_t child = vfork();
    if (child < 0)
        fail(error, "cannot start a process: %s", strerror(errno));
    if (child != 0)
        return child;
    signal(SIGCHLD, inherited_action);
    sigprocmask(SIG_SETMASK, &inherited_mask, NULL);
    execvp(command[0], command);
    log_msg("cannot run %s: %s", command[0], strerror(errno));
    _exit(errno == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_EXECUTE);
    // NOLINTEND(clang-analyzer-security.insecureAPI.vfork,clang-analyzer-unix.Vfork)
}

/* The terminal's signals reach the child by themselves, as do those that it sends to its own group. */
static bool should_pass_on(const siginfo_t *info, pid_t child)
{
    int number = info->si_signo;
    bool from_terminal =
        info->si_code == SI_KERNEL && (number == SIGINT || number == SIGQUIT || number == SIGWINCH);
    if (from_terminal)
        return getpgid(child) != getpgrp();
    return number != SIGCHLD && (info->si_code > 0 || (info->si_pid != child && info->si_pid != getpid()));
}

int child_wait(pid_t child, void (*watcher)(void *context), void *context)
{
    sigset_t awaited = awaited_signals();
    for (;;) {
        int status;
        for (pid_t ended; (ended = waitpid(-1, &status, WNOHANG)) > 0;)
            if (ended == child)
                return status;
        siginfo_t info;
        int number = sigtimedwait(&awaited, &info, watcher ? &(struct timespec){.tv_sec = 1} : NULL);
        if (number > 0 && should_pass_on(&info, child))
            kill(child, number);
        else if (number < 0 && watcher)
            watcher(context);
    }
}

bool child_has_survivors(void)
{
    pid_t ended;
    while ((ended = waitpid(-1, NULL, WNOHANG)) > 0) {
    }
    return ended == 0;
}

int child_imitate(int wait_status)
{
    if (!WIFSIGNALED(wait_status))
        return WEXITSTATUS(wait_status);
    int number = WTERMSIG(wait_status);
    sigset_t only;
    sigemptyset(&only);
    sigaddset(&only, number);
    fflush(NULL);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0}); /* the core worth having is the child's */
    prctl(PR_SET_DUMPABLE, 0);
    signal(number, SIG_DFL);
    sigprocmask(SIG_UNBLOCK, &only, NULL);
    kill(getpid(), number);
    return 128 + number; /* PID 1 cannot signal itself */
}
