/* A ledger holds the limits, the use and the recent failures of one quota, in a file that its processes map.
 * This is the interface for those processes; snapshot.h is for readers. docs/design.md has the protocols.
 *
 * Only ledger_lookup_wait waits for another process. Within a process, the caller serialises the use of a
 * slot. `gpu` is always the number of an entry in this ledger, and sizes are bytes. */
#pragma once
#include <assert.h>
#include <stdatomic.h>
#include <sys/types.h>

#include "ledger/limits.h"
#include "util/error.h"
#include "util/proc.h"

#define LEDGER_PAGE UINT64_C(4096) /* counts are rounded up to it; 32 bits of pages reach 16 TiB */
#define TMP_SUFFIX ".draft"        /* of a ledger that is being created or removed */

enum {
    LEDGER_GPUS = 128,
    LEDGER_SLOTS = 1088,
    LEDGER_SHARED_MEM_MAX = 4096, /* for each GPU */
    LEDGER_INTERVALS = 512,
    LEDGER_FAILURES = 4,
    LEDGER_FAILURE_HOLDERS = 128,
    LEDGER_FAILURE_NEIGHBOURS = 16,
    LEDGER_LOOKUP_KEYS = 32,
    LEDGER_PATH = 1024,
    LEDGER_COMMAND = 96,
    LEDGER_RUN_COMMAND = 232,
    LEDGER_REASON = 512,
    LEDGER_FILE_SIZE = 13139968,     /* with up to 32 GPUs */
    LEDGER_EXTENDED_SIZE = 51699712, /* with more */
};

/* The values of the next four enums are stored in ledgers. */
enum kind {
    KIND_CONTEXT,
    KIND_DATA,
    KIND_MANAGED,
    KIND_SHARED,
    KIND_COUNT
};

enum {
    ENGINE_COMPUTE = 1,
    ENGINE_GRAPHICS = 2
};

/* A slot's flags. They let a report tell a framework's memory pool from real need. */
enum {
    FRAMEWORK_JAX = 1 << 0,
    FRAMEWORK_TENSORFLOW = 1 << 1,
    FRAMEWORK_VLLM = 1 << 2,
    SLOT_PREALLOCATED = 1 << 16, /* JAX or TensorFlow took one large block as its first data */
    SLOT_HELD_BULK = 1 << 17,    /* it has held more data than start-up takes */
    SLOT_WAS_SCANNED = 1 << 18,  /* the FRAMEWORK_ bits have been set */
    SLOT_IS_IN_PROFILE = 1 << 19,
    SLOT_HAS_FAILED = 1 << 20,     /* a request failed, whether or not its record is still there */
    SLOT_REFUSED_INSIDE = 1 << 21, /* a quota nested in this one refused a request */
    SLOT_EXITED_CLEANLY = 1 << 22, /* after either, the process exited with status 0 */
    SLOT_WORKED_ON = 1 << 23,      /* the process has launched a kernel since its last failure */
};

enum failure_cause {
    CAUSE_QUOTA_FULL = 1,
    CAUSE_OUTER_QUOTA_FULL,
    CAUSE_CARD_FULL,
    CAUSE_DRIVER_LIMIT, /* the driver's own cgroup limit */
    CAUSE_OVERRUN,      /* let through in warn mode */
};

/* ---- The file (file.c, lifecycle.c) ---- */

/* A ledger is a file of its own, or is embedded at an offset in a host file of another format. */
struct ledger_location {
    const char *path;
    off_t offset;
    int32_t host_magic; /* an existing host file must begin with this, or with zeros */
};

/* Callers may read identity, path and the flags, and set is_multi_user. A zeroed one is closed. */
struct ledger {
    struct ledger_file *file;
    uint64_t identity; /* of the inode */
    off_t offset;
    bool is_multi_user;            /* other users could truncate it; see multi_user.c */
    bool is_copy;                  /* a reader's private copy */
    bool was_alone;                /* nobody else had it open just after this process opened it */
    bool is_detached;              /* by ledger_guard */
    int kept_fd;                   /* see file_keep_locks; for a snapshot's copy, the reader's descriptor */
    const struct ledger *original; /* for ledger_copy's result */
    _Atomic int64_t untimed_at;    /* for ledger_is_timed */
    char path[LEDGER_PATH];
};

struct ledger_params {
    const struct limits *limits;
    const char *parent; /* the enclosing quota's ledger, or "" */
    mode_t mode;
    bool is_private; /* an existing file must belong to this user */
};

/* With params, creates the ledger if it is missing. On failure errno gives the cause. */
bool ledger_open(struct ledger *ledger, struct ledger_location location, const struct ledger_params *params,
                 struct error *error);
void ledger_close(struct ledger *ledger);

static inline bool ledger_is_open(const struct ledger *ledger)
{
    return ledger->file != NULL;
}

/* Makes a private copy of the limits, slots and counts, without touching the mapping. Every function works on
 * it, and a watch that is started on it watches the original. The copy of a truncated ledger is all zeros.
 * False for lack of memory. Close it with ledger_close. */
bool ledger_copy(struct ledger *copy, const struct ledger *original);

/* Whether any process has the ledger open. False if there is no such file, true when in doubt. */
bool ledger_is_in_use(const char *path);

/* From here on, this open ledger does not count as such a use. Call it before taking a slot. */
bool ledger_drop_presence(struct ledger *ledger, struct error *error);

/* Whether a ledger begins at this offset, of whatever version. */
bool ledger_has_magic(int fd, off_t offset);

/* These two do nothing unless the file is this user's and nobody has it open. Removal also deletes the files
 * whose paths have the given suffixes appended, before anyone can create a new ledger of that name. */
bool ledger_replace(struct ledger_location location, const struct ledger_params *params);
bool ledger_remove(struct ledger_location location, const char *const *suffixes, size_t suffix_count);

/* Deletes a TMP_SUFFIX file or directory that a killed process left. True if it is gone. */
bool ledger_remove_tmp(const char *path);

/* Touching a mapping beyond the end of its file raises SIGBUS. If the file has been truncated, this replaces
 * the mapping with private zeros, and returns false. */
bool ledger_guard(struct ledger *ledger);

/* False once the file has been overwritten, or ledger_guard has detached it. */
bool ledger_is_intact(const struct ledger *ledger);

/* ---- The quota as a whole (quota.c) ---- */

uint64_t ledger_id(const struct ledger *ledger); /* random, and new for each file */
void ledger_parent(const struct ledger *ledger, char path[LEDGER_PATH]);

/* What `gpuquota run` leaves for readers. */
void ledger_note_run_waiting(struct ledger *ledger, char *const *command); /* unless one has started */
void ledger_note_run_start(struct ledger *ledger, char *const *command);
void ledger_note_run_end(struct ledger *ledger, int wait_status);

/* A process's GPU memory could not be counted, and was therefore refused or let through. */
void ledger_note_uncounted(struct ledger *ledger, const char *reason, bool was_refused);
bool ledger_has_uncounted(const struct ledger *ledger);

/* Notes a limit that is larger than a GPU. True for the first caller with that value, who then warns. */
bool ledger_note_oversized_limit(struct ledger *ledger, uint64_t bytes);

/* How many of NCCL's kernels the quota's processes have launched. The counts wrap. */
struct collectives {
    _Atomic uint32_t all, most; /* together, and by any one */
};

/* NULL for a multi-user ledger. */
struct collectives *ledger_collectives(const struct ledger *ledger);

/* Whether launches have to be timed. The flag is the word that says so, or NULL for a multi-user ledger. */
bool ledger_is_timed(struct ledger *ledger);
const _Atomic uint32_t *ledger_timing_flag(const struct ledger *ledger);

/* ---- GPU entries (gpu.c). They are numbered from 0 in order of arrival, and never removed. ---- */

int ledger_gpu_count(const struct ledger *ledger);
int ledger_find_gpu(const struct ledger *ledger, const struct gpu_id *id); /* -1 if it has no entry */

/* Finds the entry or adds it. If that fails, it returns -1, for which ledger_prepare_rows, if
 * called next, gives the reason. */
int ledger_add_gpu(struct ledger *ledger, const struct gpu_id *id);

/* False while the entry is still being added. */
bool ledger_gpu_id(const struct ledger *ledger, int gpu, struct gpu_id *id);

/* Allocate the disk space for charges, or for shared memory, so that a full disk is an error and not a
 * SIGBUS. Nothing may be charged before. */
bool ledger_prepare_rows(struct ledger *ledger, int gpu, struct error *error);
bool ledger_prepare_shared_mem(struct ledger *ledger, int gpu, struct error *error);
bool ledger_gpu_is_counted(const struct ledger *ledger, int gpu); /* its rows have been prepared */

/* Stores what the card and the enclosing quotas allow, for readers, who see one ledger at a time.
 * ledger_gpu_limit is ledger_limit with that figure. */
void ledger_note_parent_limit(struct ledger *ledger, int gpu, uint64_t bytes);
uint64_t ledger_gpu_limit(const struct ledger *ledger, int gpu);

/* The size of the quota's reservation, and how much of it is being held, as quota/reservation.h last noted.
 */
void ledger_note_reservation(struct ledger *ledger, int gpu, uint64_t reserved, uint64_t held);
uint64_t ledger_reserved(const struct ledger *ledger, int gpu);
uint64_t ledger_held(const struct ledger *ledger, int gpu);

/* Set, and never cleared, once a quota inside this one has made a reservation. */
void ledger_note_inner_reservation(struct ledger *ledger);
bool ledger_has_inner_reservations(const struct ledger *ledger);

uint64_t ledger_gpu_version(const struct ledger *ledger, int gpu); /* rises with every charge and refund */

/* Detects any change to the limits, or to a GPU's counts. For GPU -1, it detects a new entry in place of
 * the counts. Start it before reading what it is to cover. */
struct ledger_watch {
    const _Atomic uint64_t *words[2];
    uint64_t values[2];
    bool is_multi_user;
};

struct ledger_watch ledger_watch_start(const struct ledger *ledger, int gpu);
bool ledger_multi_user_watch_has_changed(const struct ledger_watch *watch);

static inline bool ledger_watch_has_changed(const struct ledger_watch *watch)
{
    if (watch->is_multi_user)
        return ledger_multi_user_watch_has_changed(watch);
    return *watch->words[0] != watch->values[0] || *watch->words[1] != watch->values[1];
}

/* A single-flight lookup from a key to a GPU entry and a 32-bit value: of the processes that need the answer
 * at once, one asks and the others wait for it. A key may pass to another GPU while nobody uses it, so an
 * answer serves only those who took ledger_lookup_sequence, with the key in use, before the lookup began. */
struct ledger_lookup {
    uint32_t key;
    uint32_t sequence; /* 0 if nobody waits for it, as in a zeroed one */
};

uint32_t ledger_lookup_sequence(const struct ledger *ledger, uint32_t key);

/* Returns the GPU and sets the value. Or returns -1: then the caller finds the answer itself, and calls
 * ledger_lookup_finish, with a NULL id if it failed. The answer is passed on only if the GPU has an entry.
 * Keys from LEDGER_LOOKUP_KEYS up always get -1. */
int ledger_lookup_wait(struct ledger *ledger, uint32_t key, uint32_t sequence, struct ledger_lookup *lookup,
                       uint32_t *value);
void ledger_lookup_finish(struct ledger *ledger, const struct ledger_lookup *lookup, const struct gpu_id *id,
                          uint32_t value);

/* ---- Slots (slot.c). Whatever holds memory has a slot; a process may have several. ---- */

/* The file whose open descriptions keep the counted memory alive: the driver's control device. A slot's
 * liveness lock is an OFD lock on such a description, so it ends exactly when the memory does. It is visible
 * only through the same inode. A process with another inode, or none, tests the slot's lock on the ledger
 * file, which ends with its process. PIDs play no part: they are reused, and differ between namespaces. */
struct ctl_file {
    int fd;
    uint64_t node; /* file_identity(fd); 0 if there is no such file */
};

struct ctl_file ctl_file_of(int fd);

/* Places a new liveness lock and returns its offset, or 0 if the file takes no locks. */
uint64_t liveness_lock_take(const struct ctl_file *ctl);
void liveness_lock_drop(int fd, uint64_t liveness_lock);

/* Marks the control file as holding memory under this ledger. Fails if others still hold some under a deleted
 * ledger of the same path and mount namespace, because the limit would then be granted twice. */
bool ledger_claim_path(const struct ledger *ledger, const struct ctl_file *ctl, struct error *error);

struct slot_params {
    uint64_t liveness_lock, node; /* 0 for a slot that holds nothing */
    struct process_id process;
    int32_t rank, local_rank; /* -1 if it has none */
    char command[LEDGER_COMMAND];
};

struct ledger_slot {
    uint64_t generation; /* rises each time the slot is taken */
    void *pin;   /* a mapping that keeps the slot's lock, even if the program closes all descriptors */
    int kept_fd; /* see file_keep_locks */
    uint32_t slot_index;
};

bool ledger_join(struct ledger *ledger, const struct slot_params *params, const struct ctl_file *ctl,
                 struct ledger_slot *slot, struct error *error);
void ledger_leave(struct ledger_slot *slot);

uint32_t ledger_slot_count(const struct ledger *ledger); /* one past the highest slot ever taken */

struct slot_info {
    uint64_t generation; /* 0 if the slot was never taken */
    uint64_t liveness_lock, node;
    struct process_id process;
    int32_t rank, local_rank;
    uint32_t engines, flags;
    int64_t active_at; /* ns since 1970 of its last CUDA call, or else of joining; 0 under an older library */
    char command[LEDGER_COMMAND]; /* terminated, but not sanitised */
};

void ledger_slot_info(const struct ledger *ledger, uint32_t slot_index, struct slot_info *info);
uint64_t ledger_slot_generation(const struct ledger *ledger, uint32_t slot_index);
void ledger_slot_set_engines(struct ledger *ledger, const struct ledger_slot *slot, uint32_t engines);
void ledger_slot_note_launch(struct ledger *ledger, const struct ledger_slot *slot, int64_t now);

/* Returns the flags as they were before. */
uint32_t ledger_slot_add_flags(struct ledger *ledger, const struct ledger_slot *slot, uint32_t flags);

/* Tests slots for life. It reopens the ledger file only if it has to. */
struct liveness_check {
    const struct ledger *ledger;
    const struct ctl_file *ctl;
    int fd;
};

struct liveness_check liveness_check_start(const struct ledger *ledger, const struct ctl_file *ctl);
bool slot_is_alive(struct liveness_check *check, uint32_t slot_index); /* true when in doubt */
void liveness_check_end(struct liveness_check *check);

/* ---- Charges (charge.c). ledger_try_charge makes a pending charge, which counts against the limit.
 * ledger_commit turns it into use, which also counts towards the peak. ---- */

enum charge_result {
    CHARGE_GRANTED,
    CHARGE_REFUSED,
    CHARGE_DAMAGED
};

struct totals {
    uint64_t used, pending, peak;
};

/* False if the ledger is damaged. */
bool ledger_totals(const struct ledger *ledger, int gpu, struct totals *totals);

/* The totals are those that the result rests on, without this request. */
enum charge_result ledger_try_charge(struct ledger *ledger, int gpu, const struct ledger_slot *slot,
                                     uint64_t bytes, uint64_t limit, struct totals *totals);

/* Ends a pending charge, and charges what was really taken. Either may be 0. */
void ledger_commit(struct ledger *ledger, int gpu, const struct ledger_slot *slot, uint64_t pending,
                   enum kind kind, uint64_t taken);

/* The writer differs from the holder when a forked child frees what its parent allocated. */
void ledger_refund(struct ledger *ledger, int gpu, const struct ledger_slot *writer,
                   const struct ledger_slot *holder, enum kind kind, uint64_t bytes);

/* Lowers the peaks of the GPU and of its slots to the current use. */
void ledger_reset_peak(struct ledger *ledger, int gpu, const struct ledger_slot *writer);

/* What a slot holds of any kind but KIND_SHARED. */
uint64_t ledger_slot_bytes(const struct ledger *ledger, int gpu, const struct ledger_slot *slot,
                           enum kind kind);

/* Who holds what on one GPU. Shared memory is listed under its first holder, or else in the extra row. */
struct holdings {
    uint32_t pages[LEDGER_SLOTS + 1][KIND_COUNT];
};

void ledger_holdings(const struct ledger *ledger, int gpu, struct holdings *holdings);
uint64_t holdings_bytes(const uint32_t pages[KIND_COUNT]);

/* ---- Intervals (intervals.c): the peak use between two instants. They may overlap in any way, and affect
 * neither each other nor the quota's own peaks. ---- */

struct ledger_interval {
    struct ledger *ledger;
    uint32_t index;
    int kept_fd; /* these two as in a slot */
    void *pin;
};

/* Reap first, or what dead processes hold will count. Also closes the intervals of dead processes. */
bool ledger_interval_open(struct ledger *ledger, struct ledger_interval *interval, struct error *error);
void ledger_interval_close(struct ledger_interval *interval);

/* For a GPU that is counted. False if the ledger is damaged. */
bool ledger_interval_peak(const struct ledger_interval *interval, int gpu, uint64_t *bytes);

/* Use up to this figure is no new peak of any open interval. NO_LIMIT if none is open. */
uint64_t ledger_lowest_interval_peak(const struct ledger *ledger, int gpu);

/* ---- Reaping (reap.c): refunding what dead slots and abandoned shared memory hold on one GPU. ---- */

/* Without a writer, it takes a slot for the moment if it finds work. */
void ledger_reap(struct ledger *ledger, int gpu, const struct ledger_slot *writer,
                 const struct ctl_file *ctl);

/* For a reap that can wait. In a large quota, only one process gets true in each tenth of a second. */
bool ledger_reap_is_due(struct ledger *ledger, int gpu);

/* True while only one slot has ever been taken and nothing has been shared: there is nothing to reap. */
bool ledger_has_one_holder(const struct ledger *ledger, int gpu);

/* What exiting processes still hold, among the first few holders other than this slot. */
uint64_t ledger_exiting_bytes(const struct ledger *ledger, int gpu, const struct ledger_slot *own);

/* ---- Shared memory (shared_mem.c): memory that several slots, or a bare descriptor, keep alive. It is
 * known by a tag that every holder can read from the memory. It is charged once, and stays charged while any
 * lock for its tag remains on the control file. ---- */

struct shared_mem_claim {
    uint32_t tag;
    uint64_t bytes;
    int from_kind; /* for the exporter, the kind that it was charged as so far; -1 for an importer */
};

/* Makes the slot a holder, and charges the memory if nobody has. It ignores the limit. False if the table
 * is full. */
bool shared_mem_hold(struct ledger *ledger, int gpu, const struct ledger_slot *slot,
                     const struct ctl_file *ctl, const struct shared_mem_claim *claim);

/* Undoes shared_mem_hold with the same claim. The last holder's release refunds the memory. */
void shared_mem_release(struct ledger *ledger, int gpu, const struct ledger_slot *writer,
                        const struct ledger_slot *holder, const struct ctl_file *ctl,
                        const struct shared_mem_claim *claim);

/* Places or drops the lock by which one position in an exported descriptor holds a tag. */
void shared_mem_lock_export(const struct ledger *ledger, int fd, uint32_t position, uint32_t tag, bool held);

int shared_mem_find_gpu(const struct ledger *ledger, uint32_t tag); /* where it is charged, or -1 */

/* The index of the tag's first holder, or LEDGER_SLOTS if none is listed. */
uint32_t shared_mem_exporter(const struct ledger *ledger, int gpu, uint32_t tag);

uint32_t ledger_shared_mem_count(const struct ledger *ledger, int gpu); /* 0 if nothing was ever shared */

/* ---- The last few failed requests (oom_log.c), each with who held what. The structs are stored. ---- */

struct failure_holder {
    struct process_id process; /* zeros for shared memory that no process is known to hold */
    int32_t rank, local_rank;
    uint16_t gpu, slot_index;
    uint32_t pages[KIND_COUNT];
    char command[76];
};

struct failure_facts {
    int64_t at;
    uint32_t cause, kind;
    uint32_t gpu, slot_index;
    uint64_t requested; /* from the driver */
    uint64_t asked;     /* by the program, if known: a memory pool requests larger blocks */
    uint64_t limit, used;
    uint64_t card_free; /* NO_LIMIT if unknown */
    uint32_t holder_count, holders_left_out;
    uint64_t checksum;         /* see oom_log.c */
    uint64_t details_checksum; /* 0 if the record has no details */
    uint64_t reserved[2];
    uint32_t is_total;     /* the limit and the use are those of all GPUs together */
    uint32_t is_forbidden; /* the config file does not allow the GPU */
};

enum {
    NEIGHBOUR_IS_JOB = 1,         /* of a `run` whose quota does not enclose the process that failed */
    NEIGHBOUR_IS_RESERVATION = 2, /* the unused part of one; the process is its `run` */
    NEIGHBOUR_HAD_ENDED = 4,      /* the driver still listed it, so a process that it forked has its memory */
};

/* Memory outside the quota: on the full card, or in the enclosing quota that was full. */
struct failure_neighbour {
    struct process_id process; /* the PID is 0 for a whole quota whose processes were not visible */
    uint64_t bytes;
    uint32_t flags, unused;
    char quota[72], command[144]; /* "" if it has none, or they were not visible */
};

/* What the process that failed could see beyond its ledger. */
struct failure_details {
    uint64_t growth_bytes; /* by which its own data had grown steadily, */
    int64_t growth_ns;     /* and over how long */
    uint32_t idle_gpus;    /* a bit for each NVML index */
    uint32_t neighbour_count, neighbours_left_out;
    uint32_t reserved[25];
    struct failure_neighbour neighbours[LEDGER_FAILURE_NEIGHBOURS]; /* the largest first */
};

/* Counts the failure and records it. The caller leaves out the time, the holders and the checksums. The
 * details may be NULL. Returns its number. */
uint64_t ledger_record_failure(struct ledger *ledger, const struct failure_facts *facts,
                               const struct failure_details *details);

/* Notes that the slot which failed was later granted a request, so that a reader can tell it recovered. */
void ledger_note_grant(struct ledger *ledger, uint64_t failure_number, uint64_t bytes);

/* Sets SLOT_EXITED_CLEANLY or SLOT_WORKED_ON on the slots of this process. */
void ledger_add_process_flags(struct ledger *ledger, const struct process_id *process, uint32_t flags);
