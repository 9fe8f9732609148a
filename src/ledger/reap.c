#include "ledger/reap.h"

#include "ledger/shared_mem.h"
#include "ledger/txn.h"
#include "util/clock.h"

#define CROWDED_REST (100 * MILLISECOND)

enum {
    CROWD = 32 /* live members */
};

struct sweep {
    struct ledger *ledger;
    int gpu;
    struct survey survey;
    const struct seat *writer;
    struct seat borrowed;
    uint32_t alive_count;
    uint8_t known_alive[LEDGER_MEMBERS]; /* the dead are asked again: their seats can be retaken */
};

static bool is_alive(struct sweep *sweep, uint32_t member)
{
    if (!sweep->known_alive[member] && survey_finds_alive(&sweep->survey, member)) {
        sweep->known_alive[member] = true;
        sweep->alive_count++;
    }
    return sweep->known_alive[member];
}

static bool has_writer(struct sweep *sweep)
{
    struct error ignored;
    static const struct applicant nobody = {.rank = -1, .local_rank = -1};
    if (!sweep->writer &&
        (sweep->ledger->is_copy ||
         ledger_join(sweep->ledger, &nobody, sweep->survey.witness, &sweep->borrowed, &ignored)))
        sweep->writer = &sweep->borrowed;
    return sweep->writer != NULL;
}

static void sweep_member(struct sweep *sweep, uint32_t member)
{
    uint64_t generation = sweep->ledger->file->members[member].generation;
    if (ledger_member_holds(sweep->ledger, sweep->gpu, member) && !is_alive(sweep, member) &&
        has_writer(sweep))
        ledger_clear_member(sweep->ledger, sweep->gpu, sweep->writer->member, member, generation);
}

/* Strikes the dead off the list up to the first live holder, who is the one that the share is shown under. */
static bool has_live_holder(struct sweep *sweep, struct ledger_share *entry)
{
    for (int i = 0; i < LEDGER_SHARE_HOLDERS; i++) {
        uint32_t holder = entry->holders[i], member = share_holder_member(sweep->ledger, holder);
        if (member < LEDGER_MEMBERS && is_alive(sweep, member))
            return true;
        if (holder)
            atomic_compare_exchange_strong(&entry->holders[i], &holder, 0);
    }
    return false;
}

/* Anchors on another container's device node cannot be seen. They count for as long as it has a member. */
static bool node_has_live_member(struct sweep *sweep, uint64_t node)
{
    for (uint32_t member = 0; member < ledger_member_count(sweep->ledger); member++)
        if (sweep->ledger->file->members[member].node == node && is_alive(sweep, member))
            return true;
    return false;
}

static void sweep_share(struct sweep *sweep, uint32_t share)
{
    struct ledger_share *entry = &sweep->ledger->file->shares[sweep->gpu][share];
    const struct witness *witness = sweep->survey.witness;
    uint64_t state = entry->state;
    if (!(state >> 32) || has_live_holder(sweep, entry))
        return;
    uint64_t node = entry->node;
    bool held = node && node == witness->node ? share_is_anchored(sweep->ledger, witness, state)
                                              : node_has_live_member(sweep, node);
    if (!held && has_writer(sweep))
        share_end(sweep->ledger, sweep->gpu, sweep->writer->member, share, state);
}

void ledger_sweep(struct ledger *ledger, int gpu, const struct seat *writer, const struct witness *witness)
{
    /* The newest record may be a dead member's, and not yet in its cells. */
    struct count count;
    if (!ledger->file->gpus[gpu].has_rows || !count_begin(&count, ledger, gpu))
        return;
    struct sweep sweep = {
        .ledger = ledger, .gpu = gpu, .survey = survey_start(ledger, witness), .writer = writer};
    for (uint32_t member = 0; member < ledger_member_count(ledger); member++)
        sweep_member(&sweep, member);
    for (uint32_t share = 0; share < ledger_share_count(ledger, gpu); share++)
        sweep_share(&sweep, share);
    ledger_leave(&sweep.borrowed);
    survey_end(&sweep.survey);
    _Atomic int64_t *crowded_until = &ledger->file->gpus[gpu].crowded_until;
    if (sweep.alive_count > CROWD || *crowded_until)
        *crowded_until = sweep.alive_count > CROWD ? clock_ns(CLOCK_MONOTONIC) + CROWDED_REST : 0;
}

bool ledger_take_turn_to_sweep(struct ledger *ledger, int gpu)
{
    _Atomic int64_t *crowded_until = &ledger->file->gpus[gpu].crowded_until;
    int64_t until = *crowded_until;
    if (!until)
        return true;
    /* An instant further off is from another boot or time namespace. */
    int64_t now = clock_ns(CLOCK_MONOTONIC);
    return (until <= now || until > now + CROWDED_REST) &&
           atomic_compare_exchange_strong(crowded_until, &until, now + CROWDED_REST);
}

uint64_t ledger_leaving_bytes(const struct ledger *ledger, int gpu, const struct seat *asker)
{
    uint64_t pages = 0;
    for (uint32_t member = 0, asked = 0; member < ledger_member_count(ledger) && asked < CROWD; member++) {
        if (member == asker->member || !ledger_member_holds(ledger, gpu, member))
            continue;
        asked++;
        if (!process_is_exiting(&ledger->file->members[member].process))
            continue;
        for (int kind = 0; kind < KIND_COUNT; kind++)
            pages += (uint32_t)ledger->file->rows[gpu][member].cells[kind];
    }
    return pages * LEDGER_PAGE;
}
