/* A ring of the last few failed requests.
 *
 * No writer may wait for another, so a slow one can be overtaken by the next user of its entry. A record is
 * therefore prepared in private and copied in quickly, and a checksum lets readers drop one that got mixed.
 * Release 0.1 leaves the checksum 0. */
#include <stdlib.h>
#include <string.h>

#include "ledger/internal.h"
#include "util/clock.h"
#include "util/hash.h"
#include "util/math.h"

static void add_holder(const struct ledger *ledger, struct ledger_failure *failure, uint32_t *count, int gpu,
                       uint32_t slot_index, const uint32_t pages[KIND_COUNT])
{
    if ((*count)++ >= LEDGER_FAILURE_HOLDERS)
        return;
    struct failure_holder holder = {.rank = -1, .local_rank = -1, .gpu = gpu, .slot_index = slot_index};
    memcpy(holder.pages, pages, sizeof holder.pages);
    if (slot_index < LEDGER_SLOTS) {
        const struct slot_record *entry = &ledger->file->slots[slot_index];
        holder.process = entry->process;
        holder.rank = entry->rank;
        holder.local_rank = entry->local_rank;
        memcpy(holder.command, entry->command, sizeof holder.command - 1);
    }
    failure->holders[*count - 1] = holder;
}

static uint32_t add_holders(const struct ledger *ledger, struct ledger_failure *failure,
                            const struct failure_facts *facts)
{
    struct holdings *holdings = malloc(sizeof *holdings);
    uint32_t count = 0;
    for (int step = 0, gpu_count = ledger_gpu_count(ledger); holdings && step < gpu_count; step++) {
        int gpu = (int)(facts->gpu + step) % gpu_count;
        if (!gpu_entry(ledger, gpu)->has_rows)
            continue;
        ledger_holdings(ledger, gpu, holdings);
        if (step == 0)
            add_holder(ledger, failure, &count, gpu, facts->slot_index, holdings->pages[facts->slot_index]);
        for (uint32_t slot_index = 0; slot_index <= LEDGER_SLOTS; slot_index++)
            if (holdings_bytes(holdings->pages[slot_index]) && (step > 0 || slot_index != facts->slot_index))
                add_holder(ledger, failure, &count, gpu, slot_index, holdings->pages[slot_index]);
    }
    free(holdings);
    return count;
}

static void count_failure(struct ledger *ledger, const struct failure_facts *facts)
{
    struct ledger_gpu *gpu = gpu_entry(ledger, facts->gpu);
    if (facts->cause == CAUSE_OVERRUN) {
        gpu->overruns++;
    } else if (facts->cause == CAUSE_CARD_FULL || facts->cause == CAUSE_DRIVER_LIMIT) {
        gpu->driver_failures++;
    } else {
        gpu->refusals++;
        gpu_rows(ledger, facts->gpu)[facts->slot_index].refusals++;
    }
}

uint64_t failure_checksum(const struct ledger_failure *failure)
{
    uint64_t parts[] = {
        failure->number, hash_bytes(&failure->facts, offsetof(struct failure_facts, checksum)),
        hash_bytes(failure->holders, failure->facts.holder_count * sizeof failure->holders[0])};
    return hash_bytes(parts, sizeof parts);
}

uint64_t failure_details_checksum(const struct ledger_failure *failure)
{
    return (hash_bytes(&failure->details, sizeof failure->details) + failure->number) | 1;
}

/* A process has a slot for each of its driver clients, and readers merge their flags. */
static void change_process_flags(struct ledger *ledger, const struct process_id *process, uint32_t cleared,
                                 uint32_t set)
{
    for (uint32_t i = 0; i < ledger_slot_count(ledger); i++)
        if (same_process(&ledger->file->slots[i].process, process)) {
            ledger->file->slots[i].flags &= ~cleared;
            ledger->file->slots[i].flags |= set;
        }
}

uint64_t ledger_record_failure(struct ledger *ledger, const struct failure_facts *facts,
                               const struct failure_details *details)
{
    count_failure(ledger, facts);
    if (facts->cause != CAUSE_OVERRUN) {
        struct slot_record *slot = &ledger->file->slots[facts->slot_index];
        change_process_flags(ledger, &slot->process, SLOT_WORKED_ON, 0);
        slot->flags |= SLOT_HAS_FAILED;
    }
    struct ledger_failure *fresh = malloc(sizeof *fresh);
    if (!fresh)
        return 0;
    uint32_t count = add_holders(ledger, fresh, facts);
    fresh->facts = *facts;
    fresh->facts.at = clock_ns(CLOCK_REALTIME);
    fresh->facts.holder_count = min_u64(count, details ? HOLDERS_BEFORE_DETAILS : LEDGER_FAILURE_HOLDERS);
    fresh->facts.holders_left_out = count - fresh->facts.holder_count;
    uint64_t number = atomic_fetch_add(&ledger->file->header.failure_count, 1) + 1;
    fresh->number = number;
    fresh->facts.checksum = failure_checksum(fresh);
    if (details) {
        fresh->details = *details;
        fresh->facts.details_checksum = failure_details_checksum(fresh);
    }

    struct ledger_failure *entry = &ledger->file->failures[number % LEDGER_FAILURES];
    entry->number = 0;
    entry->granted_after = 0;
    entry->facts = fresh->facts;
    memcpy(entry->holders, fresh->holders, fresh->facts.holder_count * sizeof fresh->holders[0]);
    if (details)
        entry->details = *details;
    entry->number = number;
    free(fresh);
    return number;
}

void ledger_add_process_flags(struct ledger *ledger, const struct process_id *process, uint32_t flags)
{
    change_process_flags(ledger, process, 0, flags);
}

void ledger_note_grant(struct ledger *ledger, uint64_t failure_number, uint64_t bytes)
{
    struct ledger_failure *failure = &ledger->file->failures[failure_number % LEDGER_FAILURES];
    if (failure->number == failure_number && failure->granted_after < bytes)
        failure->granted_after = bytes;
}
