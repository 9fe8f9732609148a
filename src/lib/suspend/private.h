/* What the files of this folder share. Apart from stubs.c, they run on the module's own thread. */
#pragma once
#include "lib/memory/memory.h"
#include "lib/runtime/gate.h"
#include "lib/suspend/suspend.h"
#include "quota/offer.h"
#include "quota/swap_room.h"

/* A process that has made no call for this long may be suspended early. */
#define IDLE_NOW (100 * MILLISECOND)

/* This process, as a member of its quotas. */
struct member {
    struct hierarchy *hierarchy;
    bool is_alone;        /* it is in no job, so it is suspended and woken without the rest of levels[0] */
    bool is_idle_alone;   /* and has asked to be */
    bool is_checkpointed; /* a process without GPU memory is suspended without that */
    bool is_needed;       /* a call or `resume` has asked it to wake */
    bool must_settle;
    bool has_told_of_resume, has_told_of_room;
    uint32_t seen[LEVELS_MAX]; /* the desired states */

    size_t gpu_count;
    struct gpu_use gpus[LEDGER_GPUS]; /* as of the last memory_list_use */
    struct swap_room room;
    struct own_offer offer;

    uint32_t work_count;
    int64_t active_at, awake_since, look_due, refused_at, tell_at; /* CLOCK_MONOTONIC */
    int64_t swap_time;        /* the longer of the last suspend and wake */
    unsigned looks_with_room; /* see idle.c */
};

/* Why the process is to be suspended. */
struct suspend_cause {
    enum desired_state state; /* DESIRED_RUNNING if it is not */
    struct ledger *ledger;    /* whose desired state that is; NULL for a process that is idle alone */
    uint32_t desired;
};

/* ---- member.c */

/* For the first call that is not a query. Leaves the gate unattended while the ledgers are not open. */
void member_start(void);

/* Wakes the module's thread. */
void member_signal(void);

/* Whether exit has been called, or Python is shutting down. Any thread may ask. */
bool member_is_ending(void);

bool cause_still_holds(const struct member *member, const struct suspend_cause *cause);

/* Whether a call has been made since the last look, or is in progress. */
bool member_note_activity(struct member *member);
void member_note_work(struct member *member);

/* The card's free memory, and what the quotas from this level outwards hold of their reservations. */
uint64_t member_room_on(struct member *member, const struct gpu_id *gpu, int level);

/* ---- stubs.c */

/* Whether every function has a stub. */
bool stubs_are_complete(void);

/* The calls that wait for the process to wake. */
extern _Atomic unsigned waiting_calls;

/* ---- driver_locks.c. libcuda's references to libc are bound to these from the first suspend on. */

int driver_mutex_lock(pthread_mutex_t *lock);
int driver_rwlock_rdlock(pthread_rwlock_t *lock);
int driver_rwlock_wrlock(pthread_rwlock_t *lock);

/* ---- answers.c */

/* Call it once the gate is closed and no call is in progress, but before libcuda is locked. */
void answers_collect(struct member *member);

/* Call it before the gate opens again. */
void answers_forget(void);

enum answer {
    ANSWER_ASK_LIBCUDA, /* it is not checkpointed */
    ANSWER_GIVEN,
    ANSWER_UNKNOWN,
};

enum answer answer_memory_info(size_t *free_bytes, size_t *total);
enum answer answer_attribute(int *value, int attribute, CUdevice device);
enum answer answer_name(char *name, int size, CUdevice device);

/* ---- idle.c */

/* Whether the running process, with the rest of its job, should be suspended now. */
bool idle_is_due(struct member *member);

void idle_withdraw_offer(struct member *member);

/* What suspending would free: the quota's memory, or without one the process's. */
void idle_fill_offer(struct member *member, const struct ledger *ledger);

/* ---- obstacles.c. These set the reason, and return true, if they find one. */

bool find_obstacle(struct member *member, const struct suspend_cause *cause, struct error *reason);

/* ---- swap.c */

enum swap_result {
    SWAP_DONE,
    SWAP_NOT_WANTED, /* any more, or the process was not idle */
    SWAP_REFUSED,
};

/* Unless it is done, the process runs on. */
enum swap_result swap_out(struct member *member, const struct suspend_cause *cause, struct error *reason);

/* The room must have been reserved. */
void swap_in(struct member *member);

/* Sets a reason that begins with the process's PID and command, and returns true. */
bool blame_process(struct error *reason, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* ---- descriptors.c */

unsigned descriptors_count(void);

/* Keeps so many in all, and a few more. False if the process cannot have that many. */
bool descriptors_keep(unsigned count);
void descriptors_release(void);

/* ---- host_copy.c */

/* These enclose the driver's checkpoint or restore. */
void host_copy_begin(bool is_restore);
void host_copy_end(void);

void *host_copy_mmap(void *address, size_t size, int protection, int flags, int fd, off_t offset);
void *host_copy_memcpy(void *to, const void *from, size_t size);
