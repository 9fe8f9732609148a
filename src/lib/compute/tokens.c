#include "lib/compute/tokens.h"

#include <stdlib.h>

#include "ledger/rate_limit.h"
#include "util/math.h"

#define WATCH_PERIOD (200 * MILLISECOND)
#define IDLE_AFTER (50 * MILLISECOND)
#define WHOLE_SLICE (20 * MILLISECOND)                 /* the time slice for a share of 100% */
#define SHARE_OF_EQUAL_SLICES (SHARE_WHOLE * 45 / 100) /* what each of two busy contexts gets */

const struct monitor_ops *_Atomic compute_monitor;

static struct tokens *_Atomic all_tokens;
static atomic_bool is_timing_required;

static const _Atomic uint32_t undecided = 1;
const _Atomic uint32_t *_Atomic compute_enabled_flag = &undecided;

void compute_set_monitor(const struct monitor_ops *monitor)
{
    compute_monitor = monitor;
    compute_enabled_flag = &undecided;
}

void compute_require_timing(bool is_required)
{
    is_timing_required = is_required;
    if (is_required)
        compute_enabled_flag = &undecided;
}

bool compute_is_on(void)
{
    if (compute_enabled_flag != &undecided)
        return compute_may_be_on();
    struct hierarchy *hierarchy = runtime_hierarchy();
    if (!hierarchy)
        return false;
    bool is_on = compute_monitor || is_timing_required;
    if (!is_on && hierarchy->depth == 1 && ledger_timing_flag(&hierarchy->levels[0]))
        compute_enabled_flag = ledger_timing_flag(&hierarchy->levels[0]);
    for (int level = 0; level < hierarchy->depth; level++)
        is_on |= ledger_is_timed(&hierarchy->levels[level]);
    return is_on;
}

static struct tokens *find(const struct gpu *gpu)
{
    struct tokens *tokens = all_tokens;
    while (tokens && tokens->account->gpu != gpu)
        tokens = tokens->next;
    return tokens;
}

bool compute_sees_neighbour(const struct gpu *gpu)
{
    const struct tokens *tokens = find(gpu);
    return tokens && rate_limit_has_neighbour(tokens->limits[0], clock_ns(CLOCK_MONOTONIC));
}

void compute_set_ceiling(const struct gpu *gpu, uint32_t share)
{
    struct tokens *tokens = find(gpu);
    if (!tokens)
        return;
    tokens->ceiling = share;
    tokens->may_have_ceiling = true;
}

int64_t compute_slice_for_share(const struct gpu *gpu)
{
    const struct tokens *tokens = find(gpu);
    return tokens ? tokens->wanted_slice : 0;
}

void compute_note_slice(const struct gpu *gpu, int64_t slice)
{
    struct tokens *tokens = find(gpu);
    if (tokens)
        tokens->slice = slice;
}

static struct tokens *find_or_add(const struct account *account)
{
    struct tokens *tokens = find(account->gpu);
    if (tokens || !(tokens = calloc(1, sizeof *tokens)))
        return tokens;
    tokens->account = account;
    for (int i = 0; i < account->depth; i++) {
        const struct level *level = &account->levels[i];
        tokens->limits[i] = rate_limit_of(level->ledger, level->gpu, level->slot->slot_index);
    }
    tokens->next = all_tokens;
    all_tokens = tokens;
    return tokens;
}

struct tokens *tokens_for(const uint8_t uuid[16])
{
    static atomic_bool has_warned;
    struct error error = {"out of memory"};
    const struct account *account = runtime_account_for_gpu(uuid, &error);
    runtime_lock();
    struct tokens *tokens = account ? find_or_add(account) : NULL;
    runtime_unlock();
    if (!tokens && !atomic_exchange(&has_warned, true))
        log_msg("warning: time on %s is neither measured nor limited: %s", uuid_text(uuid, 8).text,
                error.text);
    return tokens;
}

static uint32_t share_at(const struct tokens *tokens, int level)
{
    uint32_t share = ledger_compute_share(tokens->account->levels[level].ledger, &tokens->account->gpu->id);
    return share < SHARE_WHOLE ? share : 0;
}

bool tokens_have_share(const struct tokens *tokens)
{
    for (int level = 0; level < tokens->account->depth; level++)
        if (share_at(tokens, level))
            return true;
    return tokens->ceiling;
}

static bool may_burst(const struct tokens *tokens, int level)
{
    return ledger_option(tokens->account->levels[level].ledger, OPTION_COMPUTE_POLICY) == POLICY_BURST;
}

/* The share is 0 if this level does not limit anything at the moment. */
static struct rate_limit limit_at(const struct tokens *tokens, int level, int64_t now)
{
    struct rate_limit limit = tokens->limits[level];
    limit.share = share_at(tokens, level);
    const struct monitor_ops *monitor = compute_monitor;
    /* HAMi's monitor can lift only the share of HAMi's own quota. */
    if ((may_burst(tokens, level) && !rate_limit_has_neighbour(limit, now)) ||
        (monitor && tokens->account->levels[level].is_hami && !monitor->is_capping()))
        limit.share = 0;
    uint32_t ceiling = level == 0 ? tokens->ceiling : 0;
    if (ceiling && (!limit.share || ceiling < limit.share))
        limit.share = ceiling;
    return limit;
}

struct quantum tokens_book(struct tokens *tokens, int64_t now, int64_t cost)
{
    int64_t length = 0, start = now;
    for (int level = 0; level < tokens->account->depth; level++) {
        struct rate_limit limit = limit_at(tokens, level, now);
        int64_t wanted =
            limit.share ? rate_limit_quantum(limit, now, cost, tokens->contended_until > now) : 0;
        /* The innermost share sets the length, unless an outer quota's other processes take longer quanta. */
        if (!length || (wanted > length && wanted > RATE_PERIOD))
            length = wanted;
    }
    /* Other processes sleep through a long quantum even if it is refunded, so after a refund the next is
     * short. */
    if (length > QUANTUM_CONTENDED && atomic_exchange(&tokens->was_refunded, false))
        length = cost > QUANTUM_CONTENDED ? cost : QUANTUM_CONTENDED;
    for (int level = 0; length && level < tokens->account->depth; level++) {
        struct rate_limit limit = limit_at(tokens, level, now);
        int64_t booked = limit.share ? rate_limit_book(limit, now, length) : now;
        start = booked > start ? booked : start;
    }
    return (struct quantum){start, cost, length ? length - cost : RATE_PERIOD};
}

uint64_t tokens_shares_in_force(const struct tokens *tokens, int64_t now)
{
    uint64_t shares = 0;
    for (int level = 0; level < tokens->account->depth; level++)
        shares = shares * (SHARE_WHOLE + 1) + limit_at(tokens, level, now).share;
    return shares;
}

void tokens_note_wait(struct tokens *tokens, int64_t waited)
{
    for (int level = 0; waited > 0 && level < tokens->account->depth; level++)
        rate_limit_add_wait(tokens->limits[level], waited);
}

void tokens_begin_quantum(struct tokens *tokens, struct quantum quantum, int64_t now)
{
    tokens->quantum_start = quantum.start;
    tokens->last_launch = now;
    tokens_add(tokens, quantum.spare);
    tokens->unpublished += quantum.first + quantum.spare;
}

void tokens_correct(struct tokens *tokens, int64_t gpu_ns)
{
    int64_t now = clock_ns(CLOCK_MONOTONIC);
    /* The estimates were far too low, so the rest of the quantum would pay for too much work. */
    if (gpu_ns > RATE_PERIOD)
        gpu_ns -= tokens_take_all(tokens);
    tokens->unpublished += gpu_ns;
    for (int level = 0; level < tokens->account->depth; level++) {
        struct rate_limit limit = limit_at(tokens, level, now);
        if (limit.share)
            rate_limit_correct(limit, now, gpu_ns);
    }
}

void tokens_note_probe(struct tokens *tokens, bool was_present)
{
    tokens->probes++;
    tokens->absences += !was_present;
}

static int64_t balance(const struct tokens *tokens)
{
    return tokens->top - tokens->bottom;
}

/* Timing that only lib/priority requires comes and goes, so its sum would mislead. */
static bool is_counted(const struct tokens *tokens)
{
    bool is_wanted = compute_monitor || tokens->may_have_ceiling;
    for (int level = 0; level < tokens->account->depth; level++)
        is_wanted |= ledger_is_timed(tokens->account->levels[level].ledger);
    return is_wanted;
}

/* Adds spent time to the ledgers' counters. They never fall: an overestimate is deducted from later use. */
static void publish(struct tokens *tokens)
{
    int64_t used = tokens->unpublished;
    used -= balance(tokens);
    if (used <= 0)
        return;
    tokens->unpublished -= used;
    tokens->published += used;
    if (!is_counted(tokens))
        return;
    for (int level = 0; level < tokens->account->depth; level++)
        rate_limit_add_gpu_time(tokens->limits[level], used);
}

/* Time off the GPU that the quota's other processes do not account for went to a neighbour. */
static void watch_for_neighbours(struct tokens *tokens, int64_t now)
{
    unsigned probes = atomic_exchange(&tokens->probes, 0), absences = atomic_exchange(&tokens->absences, 0);
    bool is_contended = absences >= 2 && absences * 12 > probes;
    int64_t absent = (now - tokens->watch.start) / tokens->watch.ticks * absences;
    if (is_contended)
        tokens->contended_until = now + CONTENTION_TIMEOUT;
    for (int level = 0; level < tokens->account->depth; level++) {
        uint64_t all = rate_limit_gpu_time(tokens->limits[level]);
        double others =
            (double)(all - tokens->watch.all[level]) - (double)(tokens->published - tokens->watch.own);
        if (is_contended && (double)absent > 1.5 * others)
            rate_limit_note_neighbour(tokens->limits[level], now);
        tokens->watch.all[level] = all;
    }
    tokens->watch.own = tokens->published;
    tokens->watch.start = now;
    tokens->watch.ticks = 0;
}

/* Time slices are weights between contexts that all have work, so a quota's is divided among its workers. A
 * slice holds at least a whole quantum, whose timing then includes no neighbour. A small share that may
 * burst keeps the default, or it would run each quantum without noticing that the neighbour is still there.
 */
static int64_t choose_slice(const struct tokens *tokens, int64_t now)
{
    int64_t slice = INT64_MAX;
    if (tokens->rank.launched) /* NCCL's kernels would spin through a long slice */
        return 0;
    for (int level = 0; now < tokens->contended_until && level < tokens->account->depth; level++) {
        uint32_t share = limit_at(tokens, level, now).share;
        if (share && (share >= SHARE_OF_EQUAL_SLICES || !may_burst(tokens, level)))
            slice = min_i64(slice, WHOLE_SLICE * share / SHARE_WHOLE / (1 + tokens->other_workers[level]));
    }
    return slice == INT64_MAX ? 0 : max_i64(slice, QUANTUM_CONTENDED);
}

static void count_workers(struct tokens *tokens)
{
    uint64_t own = (uint64_t)(tokens->published - tokens->published_when_reported);
    for (int level = 0; level < tokens->account->depth; level++) {
        uint64_t all = rate_limit_gpu_time(tokens->limits[level]);
        uint64_t others = saturating_sub(all - tokens->all_when_reported[level], own);
        tokens->other_workers[level] =
            own && tokens->reported_at ? min_u64((others + own / 2) / own, LEDGER_SLOTS) : 0;
        tokens->all_when_reported[level] = all;
    }
}

static void report(struct tokens *tokens, int64_t now)
{
    const struct monitor_ops *monitor = compute_monitor;
    int64_t percent =
        100 * (tokens->published - tokens->published_when_reported) / (now - tokens->reported_at);
    if (monitor)
        monitor->report(&tokens->account->gpu->id, percent < 100 ? (unsigned)percent : 100);
    tokens->published_when_reported = tokens->published;
    tokens->reported_at = now;
}

void tokens_tick(int64_t now)
{
    for (struct tokens *tokens = all_tokens; tokens; tokens = tokens->next) {
        publish(tokens);
        /* A long quantum that is not being used is refunded, so that the quota's other processes can have it.
         */
        if (balance(tokens) > QUANTUM_CONTENDED && now - tokens->last_launch > IDLE_AFTER) {
            tokens_correct(tokens, -tokens_take_all(tokens));
            tokens->was_refunded = true;
        }
        tokens->watch.ticks++;
        if (now - tokens->watch.start >= WATCH_PERIOD) {
            watch_for_neighbours(tokens, now);
            tokens->wanted_slice = choose_slice(tokens, now);
        }
        if (now - tokens->reported_at >= SECOND) {
            count_workers(tokens);
            report(tokens, now);
        }
    }
}

void tokens_after_fork(void)
{
    all_tokens = NULL;
}
