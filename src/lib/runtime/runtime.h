/* What the library's modules have in common: start-up and fork, the lock, the driver's handle tree, the GPUs,
 * this process's slots in its ledgers, and the worker thread. docs/design.md describes how they fit together.
 *
 * Locks. The runtime lock guards the tables of the runtime and of every module. A module's private lock may
 * be taken inside it, never the other way round. No lock is held across a call to the driver or to CUDA, a
 * sleep, a write to stderr, or anything that can enter the dynamic loader (dlsym, dladdr, dl_iterate_phdr,
 * backtrace, getpwuid, strerror): a library's constructor may call us while it holds the loader's lock.
 *
 * lib/priority has the one exception, and says why.
 *
 * A function marked "locked" needs the lock and never drops it. All others must be called without it. */
#pragma once
#include <pthread.h>

#include "ledger/suspension.h"
#include "nvidia/rm_control.h"
#include "nvidia/rm_decode.h"
#include "quota/hierarchy.h"
#include "util/hashtable.h"

#define THREAD_LOCAL _Thread_local __attribute__((tls_model("initial-exec")))

/* ---- Modules (dispatch.c) */

/* Carries out one kind of request: it may rewrite it, forward it to the driver, or answer it itself. */
typedef void request_handler(struct request *request);

/* Every member is optional. */
struct module {
    /* Called when the ledgers are open, and again after a change of user. The descriptor is the request's, or
     * -1. */
    void (*start)(int fd);
    request_handler *handlers[REQUEST_UNREADABLE + 1];
    /* Takes the place of request_forward for the requests that have no handler, and for new objects. */
    enum request_result (*forward)(struct request *request);
    /* Called before the driver frees one of this client's objects, other than memory. */
    void (*before_free)(uint32_t client);
    /* Called when the GPU has finished the process's work, and its state is about to be moved to the host. */
    void (*before_checkpoint)(void);
    /* Locked. Called in a child of any kind of fork, before it uses the library. */
    void (*after_fork)(void);
    /* Called on the worker thread. Returns the nanoseconds until it wants the next call. */
    int64_t (*tick)(int64_t now);
    /* Called at exit, once the worker thread has stopped. */
    void (*last_tick)(int64_t now);
};

/* Ends with NULL. Defined in lib/hooks/init.c. */
extern const struct module *const modules[];

/* Carries out an ioctl of the driver's type, and returns its result. */
int runtime_dispatch(int fd, unsigned long number, void *argument);

/* The runtime's own handler of REQUEST_FREE, for a module that takes its place. */
request_handler runtime_on_free;

/* ---- The lock (lock.c) */

void runtime_lock(void);
bool runtime_trylock(void);
void runtime_unlock(void);

/* Locked. As log_msg, but the line is written when the lock is released. */
void runtime_log(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* ---- Start-up (start.c) */

/* Every hook that does more than pass a call on brackets its work with these two. They keep errno, and keep
 * the thread from being cancelled while it holds a lock or a pending charge. */
struct caller_state {
    int error_number, cancel_state;
};
struct caller_state runtime_enter(void);
void runtime_leave(struct caller_state caller);

/* Opens the ledgers if they are not open for the present user. Returns the same as runtime_hierarchy. */
struct hierarchy *runtime_start(int fd, struct error *error);

/* The quotas that this process is in, or NULL while they are not open. Never freed. Needs no lock. */
struct hierarchy *runtime_hierarchy(void);

/* HAMi's variables and the node directory, as they were when the ledgers were opened. */
const struct hami_env *runtime_hami_env(void);
const char *runtime_node_dir(void);

/* Touching a ledger that has been cut short raises SIGBUS. This looks for one, now and then. */
void check_for_truncation(void);

/* Sets the error, and returns false. */
bool fail_for_damage(const struct ledger *ledger, struct error *error);

/* Locked. Reports that memory cannot be counted, at most once a minute. True if it must be refused. */
bool runtime_cannot_count(const char *reason);

/* ---- GPUs (gpus.c) */

/* Never freed. */
struct gpu {
    struct gpu *next;
    struct gpu_id id;
    int64_t reaped_at, reap_cost;
    atomic_bool has_been_used;
    _Atomic uint64_t swap_allowance; /* no limit is lower than this while the process is being swapped */
    atomic_bool is_unified;          /* it has no memory of its own, and uses the machine's */
    _Atomic uint64_t
        shown_totals[4]; /* the first limits that queries were answered with, one of which libcuda keeps */
};

/* Locked. NULL without memory. */
struct gpu *gpu_register(const struct gpu_id *id);

/* The GPU that a handle belongs to, or NULL. The first call for a device asks the driver. */
struct gpu *gpu_of_handle(struct rm_client rm, uint32_t handle);

/* The real free memory of that GPU, or NO_LIMIT if the driver does not say. */
uint64_t gpu_free_bytes(struct rm_client rm, uint32_t handle);

/* The subdevice of that GPU in the same client, or 0. */
uint32_t gpu_subdevice(struct rm_client rm, uint32_t handle);

/* Fills in each level's limit, or NO_LIMIT, and returns the tightest. Needs no lock. */
uint64_t gpu_limits(struct hierarchy *hierarchy, const struct gpu *gpu, uint64_t limits[LEVELS_MAX]);

enum reap_urgency {
    REAP_NOW,
    REAP_IF_CHEAP, /* or if due; reaping is slow in a quota of many processes */
    REAP_IF_DUE,
};

/* Locked. Refunds what dead processes hold on the GPU, at every level. */
void gpu_reap(struct hierarchy *hierarchy, struct gpu *gpu, int fd, enum reap_urgency urgency);
int64_t gpu_next_reap(const struct gpu *gpu);

/* ---- Clients and their accounts (client.c); locked, except for those named runtime_ */

/* Where one client's use of one GPU is counted in one ledger. */
struct level {
    struct ledger *ledger;
    int gpu;
    struct ledger_slot *slot;
    bool is_hami;          /* the quota that HAMi's variables set up */
    uint64_t last_failure; /* its number in the ledger, or 0 */
};

/* One client's use of one GPU, innermost quota first. It lives as long as its client. */
struct account {
    struct account *next;
    struct client *client;
    struct gpu *gpu;
    int depth;
    struct level levels[LEVELS_MAX];
};

// NOLINTBEGIN(bugprone-macro-parentheses): a declaration
#define FOR_EACH_LEVEL(level, account) \
    for (struct level *level = (account)->levels; level < (account)->levels + (account)->depth; level++)
// NOLINTEND(bugprone-macro-parentheses)

/* A client of the driver. Its memory lasts as long as the control file that it was made on, which need not be
 * as long as the process, so each client has slots of its own. */
struct client {
    struct client *next;
    unsigned references;
    unsigned fork_count; /* of the process that made this record */
    int fd;
    uint64_t liveness_lock, node; /* see struct ctl_file */
    uint32_t engines;
    struct hierarchy *hierarchy; /* NULL until it takes slots, at its first allocation */
    struct ledger_slot slots[LEVELS_MAX];
    bool is_retained;                 /* the slots outlive the driver's client */
    bool is_first;                    /* they also stand for the process */
    struct client *lender, *borrower; /* of those slots; see client.c */
    struct account *accounts;
};

/* The record of a driver client, or NULL. A forked child gets a record of its own, and so does a process
 * whose change of user has put it in other quotas. */
struct client *client_find(struct rm_client rm);

/* The client that has memory on a GPU, for what is known only through CUDA; or NULL. */
struct client *client_using_gpu(const uint8_t uuid[16], struct gpu **gpu);

/* Drops a reference that was taken by raising `references`. */
void client_release(struct client *client, int fd);

/* False for a record inherited through a fork: only the parent may write with its slots. */
bool client_is_ours(const struct client *client);

/* Takes slots and ledger space if need be. NULL if the client's use of this GPU cannot be counted. */
struct account *client_account(struct client *client, struct gpu *gpu, int fd, struct error *error);

/* Slots, one for each level, with which this process may change the client's counts; or NULL. */
const struct ledger_slot *client_writer_slots(const struct client *client, int fd);

/* The account of client_using_gpu, kept for the life of the process; or NULL. */
struct account *runtime_account_for_gpu(const uint8_t uuid[16], struct error *error);

/* Stores the time in this process's slots, from which readers get its idle time. */
void runtime_note_activity(void);

/* Stores the state in this process's own slots, and in those that it takes later. */
void runtime_set_member_state(enum member_state state);

/* This process's own slots in the hierarchy, or NULL if it has taken none. */
const struct ledger_slot *process_slots(const struct hierarchy *hierarchy);

/* The newest of this process's clients, and of the ones that it has inherited. */
struct client *client_list(void);

/* ---- The handle tree (handles.c); all locked */

struct device {
    uint32_t instance, subdevice;
    uint32_t partition;           /* as in gpu_id.instance */
    struct ledger *lookup_ledger; /* with the next, lets it use another process's GPU lookup */
    uint32_t lookup_sequence;
    bool is_unified; /* set by gpu_identify */
    struct gpu *gpu; /* NULL until it is first needed */
};

/* One of the driver's objects. Freeing an object frees all beneath it. */
struct handle {
    struct hashtable_node node; /* client << 32 | handle */
    uint64_t serial;
    enum object_type type;
    struct handle *parent, *first_child, *previous, *next;
    void (*release)(void *data, int fd); /* called, locked, when the object is gone; may be NULL */
    union {
        void *data;
        struct client *client;
        struct device device;
    };
};

/* The driver reuses handles at once. This finds the same object again after the lock was dropped. */
struct handle_ref {
    uint64_t key, serial;
};

struct handle *handle_find(uint32_t client, uint32_t handle);
struct handle *handle_first_client(void);
struct handle_ref handle_ref(const struct handle *handle); /* may be NULL */
struct handle *handle_deref(struct handle_ref ref);

/* The parent is NULL for a client. Whatever was known under this number is dropped first. May return NULL. */
struct handle *handle_add(struct rm_client rm, struct handle *parent, uint32_t number, enum object_type type);

/* Steps through `top` and all beneath it. NULL at the end. */
const struct handle *handle_next_within(const struct handle *handle, const struct handle *top);

/* The device at or above a handle, or NULL. */
struct handle *handle_device(struct handle *handle);

/* Rises whenever a handle may have come to mean another GPU. Needs no lock. */
extern _Atomic unsigned handles_epoch;

static inline struct rm_client rm_client_of(const struct request *request)
{
    return (struct rm_client){request->fd, request->client};
}

/* ---- The worker thread (worker.c) */

/* Has the module's tick called from now on, and starts the thread if need be. Nothing ever waits for it. */
void worker_start(const struct module *module);

/* As pthread_create, for a thread that takes none of the program's signals. */
int runtime_create_thread(pthread_t *thread, void *(*function)(void *), void *argument);
