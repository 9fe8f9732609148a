/* Refunds what dead slots and abandoned shared memory hold. */
#include "ledger/txn.h"
#include "util/clock.h"

#define LARGE_QUOTA_INTERVAL (100 * MILLISECOND)

enum {
    LARGE_QUOTA = 32 /* live slots */
};

struct reaper {
    struct ledger *ledger;
    int gpu;
    struct liveness_check check;
    const struct ledger_slot *writer;
    struct ledger_slot borrowed;
    uint32_t alive_count;
    uint8_t known_alive[LEDGER_SLOTS]; /* dead slots are tested again, since they can be reused */
};

static bool is_alive(struct reaper *reaper, uint32_t slot_index)
{
    if (!reaper->known_alive[slot_index] && slot_is_alive(&reaper->check, slot_index)) {
        reaper->known_alive[slot_index] = true;
        reaper->alive_count++;
    }
    return reaper->known_alive[slot_index];
}

static bool has_writer(struct reaper *reaper)
{
    struct error ignored;
    static const struct slot_params no_process = {.rank = -1, .local_rank = -1};
    if (!reaper->writer &&
        (reaper->ledger->is_copy ||
         ledger_join(reaper->ledger, &no_process, reaper->check.ctl, &reaper->borrowed, &ignored)))
        reaper->writer = &reaper->borrowed;
    return reaper->writer != NULL;
}

static void reap_slot(struct reaper *reaper, uint32_t slot_index)
{
    const struct slot_record *record = &reaper->ledger->file->slots[slot_index];
    uint64_t generation = record->generation;
    /* A release that does not know the extension takes a slot without clearing its rows there. */
    bool is_left_over = reaper->gpu >= BASE_GPUS && record->extension_generation != generation;
    if (ledger_slot_holds(reaper->ledger, reaper->gpu, slot_index) &&
        (is_left_over || !is_alive(reaper, slot_index)) && has_writer(reaper))
        ledger_clear_slot(reaper->ledger, reaper->gpu, reaper->writer->slot_index, slot_index, generation);
}

/* Removes dead holders up to the first live one, under which readers list the memory. */
static bool has_live_holder(struct reaper *reaper, struct shared_mem *entry)
{
    for (int i = 0; i < SHARED_MEM_HOLDERS; i++) {
        uint32_t holder = entry->holders[i], slot_index = shared_mem_holder_slot(reaper->ledger, holder);
        if (slot_index < LEDGER_SLOTS && is_alive(reaper, slot_index))
            return true;
        if (holder)
            atomic_compare_exchange_strong(&entry->holders[i], &holder, 0);
    }
    return false;
}

/* Locks on another container's device node are invisible, so they count while a live slot uses that node. */
static bool node_has_live_slot(struct reaper *reaper, uint64_t node)
{
    for (uint32_t slot_index = 0; slot_index < ledger_slot_count(reaper->ledger); slot_index++)
        if (reaper->ledger->file->slots[slot_index].node == node && is_alive(reaper, slot_index))
            return true;
    return false;
}

static void reap_shared_mem(struct reaper *reaper, uint32_t index)
{
    struct shared_mem *entry = &gpu_shared_mem(reaper->ledger, reaper->gpu)[index];
    const struct ctl_file *ctl = reaper->check.ctl;
    uint64_t state = entry->state;
    if (!(state >> 32) || has_live_holder(reaper, entry))
        return;
    uint64_t node = entry->node;
    bool held = node && node == ctl->node ? shared_mem_is_locked(reaper->ledger, ctl, state)
                                          : node_has_live_slot(reaper, node);
    if (!held && has_writer(reaper))
        shared_mem_refund(reaper->ledger, reaper->gpu, reaper->writer->slot_index, index, state);
}

void ledger_reap(struct ledger *ledger, int gpu, const struct ledger_slot *writer, const struct ctl_file *ctl)
{
    /* The newest record may be a dead slot's, and not yet applied to its cells. */
    struct txn txn;
    if (!gpu_entry(ledger, gpu)->has_rows || !txn_begin(&txn, ledger, gpu))
        return;
    struct reaper reaper = {
        .ledger = ledger, .gpu = gpu, .check = liveness_check_start(ledger, ctl), .writer = writer};
    for (uint32_t slot_index = 0; slot_index < ledger_slot_count(ledger); slot_index++)
        reap_slot(&reaper, slot_index);
    for (uint32_t index = 0; index < ledger_shared_mem_count(ledger, gpu); index++)
        reap_shared_mem(&reaper, index);
    ledger_leave(&reaper.borrowed);
    liveness_check_end(&reaper.check);
    _Atomic int64_t *next_reap_at = &gpu_entry(ledger, gpu)->next_reap_at;
    if (reaper.alive_count > LARGE_QUOTA || *next_reap_at)
        *next_reap_at = reaper.alive_count > LARGE_QUOTA ? clock_host_ns() + LARGE_QUOTA_INTERVAL : 0;
}

bool ledger_reap_is_due(struct ledger *ledger, int gpu)
{
    _Atomic int64_t *next_reap_at = &gpu_entry(ledger, gpu)->next_reap_at;
    int64_t until = *next_reap_at;
    if (!until)
        return true;
    /* An instant further off is damaged, or was written by release 0.1 in a time namespace. */
    int64_t now = clock_host_ns();
    return (until <= now || until > now + LARGE_QUOTA_INTERVAL) &&
           atomic_compare_exchange_strong(next_reap_at, &until, now + LARGE_QUOTA_INTERVAL);
}

bool ledger_has_one_holder(const struct ledger *ledger, int gpu)
{
    return ledger_slot_count(ledger) <= 1 && !ledger_shared_mem_count(ledger, gpu);
}

uint64_t ledger_exiting_bytes(const struct ledger *ledger, int gpu, const struct ledger_slot *own)
{
    uint64_t pages = 0;
    for (uint32_t slot_index = 0, asked = 0; slot_index < ledger_slot_count(ledger) && asked < LARGE_QUOTA;
         slot_index++) {
        if (slot_index == own->slot_index || !ledger_slot_holds(ledger, gpu, slot_index))
            continue;
        asked++;
        if (!process_is_exiting(&ledger->file->slots[slot_index].process))
            continue;
        for (int kind = 0; kind < KIND_COUNT; kind++)
            pages += (uint32_t)gpu_rows(ledger, gpu)[slot_index].cells[kind];
    }
    return pages * LEDGER_PAGE;
}
