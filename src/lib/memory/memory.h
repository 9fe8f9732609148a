/* The memory quota: charges and refunds allocations, and rewrites the driver's answers about memory.
 *
 *   allocate.c      the handler of an allocation request, and the module's table
 *   allocation.c    charging, refusing and refunding one allocation
 *   refund_token.c  keeps a parent and a forked child from both refunding an allocation
 *   oom.c           the record and the message of a failed request
 *   survey.c        who else has memory when a request fails, and which GPUs are idle
 *   growth.c        whether the process's memory has grown steadily
 *   sharing.c       exports, imports and duplicates
 *   managed.c       managed memory, which is counted at the CUDA calls
 *   pools.c         managed memory pools, likewise
 *   reserve.c       giving up and taking back held memory, and respecting what neighbours have reserved
 *   reserve_state.c which reservations the process has joined
 *   retrier.c       repeats a request while the memory for it is being freed
 *   swap.c          what keeps a process from being suspended, and the rules while it is being swapped
 *   query.c         totals, free memory and process lists
 *   profile.c       the log for `run --profile`
 *   frameworks.c    what a process has loaded, for the advice in reports
 *
 * These functions take the runtime lock themselves. */
#pragma once
#include "lib/runtime/runtime.h"
#include "nvidia/cuda.h"

extern const struct module memory_module;

/* What the CUDA call that this thread is in says about the requests that it makes. */
struct call_context {
    bool is_data;   /* memory taken now is the program's, not the context's */
    uint64_t bytes; /* as the program asked for it; 0 if unknown */
};
extern THREAD_LOCAL struct call_context call_context;

/* If set, it is called, locked, after each charge and refund. */
extern void (*memory_listener)(const struct account *account, bool is_charge);

/* If set, the unified memory driver's requests are dispatched too, since they can fail for want of memory. */
extern atomic_bool memory_may_be_reserved;

/* A launch shows that the process went on to work after a failure, or worked while its memory grew. */
extern atomic_bool memory_awaits_launch;
void memory_note_launch(void);

static inline void memory_before_launch(void)
{
    if (atomic_load_explicit(&memory_awaits_launch, memory_order_relaxed))
        memory_note_launch();
}

/* ---- Queries */

/* A memory query like this thread's last one gets the same answer, without a lock, if nothing has changed.
 * Between the two calls, the caller passes the query to the driver and stores the result in it. */
bool memory_can_repeat_answer(const struct request *request);
void memory_repeat_answer(const struct request *request);

/* Set by each memory query of this thread that was answered for a quota. */
extern THREAD_LOCAL bool memory_was_queried;

/* These correct the results of successful calls to cuMemGetInfo and cuDeviceTotalMem. Clear
 * memory_was_queried before the first. */
void memory_correct_info(size_t *free_bytes, size_t *total);
void memory_correct_total(size_t *total, CUdevice device);

/* What the tightest level has free, or NO_LIMIT if none has a limit. The total is at most the card. */
uint64_t memory_free_in_hierarchy(struct hierarchy *hierarchy, struct gpu *gpu, uint64_t *total);

/* ---- Managed memory */

CUresult managed_allocate(CUresult (*allocate)(CUdeviceptr *, size_t, unsigned), CUdeviceptr *address,
                          size_t bytes, unsigned flags);

extern _Atomic size_t managed_range_count;

static inline bool managed_is_in_use(void)
{
    return atomic_load_explicit(&managed_range_count, memory_order_relaxed) > 0;
}

/* Around a call that frees a pointer. The ticket is 0 for any pointer that is not managed. */
uint64_t managed_before_free(CUdeviceptr address);
void managed_after_free(CUdeviceptr address, uint64_t ticket, bool is_synchronous);

void managed_context_is_gone(CUcontext context);

/* ---- Managed pools */

extern _Atomic size_t managed_pool_count;

static inline bool pools_are_in_use(void)
{
    return atomic_load_explicit(&managed_pool_count, memory_order_relaxed) > 0;
}

/* With the result of any call that returns a pool. */
CUresult pool_note(CUresult result, const CUmemoryPool *handle, const CUmemLocation *location, int type);
CUresult pool_destroy(CUresult (*destroy)(CUmemoryPool), CUmemoryPool handle);

/* For any kind of pool. A null stream means stream_0. */
typedef CUresult pool_allocator(CUdeviceptr *address, size_t bytes, CUmemoryPool handle, CUstream stream);
CUresult pool_allocate(pool_allocator *allocate, CUdeviceptr *address, size_t bytes, CUmemoryPool handle,
                       CUstream stream, CUstream stream_0);

/* After a call in which pools may have released memory. */
void pools_refund_released(void);

/* ---- Suspending */

/* While the process is being swapped, no failure is reported and gpu.swap_allowance applies. A request that
 * fails would destroy a restore, so it is repeated until there is room. */
enum swap_phase {
    SWAP_NONE,
    SWAP_CHECKPOINT,
    SWAP_RESTORE,
};
extern _Atomic enum swap_phase memory_swap_phase;

/* What the process holds on one GPU. */
struct gpu_use {
    struct gpu *gpu;
    uint64_t bytes;
};

size_t memory_list_use(struct gpu_use uses[LEDGER_GPUS]);

/* What the process does with GPU memory that the driver cannot checkpoint, as "uses ..."; or NULL. */
const char *memory_swap_obstacle(void);

/* This process's handle of a level's reservation, which may be empty. It is served from then on. */
struct reservation *reserve_join_level(struct hierarchy *hierarchy, int level, const struct gpu_id *id,
                                       struct error *error);

/* ---- Profiles */

/* For the library's constructor, with the ledger of each `run` above this process. */
void profile_prepare(const char *ledger, void *unused);

/* Labels this instant in every profile that is being recorded. */
void profile_mark(const struct hierarchy *hierarchy, const char *label);
