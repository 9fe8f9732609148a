#include "ledger/rate_limit.h"

#include "ledger/internal.h"
#include "util/math.h"

/* No timestamp is stored further ahead than this. */
#define LEAD_MAX (2 * RATE_WAIT_MAX)

/* In a multi-user ledger, a word is read and written by two system calls (see multi_user.c). An update that
 * another process makes between them is lost. */
static int64_t load(struct rate_limit limit, const void *word)
{
    int64_t value = 0;
    if (!limit.is_multi_user)
        return *(const _Atomic int64_t *)word;
    copy_without_fault(&value, word, sizeof value);
    return value;
}

static void store(struct rate_limit limit, void *word, int64_t value)
{
    if (limit.is_multi_user)
        copy_without_fault(word, &value, sizeof value);
    else
        *(_Atomic int64_t *)word = value;
}

static bool exchange(struct rate_limit limit, _Atomic int64_t *word, int64_t *seen, int64_t value)
{
    if (!limit.is_multi_user)
        return atomic_compare_exchange_weak(word, seen, value);
    store(limit, word, value);
    return true;
}

static void add(struct rate_limit limit, _Atomic uint64_t *word, uint64_t amount)
{
    if (limit.is_multi_user)
        store(limit, word, (int64_t)((uint64_t)load(limit, word) + amount));
    else
        *word += amount;
}

struct rate_limit rate_limit_of(const struct ledger *ledger, int gpu, uint32_t slot_index)
{
    return (struct rate_limit){
        gpu_entry(ledger, gpu), 0, slot_index, &gpu_rows(ledger, gpu)[slot_index], clock_namespace_offset(),
        ledger->is_multi_user};
}

void rate_limit_add_wait(struct rate_limit limit, int64_t wait_ns)
{
    add(limit, &limit.gpu->wait_ns, wait_ns);
    add(limit, &limit.row->wait_ns, wait_ns);
}

void rate_limit_add_gpu_time(struct rate_limit limit, int64_t gpu_ns)
{
    add(limit, &limit.gpu->gpu_ns, gpu_ns);
    add(limit, &limit.row->gpu_ns, gpu_ns);
}

uint64_t rate_limit_gpu_time(struct rate_limit limit)
{
    return load(limit, &limit.gpu->gpu_ns);
}

void rate_limit_note_neighbour(struct rate_limit limit, int64_t now)
{
    store(limit, &limit.gpu->capped_until, now - limit.clock_offset + CONTENTION_TIMEOUT);
}

/* A timestamp that is too far ahead to come from our clock is taken as long past. It was written on another
 * boot, or by an older library in another time namespace. The margin allows for a stale `now`. */
static int64_t unless_foreign(int64_t timestamp, int64_t now, int64_t lead_max)
{
    return timestamp > now + lead_max + lead_max / 2 ? INT64_MIN : timestamp;
}

bool rate_limit_has_neighbour(struct rate_limit limit, int64_t now)
{
    now -= limit.clock_offset;
    return unless_foreign(load(limit, &limit.gpu->capped_until), now, CONTENTION_TIMEOUT) >= now;
}

static int64_t clamp(int64_t value, int64_t lowest, int64_t highest)
{
    return value < lowest ? lowest : value > highest ? highest : value;
}

static int64_t price(struct rate_limit limit, int64_t gpu_ns)
{
    return clamp(gpu_ns, -RATE_WAIT_MAX, RATE_WAIT_MAX) * SHARE_WHOLE / limit.share;
}

int64_t rate_limit_quantum(struct rate_limit limit, int64_t now, int64_t cost, bool is_contended)
{
    struct ledger_gpu *gpu = limit.gpu;
    now -= limit.clock_offset;
    int64_t quantum = is_contended ? QUANTUM_CONTENDED
                                   : clamp(RATE_PERIOD * limit.share / SHARE_WHOLE, QUANTUM_MIN, RATE_PERIOD);
    /* Processes are served in order, so one with short kernels would starve unless it books as much as the
     * one with the longest. */
    int64_t longest = unless_foreign(load(limit, &gpu->longest_until), now, LEAD_MAX) > now
                          ? clamp(load(limit, &gpu->longest_cost), 0, SECOND)
                          : 0;
    if (cost > quantum &&
        (cost >= longest || (uint32_t)load(limit, &gpu->longest_slot) == limit.slot_index)) {
        store(limit, &gpu->longest_cost, cost);
        store(limit, &gpu->longest_slot, limit.slot_index);
        int64_t start =
            clamp(unless_foreign(load(limit, &gpu->paid_until), now, LEAD_MAX), now, now + RATE_WAIT_MAX);
        store(limit, &gpu->longest_until, min_i64(start + 2 * price(limit, cost), now + LEAD_MAX));
    } else if ((uint32_t)load(limit, &gpu->longest_slot) != limit.slot_index && longest > quantum) {
        quantum = longest;
    }
    return cost > quantum ? cost : quantum;
}

int64_t rate_limit_book(struct rate_limit limit, int64_t now, int64_t gpu_ns)
{
    now -= limit.clock_offset;
    int64_t seen = load(limit, &limit.gpu->paid_until), start, paid;
    do {
        start = clamp(unless_foreign(seen, now, LEAD_MAX), now - RATE_CREDIT_MAX, now + RATE_WAIT_MAX);
        paid = min_i64(start + price(limit, gpu_ns), now + LEAD_MAX);
    } while (!exchange(limit, &limit.gpu->paid_until, &seen, paid));
    return start + limit.clock_offset;
}

void rate_limit_correct(struct rate_limit limit, int64_t now, int64_t gpu_ns)
{
    now -= limit.clock_offset;
    /* The work began that much earlier, and has earned its share of the time since. */
    int64_t earliest = now - RATE_CREDIT_MAX - clamp(gpu_ns, 0, RATE_WAIT_MAX), latest = now + RATE_WAIT_MAX;
    int64_t seen = load(limit, &limit.gpu->paid_until), paid;
    do
        paid = clamp(unless_foreign(seen, now, LEAD_MAX), earliest, latest) + price(limit, gpu_ns);
    while (!exchange(limit, &limit.gpu->paid_until, &seen, clamp(paid, earliest, latest)));
}
