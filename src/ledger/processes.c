/* Merges slots into processes. */
#include <stdlib.h>
#include <string.h>

#include "ledger/internal.h"
#include "util/hash.h"
#include "util/hashtable.h"
#include "util/math.h"

struct merger {
    struct holdings holdings;
    struct hashtable by_process;
    struct hashtable_node nodes[LEDGER_SLOTS]; /* nodes[i] stands for processes[i] */
    struct process_snapshot *processes;
    size_t count, capacity;
};

/* NULL if the list is full, which takes a slot that changes hands meanwhile. */
static struct process_snapshot *find_or_add(struct merger *merger, const struct slot_info *slot)
{
    uint64_t key = hash_bytes(&slot->process, offsetof(struct process_id, uid));
    const struct hashtable_node *node = hashtable_find(&merger->by_process, key);
    if (node)
        return &merger->processes[node - merger->nodes];
    if (merger->count == merger->capacity)
        return NULL;
    hashtable_insert(&merger->by_process, &merger->nodes[merger->count], key);
    struct process_snapshot *process = &merger->processes[merger->count++];
    *process = (struct process_snapshot){
        .id = slot->process, .rank = slot->rank, .local_rank = slot->local_rank, .slot_index = LEDGER_SLOTS};
    return process;
}

static void add_slot(struct merger *merger, const struct ledger *ledger, int gpu, uint32_t slot_index,
                     struct liveness_check *check)
{
    const struct ledger_row *row = &gpu_rows(ledger, gpu)[slot_index];
    const uint32_t *pages = merger->holdings.pages[slot_index];
    uint64_t used = holdings_bytes(pages);
    if (!used && !row->peak && !row->refusals)
        return;
    struct slot_info slot;
    ledger_slot_info(ledger, slot_index, &slot);
    struct process_snapshot *process = find_or_add(merger, &slot);
    if (!process)
        return;
    /* After an exec, the program that holds the memory gives the name. */
    if (process->slot_index == LEDGER_SLOTS || used > process->used) {
        process->slot_index = slot_index;
        process->liveness_lock = slot.liveness_lock;
        memcpy(process->command, slot.command, sizeof process->command);
        str_sanitize(process->command);
    }
    for (int kind = 0; kind < KIND_COUNT; kind++)
        process->bytes[kind] += pages[kind] * LEDGER_PAGE;
    process->used += used;
    /* Slots peak at unknown moments, so their peaks cannot be added. */
    process->peak = max_u64(max_u64(process->peak, row->peak * LEDGER_PAGE), process->used);
    process->refusals += row->refusals;
    process->gpu_ns += row->gpu_ns;
    process->wait_ns += row->wait_ns;
    process->flags |= slot.flags;
    if (used)
        process->engines |= slot.engines ? slot.engines : ENGINE_COMPUTE;
    process->active_at = process->engines & ENGINE_GRAPHICS ? 0 : max_i64(process->active_at, slot.active_at);
    enum member_state state = check ? ledger_member_state(ledger, slot_index) : MEMBER_NONE;
    if (state && (used || slot_process_is_alive(check, slot_index)))
        process->member_state = state;
    if (state >= MEMBER_SUSPENDED && process->member_state) {
        uint64_t on_host[LEDGER_GPUS] = {0};
        ledger_sum_host_copies(ledger, slot_index, on_host);
        process->suspended += on_host[gpu];
    }
    process->alive = process->alive || used || process->member_state >= MEMBER_SUSPENDING ||
                     (check && slot_is_alive(check, slot_index));
}

struct process_snapshot *ledger_list_processes(const struct ledger *ledger, const int *gpus, size_t gpu_count,
                                               struct liveness_check *check, size_t *count)
{
    uint32_t slot_count = ledger_slot_count(ledger);
    struct merger *merger = calloc(1, sizeof *merger);
    struct process_snapshot *processes = merger ? calloc(slot_count + 1, sizeof *processes) : NULL;
    *count = 0;
    if (processes) {
        merger->processes = processes;
        merger->capacity = slot_count;
        for (const int *gpu = gpus; gpu < gpus + gpu_count; gpu++) {
            if (!ledger_gpu_is_counted(ledger, *gpu))
                continue;
            ledger_holdings(ledger, *gpu, &merger->holdings);
            for (uint32_t slot_index = 0; slot_index < slot_count; slot_index++)
                add_slot(merger, ledger, *gpu, slot_index, check);
        }
        *count = merger->count;
        hashtable_release(&merger->by_process);
    }
    free(merger);
    return processes;
}

void processes_find_pids(struct process_snapshot *processes, size_t count)
{
    const struct process_id **ids = count ? calloc(count, sizeof(void *)) : NULL;
    int32_t *pids = ids ? calloc(count, sizeof *pids) : NULL;
    if (pids) {
        for (size_t i = 0; i < count; i++)
            ids[i] = &processes[i].id;
        process_translate(ids, pids, count);
        for (size_t i = 0; i < count; i++)
            processes[i].pid = pids[i];
    }
    free(pids);
    free(ids);
}
