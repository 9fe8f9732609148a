/* The state of each process that can be suspended, and what it keeps on the host. */
#include "ledger/internal.h"
#include "util/math.h"

/* An entry of the table is 1 + slot << 53 | GPU << 46 | the low bits of the slot's generation << 32 | pages.
 */
enum {
    SLOT_SHIFT = 53,
    GPU_SHIFT = 46,
    GENERATION_MASK = (1 << (GPU_SHIFT - 32)) - 1,
    STATE_BITS = 8,
};

enum member_state ledger_member_state(const struct ledger *ledger, uint32_t slot_index)
{
    const struct slot_record *record = &ledger->file->slots[slot_index];
    uint64_t word = record->member, state = word - (record->generation << STATE_BITS);
    return state < MEMBER_STATES ? (enum member_state)state : MEMBER_NONE;
}

void ledger_set_member_state(struct ledger *ledger, const struct ledger_slot *slot, enum member_state state)
{
    enum member_state before = ledger_member_state(ledger, slot->slot_index);
    if (state == before)
        return;
    ledger->file->slots[slot->slot_index].member = slot->generation << STATE_BITS | state;
    if (before != MEMBER_NONE)
        ledger_signal(ledger);
}

void ledger_admit_members(struct ledger *ledger)
{
    for (uint32_t index = 0; index < ledger_slot_count(ledger); index++) {
        struct slot_record *record = &ledger->file->slots[index];
        uint64_t base = record->generation << STATE_BITS;
        for (uint64_t state = MEMBER_SUSPENDED; state <= MEMBER_WAITING && !(record->flags & SLOT_IS_NESTED);
             state++)
            atomic_compare_exchange_strong(&record->member, &(uint64_t){base | state},
                                           base | MEMBER_RESTORING);
    }
    ledger_signal(ledger);
}

/* A suspended process has no descriptor of the driver's, and so no liveness lock. Its lock on the ledger
 * lasts as long as its forked children, so /proc decides where it can. */
bool slot_process_is_alive(struct liveness_check *check, uint32_t slot_index)
{
    struct process_id id = check->ledger->file->slots[slot_index].process;
    uint64_t start_ticks;
    if (!slot_is_locked(check, slot_index))
        return false;
    if (!id.namespace || id.namespace != process_namespace())
        return true;
    /* /proc may be that of another namespace, and then shows nothing of use. */
    return process_is_running(id.pid, &start_ticks) || !proc_is_own();
}

static uint64_t entry_owner(uint32_t slot_index, uint64_t generation)
{
    return (uint64_t)(slot_index + 1) << SLOT_SHIFT | (generation & GENERATION_MASK) << 32;
}

static bool is_entry_of(uint64_t entry, uint32_t slot_index, uint64_t generation)
{
    return (entry & entry_owner((1U << (64 - SLOT_SHIFT)) - 2, GENERATION_MASK)) ==
           entry_owner(slot_index, generation);
}

static int entry_gpu(uint64_t entry)
{
    return (int)(entry >> GPU_SHIFT) % LEDGER_GPUS;
}

static bool is_stale(struct liveness_check *check, uint64_t entry)
{
    uint32_t slot_index = (uint32_t)(entry >> SLOT_SHIFT) - 1;
    return slot_index >= LEDGER_SLOTS ||
           !is_entry_of(entry, slot_index, ledger_slot_generation(check->ledger, slot_index)) ||
           !slot_process_is_alive(check, slot_index);
}

bool ledger_add_host_copy(struct ledger *ledger, const struct ledger_slot *slot, int gpu, uint64_t bytes)
{
    uint64_t added =
        entry_owner(slot->slot_index, slot->generation) | (uint64_t)gpu << GPU_SHIFT | ledger_pages(bytes);
    struct liveness_check check = liveness_check_start(ledger, NULL);
    bool is_added = false;
    for (int i = 0; !is_added && i < LEDGER_HOST_COPIES; i++) {
        uint64_t entry = ledger->file->host_copies[i];
        is_added = is_stale(&check, entry) &&
                   atomic_compare_exchange_strong(&ledger->file->host_copies[i], &entry, added);
    }
    liveness_check_end(&check);
    return is_added;
}

void ledger_drop_host_copies(struct ledger *ledger, const struct ledger_slot *slot)
{
    for (int i = 0; i < LEDGER_HOST_COPIES; i++)
        if (is_entry_of(ledger->file->host_copies[i], slot->slot_index, slot->generation))
            ledger->file->host_copies[i] = 0;
}

void ledger_sum_host_copies(const struct ledger *ledger, uint32_t slot_index, uint64_t bytes[LEDGER_GPUS])
{
    uint64_t generation = ledger_slot_generation(ledger, slot_index);
    for (int i = 0; i < LEDGER_HOST_COPIES; i++) {
        uint64_t entry = ledger->file->host_copies[i];
        if (is_entry_of(entry, slot_index, generation))
            bytes[entry_gpu(entry)] += (uint32_t)entry * LEDGER_PAGE;
    }
}

static void list_members(const struct ledger *ledger, uint32_t excluded_flags, struct members *members)
{
    struct liveness_check check = liveness_check_start(ledger, NULL);
    *members = (struct members){0};
    for (uint32_t index = 0; index < ledger_slot_count(ledger); index++) {
        enum member_state state = ledger_member_state(ledger, index);
        if (state == MEMBER_NONE || ledger->file->slots[index].flags & excluded_flags ||
            !slot_process_is_alive(&check, index))
            continue;
        members->count++;
        if (!members->in_state[state]++)
            members->first[state] = ledger->file->slots[index].process;
        members->active_at = max_i64(members->active_at, ledger->file->slots[index].active_at);
        if (state >= MEMBER_SUSPENDED)
            ledger_sum_host_copies(ledger, index,
                                   state == MEMBER_RESTORING ? members->restoring : members->suspended);
    }
    liveness_check_end(&check);
}

void ledger_members(const struct ledger *ledger, struct members *members)
{
    list_members(ledger, 0, members);
}

void ledger_direct_members(const struct ledger *ledger, struct members *members)
{
    list_members(ledger, SLOT_IS_NESTED, members);
}

static bool holds_memory(const struct ledger *ledger, uint32_t slot_index)
{
    bool holds = false;
    for (int gpu = 0; !holds && gpu < ledger_gpu_count(ledger); gpu++)
        holds = ledger_gpu_is_counted(ledger, gpu) && ledger_slot_holds(ledger, gpu, slot_index);
    return holds;
}

static bool is_member(const struct ledger *ledger, const struct process_id *process)
{
    for (uint32_t index = 0; index < ledger_slot_count(ledger); index++)
        if (ledger_member_state(ledger, index) && same_process(&ledger->file->slots[index].process, process))
            return true;
    return false;
}

bool ledger_find_non_member(const struct ledger *ledger, struct slot_info *slot)
{
    struct liveness_check check = liveness_check_start(ledger, NULL);
    bool is_found = false;
    for (uint32_t index = 0; !is_found && index < ledger_slot_count(ledger); index++) {
        if (!holds_memory(ledger, index))
            continue;
        ledger_slot_info(ledger, index, slot);
        is_found = !is_member(ledger, &slot->process) && slot_process_is_alive(&check, index);
    }
    liveness_check_end(&check);
    return is_found;
}
