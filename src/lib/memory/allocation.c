#include "lib/memory/allocation.h"

#include <stdlib.h>

#include "ledger/ledger.h"
#include "lib/memory/observers.h"
#include "lib/memory/oom.h"
#include "lib/memory/sharing.h"
#include "util/clock.h"

#define LONGEST_WAIT (40 * MILLISECOND) /* CUDA asks twice before it gives up */

struct allocation *allocation_new(struct account *account, struct gpu *gpu, enum kind kind)
{
    struct allocation *block = malloc(sizeof *block);
    if (block) {
        *block = (struct allocation){.references = 1, .account = account, .gpu = gpu, .kind = kind};
        account->references++;
    }
    return block;
}

static void settle_levels(const struct allocation *block, int depth, uint64_t promised, uint64_t taken)
{
    for (int level = 0; level < depth; level++)
        ledger_commit(&session.hierarchy.levels[level], block->gpu->numbers[level],
                      &block->account->slots[level], promised, block->kind, taken);
}

/* Sweeps and asks again. If an exiting process holds what is lacking, that is worth a short wait, for which
 * this unlocks. */
static enum charge_result promise_again(const struct allocation *block, int level, int fd, uint64_t bytes,
                                        uint64_t limit, struct totals *totals)
{
    struct ledger *ledger = &session.hierarchy.levels[level];
    const struct ledger_slot *slot = &block->account->slots[level];
    int gpu = block->gpu->numbers[level];
    bool may_wait = bytes <= limit && ledger_option(ledger, OPTION_MODE) != MODE_WARN;
    for (int64_t deadline = clock_ns(CLOCK_MONOTONIC) + LONGEST_WAIT;;) {
        uint64_t leaving = may_wait ? ledger_exiting_bytes(ledger, gpu, slot) : 0;
        gpu_reap(block->gpu, fd, REAP_NOW);
        enum charge_result verdict = ledger_try_charge(ledger, gpu, slot, bytes, limit, totals);
        if (verdict != CHARGE_REFUSED || !leaving ||
            totals->used + totals->pending + bytes > limit + leaving ||
            clock_ns(CLOCK_MONOTONIC) + MILLISECOND > deadline)
            return verdict;
        runtime_unlock();
        sleep_ns(MILLISECOND);
        runtime_lock();
    }
}

/* The dead are swept before anyone is refused, and before their memory could count towards a new peak. */
static enum charge_result promise_level(const struct allocation *block, int level, int fd, uint64_t bytes,
                                        uint64_t limit)
{
    struct ledger *ledger = &session.hierarchy.levels[level];
    const struct ledger_slot *slot = &block->account->slots[level];
    int gpu = block->gpu->numbers[level];
    struct totals totals;
    enum charge_result verdict = ledger_try_charge(ledger, gpu, slot, bytes, limit, &totals);
    if (verdict == CHARGE_REFUSED) {
        verdict = promise_again(block, level, fd, bytes, limit, &totals);
    } else if (totals.used + totals.pending + bytes > totals.peak && !ledger_has_one_holder(ledger, gpu)) {
        gpu_reap(block->gpu, fd, REAP_IF_CHEAP);
    }
    if (verdict != CHARGE_REFUSED)
        return verdict;
    bool only_warns = ledger_option(ledger, OPTION_MODE) == MODE_WARN;
    report_refusal(block, level, only_warns, bytes, limit, totals.used + totals.pending);
    return only_warns ? ledger_try_charge(ledger, gpu, slot, bytes, NO_LIMIT, &totals) : verdict;
}

static enum admission promise_more(struct allocation *block, int fd, uint64_t bytes)
{
    uint64_t level_limits[LEVELS_MAX];
    gpu_limits(block->gpu, level_limits);
    for (int level = 0; level < session.hierarchy.depth; level++) {
        enum charge_result verdict = promise_level(block, level, fd, bytes, level_limits[level]);
        if (verdict == CHARGE_GRANTED)
            continue;
        settle_levels(block, level, bytes, 0);
        if (verdict == CHARGE_REFUSED)
            return REFUSED;
        struct error error;
        fail(&error, "the counts in the ledger %s are damaged; stop its jobs and remove it",
             session.hierarchy.levels[level].path);
        return admit_uncounted(error.text);
    }
    block->promised += bytes;
    return ADMITTED;
}

enum admission allocation_charge(struct allocation **block, struct account *account, struct gpu *gpu, int fd,
                                 enum kind kind, uint64_t bytes)
{
    struct error error;
    if (!account_prepare(account, gpu, fd, &error))
        return admit_uncounted(error.text);
    *block = allocation_new(account, gpu, kind);
    if (!*block)
        return admit_uncounted("no memory for the table of allocations");
    enum admission admission = promise_more(*block, fd, bytes);
    if (admission != ADMITTED)
        allocation_release(*block, fd);
    return admission;
}

bool allocation_commit(struct allocation *block, int fd, uint64_t bytes)
{
    if (bytes > block->promised && promise_more(block, fd, bytes - block->promised) == REFUSED)
        return false;
    settle_levels(block, session.hierarchy.depth, block->promised, bytes);
    block->promised = 0;
    block->bytes = bytes;
    observers_tell(block, true);
    for (int level = 0; level < session.hierarchy.depth; level++)
        if (block->account->last_failures[level])
            ledger_note_grant(&session.hierarchy.levels[level], block->account->last_failures[level], bytes);
    return true;
}

static void refund(const struct allocation *block, int fd)
{
    struct account *writer = account_writer(block->account, block->gpu, fd);
    if (!writer)
        return;
    for (int level = 0; level < session.hierarchy.depth; level++) {
        if (block->shared_levels >> level & 1)
            sharing_let_go(block, level, writer, fd);
        else
            ledger_refund(&session.hierarchy.levels[level], block->gpu->numbers[level], &writer->slots[level],
                          &block->account->slots[level], block->kind, block->bytes);
    }
    observers_tell(block, false);
    account_release(writer, fd);
}

void allocation_release(struct allocation *block, int fd)
{
    if (--block->references > 0)
        return;
    if (block->promised)
        settle_levels(block, session.hierarchy.depth, block->promised, 0);
    if (block->bytes)
        refund(block, fd);
    if (block->tag)
        sharing_forget(block);
    account_release(block->account, fd);
    free(block);
}
