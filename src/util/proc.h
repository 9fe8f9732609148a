/* Identifies processes, across PID namespaces and PID reuse. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Stored in ledgers. */
struct process_id {
    uint64_t namespace; /* inode of its PID namespace; 0 without /proc */
    uint64_t start_ticks;
    int32_t pid; /* in that namespace */
    uint32_t uid;
};

static inline bool same_process(const struct process_id *a, const struct process_id *b)
{
    return a->pid == b->pid && a->namespace == b->namespace && a->start_ticks == b->start_ticks;
}

/* The global rank, else the local one, else -1. */
static inline int32_t rank_of(int32_t rank, int32_t local_rank)
{
    return rank >= 0 ? rank : local_rank;
}

struct task_state {
    char state;
    int32_t pid, parent;
    uint64_t flags, threads, start_ticks;
};

/* Visits the numbered entries of /proc, /proc/PID/task or /proc/PID/fd, for as long as the visitor returns
 * true. Returns false if a visitor did. */
bool proc_walk(const char *directory, bool (*visit)(int32_t number, void *context), void *context);

/* The same for this process's ancestors, the parent first. */
bool proc_walk_ancestors(bool (*visit)(int32_t pid, void *context), void *context);

/* Whether the process has mapped a file whose path ends in this. False if that cannot be read. */
bool process_maps_file(int32_t pid, const char *ending);

/* Reads /proc/NAME/stat. */
bool read_task_state(const char *name, struct task_state *task);
bool read_task(int32_t pid, struct task_state *task); /* the same for a PID */

struct process_id process_self(void);
uint64_t process_namespace(void); /* the caller's, as in struct process_id */
bool proc_is_own(void);           /* whether /proc is mounted for that namespace */
bool process_namespace_is_the_hosts(void);

#define UNKNOWN_USER UINT32_MAX

/* The effective user; UNKNOWN_USER if the process is gone or hidden. */
uint32_t process_user(int32_t pid);

/* Returns its argument if that is gone or hidden. */
int32_t process_of_thread(int32_t thread);

/* Also for another user's process that /proc hides, whose start is then 0. */
bool process_is_running(int32_t pid, uint64_t *start_ticks);

/* The command line with spaces between its words, cut to fit. Not sanitised. PID 0 is the caller. */
void process_command(int32_t pid, char *text, size_t size);

/* True from the moment all of a process's threads have begun to exit until the kernel has released
 * its files. */
bool process_is_exiting(const struct process_id *id);

/* Gives each process's PID as the caller would use it, or 0 where the caller cannot see it. */
void process_translate(const struct process_id *const *ids, int32_t *pids, size_t count);
