#include "ledger/shared_mem.h"

#include <fcntl.h>

#include "ledger/charge.h"
#include "ledger/txn.h"
#include "util/file.h"
#include "util/math.h"

enum {
    WAY_BITS = 12,
    WAYS = 1 << WAY_BITS,
    LEDGER_ID_BITS = 17
};

static uint32_t tag_of(uint64_t state)
{
    return state >> 32;
}

static uint64_t next_state(uint32_t tag, uint64_t state)
{
    return (uint64_t)tag << 32 | (uint32_t)(state + 1);
}

/* The ledger's id is part of it, so that another quota's hold on the memory does not keep ours charged. */
static uint64_t first_anchor(const struct ledger *ledger, uint32_t tag)
{
    uint64_t ledger_bits = ledger->file->header.id % (1 << LEDGER_ID_BITS);
    return UINT64_C(1) << 62 | (ledger_bits << 32 | tag) << WAY_BITS;
}

void share_anchor(const struct ledger *ledger, int fd, uint32_t tag, uint32_t way, bool held)
{
    /* Ways beyond the range share its last lock, which then stays until the descriptor is closed. */
    if (held || way < WAYS - 1)
        file_lock_byte(fd, held ? F_RDLCK : F_UNLCK, first_anchor(ledger, tag) + min_u64(way, WAYS - 1));
}

bool share_is_anchored(const struct ledger *ledger, const struct witness *witness, uint64_t state)
{
    return file_range_is_locked(witness->fd, first_anchor(ledger, tag_of(state)), WAYS);
}

static uint32_t holder_of(const struct seat *seat)
{
    return (seat->member + 1) << 16 | (uint16_t)seat->generation;
}

uint32_t share_holder_member(const struct ledger *ledger, uint32_t holder)
{
    uint32_t member = (holder >> 16) - 1;
    bool current =
        member < LEDGER_MEMBERS && (uint16_t)ledger->file->members[member].generation == (uint16_t)holder;
    return current ? member : LEDGER_MEMBERS;
}

uint32_t share_first_holder(const struct ledger *ledger, int gpu, uint32_t share)
{
    uint32_t member = LEDGER_MEMBERS;
    for (int i = 0; i < LEDGER_SHARE_HOLDERS && member == LEDGER_MEMBERS; i++)
        member = share_holder_member(ledger, ledger->file->shares[gpu][share].holders[i]);
    return member;
}

static void swap_holder(struct ledger_share *entry, uint32_t from, uint32_t to)
{
    for (int i = 0; i < LEDGER_SHARE_HOLDERS; i++) {
        uint32_t seen = from;
        if (atomic_compare_exchange_strong(&entry->holders[i], &seen, to))
            return;
    }
}

/* Racing importers may each make an entry for one tag, but only one of them is ever charged. */
static int find_charged(const struct ledger *ledger, int gpu, uint32_t tag)
{
    uint32_t count = ledger_share_count(ledger, gpu);
    for (uint32_t share = 0; share < count; share++) {
        const struct ledger_share *entry = &ledger->file->shares[gpu][share];
        if (tag_of(entry->state) == tag && (uint32_t)entry->cell)
            return (int)share;
    }
    return -1;
}

int share_find_gpu(const struct ledger *ledger, uint32_t tag)
{
    struct count count;
    for (int gpu = 0; gpu < LEDGER_GPUS; gpu++)
        if (ledger_share_count(ledger, gpu) && count_begin(&count, ledger, gpu) &&
            find_charged(ledger, gpu, tag) >= 0)
            return gpu;
    return -1;
}

static int claim_entry(struct ledger *ledger, int gpu, uint32_t tag, uint64_t node)
{
    for (uint32_t share = 0; share < LEDGER_SHARES; share++) {
        struct ledger_share *entry = &ledger->file->shares[gpu][share];
        uint64_t seen = entry->state;
        if (tag_of(seen))
            continue;
        atomic_raise(&ledger->file->gpus[gpu].share_count, share + 1);
        if (atomic_compare_exchange_strong(&entry->state, &seen, next_state(tag, seen))) {
            entry->node = node;
            return (int)share;
        }
    }
    return -1;
}

/* A new generation voids the verdict of any sweep that saw the share without this holder. */
static bool renew(struct ledger_share *entry, uint32_t tag)
{
    uint64_t seen = entry->state;
    do {
        if (tag_of(seen) != tag)
            return false;
    } while (!atomic_compare_exchange_weak(&entry->state, &seen, next_state(tag, seen)));
    return true;
}

/* Commits even if the share is charged already, which defeats a sweep that is about to commit. */
static bool charge_entry(struct ledger *ledger, int gpu, const struct seat *seat, uint32_t share,
                         const struct share_claim *claim)
{
    struct count count;
    do {
        if (!count_begin(&count, ledger, gpu))
            return true; /* the next promise reports the damage */
        int charged = find_charged(ledger, gpu, claim->tag);
        if (charged >= 0 && charged != (int)share)
            return false;
        if (claim->from_kind >= 0) {
            uint16_t own = member_cell(seat->member, claim->from_kind);
            count_set(&count, own, subtract_to_zero(count_get(&count, own), ledger_pages(claim->bytes)));
        }
        if (charged < 0)
            count_set(&count, share_cell(share), ledger_pages(claim->bytes));
    } while (!count_commit(&count, seat->member));
    return true;
}

bool share_hold(struct ledger *ledger, int gpu, const struct seat *seat, const struct witness *witness,
                const struct share_claim *claim)
{
    share_anchor(ledger, witness->fd, claim->tag, seat->member, true);
    for (;;) {
        int share = find_charged(ledger, gpu, claim->tag);
        if (share < 0)
            share = claim_entry(ledger, gpu, claim->tag, witness->node);
        if (share < 0)
            break;
        struct ledger_share *entry = &ledger->file->shares[gpu][share];
        swap_holder(entry, 0, holder_of(seat));
        if (renew(entry, claim->tag) && charge_entry(ledger, gpu, seat, share, claim))
            return true;
        swap_holder(entry, holder_of(seat), 0);
    }
    share_anchor(ledger, witness->fd, claim->tag, seat->member, false);
    return false;
}

void share_end(struct ledger *ledger, int gpu, uint32_t writer, uint32_t share, uint64_t state)
{
    struct ledger_share *entry = &ledger->file->shares[gpu][share];
    struct count count;
    do {
        if (!count_begin(&count, ledger, gpu) || entry->state != state)
            return;
        count_set(&count, share_cell(share), 0);
    } while (!count_commit(&count, writer));
    /* The cell must read 0 before the entry is anyone else's. */
    if (count_begin(&count, ledger, gpu))
        atomic_compare_exchange_strong(&entry->state, &state, next_state(0, state));
}

void share_release(struct ledger *ledger, int gpu, const struct seat *writer, const struct seat *holder,
                   const struct witness *witness, uint32_t tag)
{
    share_anchor(ledger, witness->fd, tag, holder->member, false);
    uint32_t count = ledger_share_count(ledger, gpu);
    for (uint32_t share = 0; share < count; share++) {
        struct ledger_share *entry = &ledger->file->shares[gpu][share];
        uint64_t state = entry->state;
        if (tag_of(state) != tag)
            continue;
        swap_holder(entry, holder_of(holder), 0);
        if (share_first_holder(ledger, gpu, share) == LEDGER_MEMBERS && entry->node == witness->node &&
            !share_is_anchored(ledger, witness, state))
            share_end(ledger, gpu, writer->member, share, state);
    }
}
