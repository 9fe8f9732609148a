/* Charges, refuses and refunds one allocation, at every level of the hierarchy. */
#include "lib/memory/allocation.h"

#include <stdlib.h>

#include "quota/total.h"
#include "util/clock.h"
#include "util/math.h"

#define EXIT_WAIT_MAX (40 * MILLISECOND) /* CUDA asks twice before it gives up */

THREAD_LOCAL struct call_context call_context;
void (*memory_listener)(const struct account *account, bool is_charge);

enum admission admit_uncounted(const char *reason)
{
    runtime_lock();
    bool refuses = runtime_cannot_count(reason) && !memory_swap_phase;
    runtime_unlock();
    return refuses ? REFUSED : UNCOUNTED;
}

struct allocation *allocation_new(struct client *client, struct gpu *gpu, int fd, enum kind kind,
                                  struct error *error)
{
    struct account *account = client_account(client, gpu, fd, error);
    struct allocation *allocation = account ? malloc(sizeof *allocation) : NULL;
    if (allocation) {
        *allocation = (struct allocation){
            .references = 1, .account = account, .kind = kind, .token = refund_token_new()};
        client->references++;
    } else if (account) {
        fail(error, "no memory for the table of allocations");
    }
    return allocation;
}

/* Dead processes are reaped before a request is refused, and before their memory could count towards a new
 * peak. If an exiting process holds what is lacking, that is worth a short wait. */
static enum charge_result charge_level(const struct allocation *allocation, const struct level *level, int fd,
                                       uint64_t bytes, uint64_t full_limit)
{
    const struct account *account = allocation->account;
    struct hierarchy *hierarchy = account->client->hierarchy;
    bool only_warns = ledger_option(level->ledger, OPTION_MODE) == MODE_WARN;
    uint64_t promised = full_limit == NO_LIMIT ? 0
                                               : reserve_promised_inside(hierarchy, account->gpu,
                                                                         (int)(level - account->levels));
    uint64_t limit = saturating_sub(full_limit, promised);
    struct totals totals;
    runtime_lock();
    enum charge_result result =
        ledger_try_charge(level->ledger, level->gpu, level->slot, bytes, limit, &totals);
    if (result == CHARGE_GRANTED && !ledger_has_one_holder(level->ledger, level->gpu)) {
        uint64_t after = totals.used + totals.pending + bytes;
        if (after > ledger_lowest_interval_peak(level->ledger, level->gpu))
            gpu_reap(hierarchy, account->gpu, fd, REAP_NOW);
        else if (after > totals.peak)
            gpu_reap(hierarchy, account->gpu, fd, REAP_IF_CHEAP);
    }

    for (int64_t deadline = 0; result == CHARGE_REFUSED;) {
        deadline = deadline ? deadline : clock_ns(CLOCK_MONOTONIC) + EXIT_WAIT_MAX;
        uint64_t exiting =
            bytes <= limit && !only_warns ? ledger_exiting_bytes(level->ledger, level->gpu, level->slot) : 0;
        gpu_reap(hierarchy, account->gpu, fd, REAP_NOW);
        result = ledger_try_charge(level->ledger, level->gpu, level->slot, bytes, limit, &totals);
        if (result != CHARGE_REFUSED || !exiting || totals.used + totals.pending + bytes > limit + exiting ||
            clock_ns(CLOCK_MONOTONIC) + MILLISECOND > deadline)
            break;
        runtime_unlock();
        sleep_ns(MILLISECOND);
        runtime_lock();
    }
    runtime_unlock();
    if (result != CHARGE_REFUSED)
        return result;

    if (!memory_swap_phase)
        oom_quota_full(allocation, level, only_warns, bytes, full_limit,
                       totals.used + totals.pending + promised);
    if (only_warns) {
        runtime_lock();
        result = ledger_try_charge(level->ledger, level->gpu, level->slot, bytes, NO_LIMIT, &totals);
        runtime_unlock();
    }
    return result;
}

/* Whether the quota's total has room, after reaping. It is worth a short wait if what is lacking belongs to
 * an exiting process, or to a request that may yet be taken back. */
static bool await_room_in_total(const struct allocation *allocation, int index, int fd, uint64_t bytes,
                                uint64_t total, const char *node_dir)
{
    const struct account *account = allocation->account;
    const struct level *level = &account->levels[index];
    const struct ledger *levels = account->client->hierarchy->levels;
    bool only_warns = ledger_option(level->ledger, OPTION_MODE) == MODE_WARN;
    struct total_use use = total_use(levels, index, &account->gpu->id, node_dir);
    for (int64_t deadline = 0; use.bytes + bytes > total; sleep_ns(MILLISECOND)) {
        deadline = deadline ? deadline : clock_ns(CLOCK_MONOTONIC) + EXIT_WAIT_MAX;
        struct ctl_file ctl = ctl_file_of(fd);
        runtime_lock();
        uint64_t exiting = total_exiting_bytes(level->ledger, level->slot);
        total_reap(level->ledger, &ctl);
        runtime_unlock();
        use = total_use(levels, index, &account->gpu->id, runtime_node_dir());
        if (use.bytes + bytes <= total)
            break;
        if (only_warns || use.bytes + bytes > total + use.pending + exiting ||
            clock_ns(CLOCK_MONOTONIC) > deadline) {
            oom_total_full(allocation, level, only_warns, bytes, total, use.bytes);
            return false;
        }
    }
    return true;
}

/* quota/total.h has the protocol. The first check only keeps a request that cannot fit from blocking others
 * with its pending charge, and so need not read the reservations. */
static enum charge_result charge_within_total(const struct allocation *allocation, int index, int fd,
                                              uint64_t bytes, uint64_t limit)
{
    const struct account *account = allocation->account;
    const struct level *level = &account->levels[index];
    uint64_t total = ledger_total_limit(level->ledger);
    if (total == NO_LIMIT || !limit || memory_swap_phase)
        return charge_level(allocation, level, fd, bytes, limit);
    bytes = round_up(min_u64(bytes, LIMIT_FRACTION), LEDGER_PAGE); /* as the ledger counts it */
    for (const char *node_dir = NULL; await_room_in_total(allocation, index, fd, bytes, total, node_dir);) {
        enum charge_result result = charge_level(allocation, level, fd, bytes, limit);
        if (result != CHARGE_GRANTED)
            return result;
        node_dir = runtime_node_dir();
        struct total_use use =
            total_use(account->client->hierarchy->levels, index, &account->gpu->id, node_dir);
        if (use.bytes <= total && !use.is_damaged)
            return CHARGE_GRANTED;
        runtime_lock();
        ledger_commit(level->ledger, level->gpu, level->slot, bytes, allocation->kind, 0);
        runtime_unlock();
        if (use.is_damaged)
            return CHARGE_DAMAGED;
    }
    return ledger_option(level->ledger, OPTION_MODE) == MODE_WARN
               ? charge_level(allocation, level, fd, bytes, NO_LIMIT)
               : CHARGE_REFUSED;
}

/* Locked. At the innermost levels, ends a pending charge and counts what was taken. */
static void commit_levels(const struct allocation *allocation, int depth, uint64_t pending, uint64_t taken)
{
    const struct level *levels = allocation->account->levels;
    for (int i = 0; i < depth; i++)
        ledger_commit(levels[i].ledger, levels[i].gpu, levels[i].slot, pending, allocation->kind, taken);
}

enum admission allocation_charge(struct allocation *allocation, int fd, uint64_t bytes)
{
    const struct account *account = allocation->account;
    if (bytes <= allocation->pending)
        return ADMITTED;
    uint64_t more = bytes - allocation->pending, limits[LEVELS_MAX];
    gpu_limits(account->client->hierarchy, account->gpu, limits);
    for (int i = 0; i < account->depth; i++) {
        enum charge_result result =
            charge_within_total(allocation, i, fd, more, max_u64(limits[i], account->gpu->swap_allowance));
        if (result == CHARGE_GRANTED)
            continue;
        runtime_lock();
        commit_levels(allocation, i, more, 0);
        runtime_unlock();
        if (result == CHARGE_REFUSED)
            return REFUSED;
        struct error error;
        fail(&error, "the counts in the ledger %s are damaged; stop its jobs and remove it",
             account->levels[i].ledger->path);
        return admit_uncounted(error.text);
    }
    allocation->pending = bytes;
    return ADMITTED;
}

void allocation_announce(const struct allocation *allocation, const struct caller_name *caller)
{
    profile_log(allocation, caller);
    if (memory_listener)
        memory_listener(allocation->account, caller != NULL);
}

void allocation_commit(struct allocation *allocation, uint64_t bytes)
{
    /* A thread that waits for the restore may hold the dynamic loader's lock. */
    bool may_use_loader = !memory_swap_phase;
    struct caller_name caller = {""};
    if (may_use_loader)
        profile_find_caller(allocation->account->client->hierarchy, &caller);
    runtime_lock();
    commit_levels(allocation, allocation->account->depth, allocation->pending, bytes);
    allocation->pending = 0;
    allocation->bytes = bytes;
    allocation_announce(allocation, &caller);
    oom_note_grant(allocation);
    runtime_unlock();
    reserve_balance(allocation->account);
    if (may_use_loader)
        frameworks_note(allocation);
}

static void refund(const struct allocation *allocation, int fd)
{
    const struct account *account = allocation->account;
    const struct ledger_slot *writer = client_writer_slots(account->client, fd);
    if (!writer)
        return;
    struct ctl_file ctl = allocation->shared_levels ? ctl_file_of(fd) : (struct ctl_file){0};
    struct shared_mem_claim claim = claim_of(allocation);
    for (int i = 0; i < account->depth; i++) {
        const struct level *level = &account->levels[i];
        if (allocation->shared_levels >> i & 1)
            shared_mem_release(level->ledger, level->gpu, &writer[i], level->slot, &ctl, &claim);
        else
            ledger_refund(level->ledger, level->gpu, &writer[i], level->slot, allocation->kind,
                          allocation->bytes);
    }
    allocation_announce(allocation, NULL);
}

void allocation_release(struct allocation *allocation, int fd)
{
    if (--allocation->references > 0)
        return;
    if (allocation->pending)
        commit_levels(allocation, allocation->account->depth, allocation->pending, 0);
    bool is_first = refund_token_spend(allocation->token, client_is_ours(allocation->account->client));
    if (allocation->bytes && is_first)
        refund(allocation, fd);
    if (allocation->tag)
        sharing_forget(allocation);
    client_release(allocation->account->client, fd);
    free(allocation);
}

static void release_handle(void *allocation, int fd)
{
    allocation_release(allocation, fd);
}

void allocation_attach(struct allocation *allocation, struct rm_client rm, struct handle *parent,
                       uint32_t number)
{
    if (!parent)
        return;
    /* Without memory for the handle, the allocation stays charged, which is the safe side. */
    allocation->references++;
    struct handle *handle = handle_add(rm, parent, number, OBJECT_MEMORY);
    if (handle) {
        handle->data = allocation;
        handle->release = release_handle;
    }
}
