/* An idle job is suspended after its idle time, or early if that lets a waiter have its room. */
#include <unistd.h>

#include "lib/suspend/private.h"
#include "util/hash.h"
#include "util/math.h"

#define RETRY_PERIOD (5 * SECOND) /* after a refusal */
#define FIRST_SWAP_TIME SECOND    /* assumed until there has been one */

enum {
    AWAKE_PER_SWAP = 3,
    LOOKING_TIME_DIVISOR = 200, /* looking for waiters takes at most this fraction of a core */
    LOOKS_WITH_ROOM_MAX = 10,
};

static void add_to_offer(struct offer *offer, const struct gpu_id *id, uint64_t used, uint64_t reserved)
{
    offer->host_bytes += used;
    if ((used || reserved) && offer->gpu_count < OFFER_GPUS_MAX) {
        offer->gpus[offer->gpu_count].id = *id;
        offer->gpus[offer->gpu_count++].bytes = max_u64(used, reserved);
    }
}

void idle_fill_offer(struct member *member, const struct ledger *ledger)
{
    struct offer *offer = &member->offer.contents;
    struct process_id self = process_self();
    *offer = (struct offer){.key = ledger ? ledger->identity : hash_bytes(&self, sizeof self)};
    member->gpu_count = memory_list_use(member->gpus);
    for (size_t i = 0; !ledger && i < member->gpu_count; i++)
        add_to_offer(offer, &member->gpus[i].gpu->id, member->gpus[i].bytes, 0);
    for (int entry = 0; ledger && entry < ledger_gpu_count(ledger); entry++) {
        struct gpu_id id;
        struct totals totals;
        if (ledger_gpu_id(ledger, entry, &id) && ledger_totals(ledger, entry, &totals))
            add_to_offer(offer, &id, totals.used, ledger_reserved(ledger, entry));
    }
}

static bool shares_limits(const struct member *member, const struct record *waiter)
{
    bool shares = waiter->owner == geteuid();
    for (int level = 0; level < member->hierarchy->depth; level++) {
        uint64_t identity = member->hierarchy->levels[level].identity;
        shares |= waiter->header.quota == identity || waiter->header.parent == identity;
    }
    return shares;
}

/* The first waiter for the GPU whom this job could be keeping from it, or NULL. */
static const struct record *first_waiter(const struct member *member, const struct record_list *records,
                                         const struct gpu_id *id)
{
    int64_t now = clock_host_ns();
    for (const struct record *record = records->items; record < records->items + records->count; record++) {
        const struct record_header *header = &record->header;
        const struct record_gpu *gpu = record_is_queued(header) ? record_gpu(record, id) : NULL;
        if (gpu && !record_is_stopped(header, now) &&
            header->scope == hierarchy_scope(member->hierarchy, 0) &&
            (member->is_alone || header->quota != member->hierarchy->levels->identity) &&
            (!(gpu->flags & RECORD_GPU_OWN_LIMIT) || shares_limits(member, record)))
            return header->state == RECORD_WAITING ? record : NULL;
    }
    return NULL;
}

/* The jobs that have been idle longest go first, and only if all the offers together would make the room. */
static bool is_needed_by(struct member *member, const struct record *waiter, const struct gpu_id *id,
                         uint64_t bytes)
{
    const struct record_gpu *gpu = record_gpu(waiter, id);
    if (gpu->flags & RECORD_GPU_OWN_LIMIT)
        return true;
    uint64_t room = member_room_on(member, id, 1);
    uint64_t wanted = gpu->flags & RECORD_GPU_EXCLUSIVE ? saturating_sub(id->size, GIB)
                                                        : saturating_sub(gpu->reserved, gpu->used);
    struct offer_totals others = offers_total(&member->offer.contents, id, runtime_node_dir());
    if (room + others.ahead < wanted)
        return room + others.all + bytes >= wanted;
    /* It seems to have the room and goes on waiting, so it lacks a little, or is held up by a common limit.
     */
    return !others.ahead && waiter->header.gpus_wanted == 1 &&
           ++member->looks_with_room > LOOKS_WITH_ROOM_MAX;
}

/* The offer is made one look before it is acted on, so that the others have made theirs. */
static bool is_awaited(struct member *member, int64_t idle_time)
{
    const struct offer *offer = &member->offer.contents;
    struct record_list records;
    bool has_waiter = false, is_needed = false, was_offered = member->offer.fd;
    int64_t idle_since = was_offered ? offer->idle_since : max_i64(clock_host_ns() - idle_time, 1);
    records_read(&records, runtime_node_dir());
    if (records.count && record_is_queued(&records.items->header)) {
        idle_fill_offer(member, member->is_alone ? NULL : member->hierarchy->levels);
        member->offer.contents.idle_since = idle_since;
        for (size_t i = 0; i < offer->gpu_count; i++) {
            const struct record *waiter = first_waiter(member, &records, &offer->gpus[i].id);
            has_waiter |= waiter != NULL;
            is_needed |= waiter && is_needed_by(member, waiter, &offer->gpus[i].id, offer->gpus[i].bytes);
        }
    }
    records_free(&records);
    if (has_waiter)
        offer_publish(&member->offer, runtime_node_dir());
    else
        idle_withdraw_offer(member);
    return is_needed && was_offered;
}

void idle_withdraw_offer(struct member *member)
{
    offer_withdraw(&member->offer, runtime_node_dir());
    member->looks_with_room = 0;
}

/* How long all that would be suspended together have been idle; 0 while they cannot be. */
static int64_t idle_time(const struct member *member, int64_t now)
{
    const struct ledger *ledger = member->hierarchy->levels;
    if (now - member->active_at < min_i64(IDLE_NOW, hierarchy_idle_suspend(member->hierarchy)) ||
        (member->refused_at && now - member->refused_at < RETRY_PERIOD))
        return 0;
    if (member->is_alone)
        return now - member->active_at;
    struct suspend_refusal refusal;
    struct members members;
    ledger_suspend_refusal(ledger, &refusal);
    int64_t real_now = clock_ns(CLOCK_REALTIME);
    if ((uint64_t)real_now - (uint64_t)refusal.at < RETRY_PERIOD)
        return 0;
    ledger_members(ledger, &members);
    if (members.in_state[MEMBER_WAITING] || members.in_state[MEMBER_RESTORING])
        return 0;
    return min_i64(now - member->active_at, max_i64(real_now - members.active_at, 0));
}

static bool has_been_awake_long_enough(const struct member *member, int64_t now)
{
    const struct ledger *ledger = member->hierarchy->levels;
    uint64_t swap_time =
        member->is_alone ? (uint64_t)member->swap_time
                         : max_u64(ledger_swaps(ledger, false).last_ns, ledger_swaps(ledger, true).last_ns);
    return (uint64_t)(now - member->awake_since) >=
           AWAKE_PER_SWAP * (swap_time ? swap_time : FIRST_SWAP_TIME);
}

bool idle_is_due(struct member *member)
{
    int64_t now = clock_ns(CLOCK_MONOTONIC), limit = hierarchy_idle_suspend(member->hierarchy);
    if (limit && now < member->look_due)
        return false;
    int64_t cpu_time = clock_ns(CLOCK_THREAD_CPUTIME_ID), idle = limit ? idle_time(member, now) : 0;
    bool is_due = idle && idle >= limit;
    if (!is_due && idle >= IDLE_NOW && has_been_awake_long_enough(member, now))
        is_due = is_awaited(member, idle);
    else
        idle_withdraw_offer(member);
    cpu_time = clock_ns(CLOCK_THREAD_CPUTIME_ID) - cpu_time;
    member->look_due = now + min_i64(max_i64(cpu_time * LOOKING_TIME_DIVISOR, IDLE_NOW / 2), SECOND / 2);
    return is_due && memory_list_use(member->gpus);
}
