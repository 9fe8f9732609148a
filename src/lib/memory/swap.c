/* The memory module's part in suspending a process. */
#include "lib/memory/allocation.h"
#include "util/clock.h"

#define RETRY_PERIOD (10 * MILLISECOND)

enum {
    RETRIES_BEFORE_MESSAGE = 200
};

_Atomic enum swap_phase memory_swap_phase;

bool swap_awaits_room(void)
{
    static _Atomic unsigned retries;
    if (memory_swap_phase != SWAP_RESTORE)
        return false;
    if (++retries == RETRIES_BEFORE_MESSAGE)
        log_msg("another program has taken GPU memory that this job needs to wake; it waits for that");
    sleep_ns(RETRY_PERIOD);
    return true;
}

static uint64_t account_bytes(const struct account *account)
{
    const struct level *level = account->levels;
    return ledger_slot_bytes(level->ledger, level->gpu, level->slot, KIND_CONTEXT) +
           ledger_slot_bytes(level->ledger, level->gpu, level->slot, KIND_DATA);
}

size_t memory_list_use(struct gpu_use uses[LEDGER_GPUS])
{
    size_t count = 0;
    runtime_lock();
    for (const struct client *client = client_list(); client; client = client->next)
        for (const struct account *account = client_is_ours(client) && client->references ? client->accounts
                                                                                          : NULL;
             account; account = account->next) {
            size_t i = 0;
            while (i < count && uses[i].gpu != account->gpu)
                i++;
            uint64_t bytes = account_bytes(account);
            if (!bytes || i == LEDGER_GPUS)
                continue;
            if (i == count)
                uses[count++] = (struct gpu_use){.gpu = account->gpu};
            uses[i].bytes += bytes;
        }
    runtime_unlock();
    return count;
}

/* Locked. */
static const char *client_obstacle(const struct handle *top)
{
    for (const struct handle *handle = top; handle; handle = handle_next_within(handle, top)) {
        const struct allocation *allocation = handle->type == OBJECT_MEMORY ? handle->data : NULL;
        if (!allocation)
            continue;
        const struct account *account = allocation->account;
        if (allocation->tag || allocation->is_imported)
            return "shares GPU memory with another process, or has exported some";
        if (account->client->engines & ENGINE_GRAPHICS)
            return "uses the GPU for graphics";
        if (account->client->hierarchy != runtime_hierarchy())
            return "has changed its user since it took GPU memory";
        if (account->gpu->id.instance)
            return "uses a MIG instance";
        if (account->gpu->is_unified)
            return "uses a GPU that has no memory of its own";
    }
    return NULL;
}

const char *memory_swap_obstacle(void)
{
    const char *obstacle = managed_is_in_use() || pools_are_in_use() ? "uses managed memory" : NULL;
    runtime_lock();
    for (const struct handle *top = handle_first_client(); top && !obstacle; top = top->next)
        if (top->client && client_is_ours(top->client))
            obstacle = client_obstacle(top);
    runtime_unlock();
    return obstacle;
}
