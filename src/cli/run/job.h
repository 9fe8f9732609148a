/* The command that `run` starts, and how signals reach it.
 *
 * The command stays in the process group of `run`, so the terminal and the shell treat it as they would
 * without `run`. A signal to that group reaches it directly; a signal to `run` alone has to be forwarded. The
 * kernel does not say which of the two was sent. So a helper process, the signal observer, stays in the group
 * too: a signal that it also received was sent to the group. */
#pragma once
#include <signal.h>
#include <stdbool.h>

#include "util/error.h"

struct job {
    char **command;
    pid_t pid;                 /* of the command */
    pid_t run, group, session; /* of `run` */
    pid_t observer, keeper;    /* 0 if there is none */
    int observer_socket;
    int run_end, keeper_end; /* of the socket between `run` and the keeper */
    sigset_t inherited_mask;
    sighandler_t inherited_sigchld;
};

/* The bytes that the keeper can receive. */
enum {
    MESSAGE_RUN_RESUMED = 'r', /* the answer to EVENT_STOPPED */
    MESSAGE_RUN_KILLED = 'k',  /* from the observer: `run` died, but not its process group */
};

bool job_init(struct job *job, char **command, struct error *error);

/* Call it before a ledger is open, because the observer would keep that active. */
bool job_start_observer(struct job *job, struct error *error);

/* Blocks every signal, and remembers what the command is to inherit. */
void job_block_signals(struct job *job);

/* Sets job->pid. If the command cannot be executed, the child says so and exits with 126 or 127. */
bool job_spawn(struct job *job);

/* Takes the pending signals, and forwards those that the command has not received itself. Without any, it
 * still makes the observer forget its own if should_flush is set. Returns whether there were any. */
bool job_forward_signals(const struct job *job, bool should_flush);

/* For the keeper, once SIGKILL has ended `run` alone or its whole process group. */
void job_forward_sigkill(const struct job *job, bool to_group);

/* Closes each descriptor for which `keep` returns false. 0 to 2 become /dev/null. */
void close_descriptors(bool (*keep)(int fd, const void *context), const void *context);

void set_signal_blocked(int number, bool is_blocked);
bool process_is_stopped(pid_t pid);
