#include "ledger/internal.h"

#include "ledger/txn.h"
#include "util/clock.h"

#define CROWDED_REST (100 * MILLISECOND)

enum {
    CROWD = 32 /* live members */
};

struct sweep {
    struct ledger *ledger;
    int gpu;
    struct liveness_check check;
    const struct ledger_slot *writer;
    struct ledger_slot borrowed;
    uint32_t alive_count;
    uint8_t known_alive[LEDGER_SLOTS]; /* the dead are asked again: their seats can be retaken */
};

static bool is_alive(struct sweep *sweep, uint32_t slot_index)
{
    if (!sweep->known_alive[slot_index] && slot_is_alive(&sweep->check, slot_index)) {
        sweep->known_alive[slot_index] = true;
        sweep->alive_count++;
    }
    return sweep->known_alive[slot_index];
}

static bool has_writer(struct sweep *sweep)
{
    struct error ignored;
    static const struct slot_params nobody = {.rank = -1, .local_rank = -1};
    if (!sweep->writer && (sweep->ledger->is_copy ||
                           ledger_join(sweep->ledger, &nobody, sweep->check.ctl, &sweep->borrowed, &ignored)))
        sweep->writer = &sweep->borrowed;
    return sweep->writer != NULL;
}

static void sweep_member(struct sweep *sweep, uint32_t slot_index)
{
    uint64_t generation = sweep->ledger->file->slots[slot_index].generation;
    if (ledger_slot_holds(sweep->ledger, sweep->gpu, slot_index) && !is_alive(sweep, slot_index) &&
        has_writer(sweep))
        ledger_clear_slot(sweep->ledger, sweep->gpu, sweep->writer->slot_index, slot_index, generation);
}

/* Strikes the dead off the list up to the first live holder, who is the one that the share is shown under. */
static bool has_live_holder(struct sweep *sweep, struct shared_mem *entry)
{
    for (int i = 0; i < LEDGER_SHARE_HOLDERS; i++) {
        uint32_t holder = entry->holders[i], slot_index = shared_mem_holder_slot(sweep->ledger, holder);
        if (slot_index < LEDGER_SLOTS && is_alive(sweep, slot_index))
            return true;
        if (holder)
            atomic_compare_exchange_strong(&entry->holders[i], &holder, 0);
    }
    return false;
}

/* Anchors on another container's device node cannot be seen. They count for as long as it has a member. */
static bool node_has_live_member(struct sweep *sweep, uint64_t node)
{
    for (uint32_t slot_index = 0; slot_index < ledger_slot_count(sweep->ledger); slot_index++)
        if (sweep->ledger->file->slots[slot_index].node == node && is_alive(sweep, slot_index))
            return true;
    return false;
}

static void sweep_share(struct sweep *sweep, uint32_t share)
{
    struct shared_mem *entry = &gpu_shared_mem(sweep->ledger, sweep->gpu)[share];
    const struct ctl_file *ctl = sweep->check.ctl;
    uint64_t state = entry->state;
    if (!(state >> 32) || has_live_holder(sweep, entry))
        return;
    uint64_t node = entry->node;
    bool held = node && node == ctl->node ? shared_mem_is_locked(sweep->ledger, ctl, state)
                                          : node_has_live_member(sweep, node);
    if (!held && has_writer(sweep))
        shared_mem_refund(sweep->ledger, sweep->gpu, sweep->writer->slot_index, share, state);
}

void ledger_reap(struct ledger *ledger, int gpu, const struct ledger_slot *writer, const struct ctl_file *ctl)
{
    /* The newest record may be a dead member's, and not yet in its cells. */
    struct count count;
    if (!gpu_entry(ledger, gpu)->has_rows || !count_begin(&count, ledger, gpu))
        return;
    struct sweep sweep = {
        .ledger = ledger, .gpu = gpu, .check = liveness_check_start(ledger, ctl), .writer = writer};
    for (uint32_t slot_index = 0; slot_index < ledger_slot_count(ledger); slot_index++)
        sweep_member(&sweep, slot_index);
    for (uint32_t share = 0; share < ledger_shared_mem_count(ledger, gpu); share++)
        sweep_share(&sweep, share);
    ledger_leave(&sweep.borrowed);
    liveness_check_end(&sweep.check);
    _Atomic int64_t *next_reap_at = &gpu_entry(ledger, gpu)->next_reap_at;
    if (sweep.alive_count > CROWD || *next_reap_at)
        *next_reap_at = sweep.alive_count > CROWD ? clock_ns(CLOCK_MONOTONIC) + CROWDED_REST : 0;
}

bool ledger_reap_is_due(struct ledger *ledger, int gpu)
{
    _Atomic int64_t *next_reap_at = &gpu_entry(ledger, gpu)->next_reap_at;
    int64_t until = *next_reap_at;
    if (!until)
        return true;
    /* An instant further off is from another boot or time namespace. */
    int64_t now = clock_ns(CLOCK_MONOTONIC);
    return (until <= now || until > now + CROWDED_REST) &&
           atomic_compare_exchange_strong(next_reap_at, &until, now + CROWDED_REST);
}

bool ledger_has_one_holder(const struct ledger *ledger, int gpu)
{
    return ledger_slot_count(ledger) <= 1 && !ledger_shared_mem_count(ledger, gpu);
}

uint64_t ledger_exiting_bytes(const struct ledger *ledger, int gpu, const struct ledger_slot *own)
{
    uint64_t pages = 0;
    for (uint32_t slot_index = 0, asked = 0; slot_index < ledger_slot_count(ledger) && asked < CROWD;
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
