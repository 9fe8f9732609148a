/* What the memory module's files share. "Locked" means what it does in lib/runtime/runtime.h. */
#pragma once
#include "lib/memory/memory.h"

/* A forked child has copies of its parent's allocations and can free them. This lets only the first of the
 * two processes refund one. */
struct refund_token {
    struct token_cell *cell; /* NULL without memory */
    uint64_t value;
};

/* One piece of GPU memory, from before the driver is asked for it until the last handle to it is freed. */
struct allocation {
    unsigned references;
    struct account *account;
    enum kind kind;
    uint64_t pending, bytes; /* charged before the driver's answer, and after it */
    struct refund_token token;

    /* Only for memory that other clients can reach; see sharing.c. */
    uint32_t tag, proposed_tag;
    uint32_t shared_levels; /* a bit for each; at the other levels it is charged to the client's slot */
    bool is_imported;
};

enum admission {
    ADMITTED,
    REFUSED,
    UNCOUNTED, /* it cannot be counted, and the settings let it pass */
};

static inline struct shared_mem_claim claim_of(const struct allocation *allocation)
{
    return (struct shared_mem_claim){allocation->tag, allocation->bytes,
                                     allocation->is_imported ? -1 : (int)allocation->kind};
}

/* The file name of the library that asked for memory, or "" if no profile is being recorded. */
struct caller_name {
    char text[77];
};

/* ---- allocation.c */

/* Locked. NULL if it cannot be counted. */
struct allocation *allocation_new(struct client *client, struct gpu *gpu, int fd, enum kind kind,
                                  struct error *error);

/* Raises the pending charge to this size at every level. A refusal is recorded and reported. */
enum admission allocation_charge(struct allocation *allocation, int fd, uint64_t bytes);

/* Turns the pending charge into use, once the driver has granted this size. */
void allocation_commit(struct allocation *allocation, uint64_t bytes);

/* Locked. Tells the profile and the listener of a charge. */
void allocation_announce(const struct allocation *allocation, const struct caller_name *caller);

/* Locked. Makes a new handle hold a reference, unless its parent has been freed, and it with the parent. */
void allocation_attach(struct allocation *allocation, struct rm_client rm, struct handle *parent,
                       uint32_t number);

/* Locked. The last reference refunds it, or takes back its pending charge. */
void allocation_release(struct allocation *allocation, int fd);

/* Reports that memory cannot be counted, and says what the settings make of that. */
enum admission admit_uncounted(const char *reason);

/* ---- refund_token.c; locked */

struct refund_token refund_token_new(void);

/* True for the first process to spend it. The one that made it passes is_owner, and reuses its memory. */
bool refund_token_spend(struct refund_token token, bool is_owner);

void refund_tokens_after_fork(void);

/* ---- oom.c */

/* The quota at this level is full. Prints at most one line a minute. */
void oom_quota_full(const struct allocation *allocation, const struct level *full, bool only_warns,
                    uint64_t requested, uint64_t limit, uint64_t used);

/* The same for its limit on all GPUs together. */
void oom_total_full(const struct allocation *allocation, const struct level *full, bool only_warns,
                    uint64_t requested, uint64_t total, uint64_t used);

/* The quota had room, but the driver had none. The program reports that itself. */
void oom_driver_failed(const struct allocation *allocation, const struct request *request,
                       enum failure_cause cause);

/* Locked. After a charge. */
void oom_note_grant(const struct allocation *allocation);

void oom_after_fork(void);

/* ---- survey.c. These fill in the neighbours and the idle GPUs. */

void survey_card(struct failure_details *details, const struct account *account,
                 const struct request *request, uint64_t card_free);
void survey_quota(struct failure_details *details, const struct account *account, const struct level *full,
                  bool is_total);

/* ---- sharing.c */

request_handler sharing_on_duplicate, sharing_on_share, sharing_on_export, sharing_on_import;

/* Locked. For the last release of an allocation that has a tag. */
void sharing_forget(const struct allocation *allocation);

/* ---- managed.c and pools.c */

struct pool;

static inline int managed_fd(const struct allocation *allocation)
{
    return allocation->account->client->fd;
}

/* Raises a pending charge of managed memory to this size. It makes the allocation if *allocation is NULL, and
 * the caller releases that. */
enum admission managed_charge(struct allocation **allocation, const uint8_t uuid[16], uint64_t bytes);

/* Locked. A pointer from a pool holds a reference to it, which its free drops together with its bytes. */
void managed_add_pooled(CUdeviceptr address, struct pool *pool, uint64_t bytes);
void pool_release(struct pool *pool, uint64_t bytes);

/* ---- reserve.c */

/* Passes on a request for memory that has been charged. */
enum request_result reserve_forward_allocation(const struct account *account, struct request *request);

/* After the account's use has changed. */
void reserve_balance(const struct account *account);

/* How much of the limit at this level is promised to other quotas inside it. */
uint64_t reserve_promised_inside(const struct hierarchy *hierarchy, struct gpu *gpu, int level);

/* For the module's table. */
request_handler reserve_on_free;
enum request_result reserve_forward(struct request *request);
void reserve_start(int fd);
int64_t reserve_tick(int64_t now);
void reserve_after_fork(void);

/* ---- swap.c */

/* If a restore is in progress, pauses and returns true: the caller then tries again. */
bool swap_awaits_room(void);

/* ---- query.c */

request_handler query_on_memory, query_on_processes;

/* ---- profile.c */

void profile_find_caller(const struct hierarchy *hierarchy, struct caller_name *caller);

/* Locked. Without a caller, the change is a refund. */
void profile_log(const struct allocation *allocation, const struct caller_name *caller);

/* ---- frameworks.c */

/* After a charge. */
void frameworks_note(const struct allocation *allocation);

/* publish.c. Call it without the lock, once for each GPU. */
void publish_use_of_gpu(const struct hierarchy *hierarchy, const struct gpu_id *id);
