#include "ledger/limits.h"

#include "ledger/internal.h"
#include "util/hash.h"
#include "util/math.h"

bool limits_have_memory(const struct limits *limits)
{
    return limits->memory || limits->gpu_limit_count;
}

bool limits_have_any(const struct limits *limits)
{
    bool any = limits_have_memory(limits) || limits->compute;
    for (int i = 0; i < INDEXED_SHARES_MAX; i++)
        any |= limits->compute_by_index[i] != 0;
    return any;
}

bool gpu_selector_matches(const struct gpu_selector *selector, const struct gpu_id *gpu)
{
    if (selector->digits == 0)
        return selector->index == gpu->index;
    for (unsigned i = 0; i < selector->digits && i < 32; i++)
        if ((selector->uuid[i / 2] ^ gpu->uuid[i / 2]) & (i % 2 ? 0x0F : 0xF0))
            return false;
    return true;
}

static uint32_t gpu_limit_count(const struct ledger_header *header)
{
    return min_u64(header->gpu_limit_count, GPU_LIMITS_MAX);
}

static uint64_t gpu_limit_key(const struct gpu_limit *entry)
{
    return hash_bytes(&entry->gpu, sizeof entry->gpu);
}

static struct ledger_gpu_limit *claim_gpu_limit(struct ledger_header *header, const struct gpu_limit *wanted)
{
    for (uint32_t i = 0; i < GPU_LIMITS_MAX; i++) {
        struct ledger_gpu_limit *entry = &header->gpu_limits[i];
        uint64_t seen = 0;
        if (atomic_compare_exchange_strong(&entry->key, &seen, gpu_limit_key(wanted)) ||
            seen == gpu_limit_key(wanted)) {
            if (!entry->amount)
                entry->gpu = wanted->gpu;
            atomic_raise(&header->gpu_limit_count, i + 1);
            return entry;
        }
    }
    return NULL;
}

static void clear_other_gpu_limits(struct ledger_header *header, const struct limits *limits)
{
    for (uint32_t i = 0; i < gpu_limit_count(header); i++) {
        bool kept = false;
        for (uint32_t j = 0; j < limits->gpu_limit_count; j++)
            kept |= header->gpu_limits[i].key == gpu_limit_key(&limits->gpu_limits[j]);
        if (!kept)
            header->gpu_limits[i].amount = 0;
    }
}

static bool overrides(enum limits_change change, uint64_t current, uint64_t given)
{
    return change == LIMITS_REPLACE || (given && (change == LIMITS_UPDATE || !current));
}

static bool change_memory(struct ledger_header *header, const struct limits *limits,
                          enum limits_change change)
{
    for (uint32_t i = 0; i < limits->gpu_limit_count; i++) {
        struct ledger_gpu_limit *entry = claim_gpu_limit(header, &limits->gpu_limits[i]);
        if (!entry)
            return false;
        if (overrides(change, entry->amount, limits->gpu_limits[i].amount))
            entry->amount = limits->gpu_limits[i].amount;
    }
    if (overrides(change, header->memory, limits->memory))
        header->memory = limits->memory;
    if (change == LIMITS_REPLACE || (change == LIMITS_UPDATE && limits->memory))
        clear_other_gpu_limits(header, limits);
    if (limits_have_memory(limits))
        header->memory_was_set = 1;
    return true;
}

static void change_compute(struct ledger_header *header, const struct limits *limits,
                           enum limits_change change)
{
    for (int i = 0; i < INDEXED_SHARES_MAX && (change != LIMITS_FILL || !header->compute); i++) {
        if (overrides(change, header->compute_by_index[i], limits->compute_by_index[i]) ||
            (change == LIMITS_UPDATE && limits->compute))
            header->compute_by_index[i] = limits->compute_by_index[i];
        if (limits->compute_by_index[i])
            header->is_timed = 1;
    }
    if (overrides(change, header->compute, limits->compute))
        header->compute = limits->compute;
    if (limits->compute || limits->options[OPTION_TIMING] == OPTION_ON)
        header->is_timed = 1;
}

uint32_t ledger_option(const struct ledger *ledger, enum quota_option option)
{
    return atomic_load_explicit(&ledger->file->header.options[option], memory_order_relaxed);
}

uint32_t ledger_compute_share(const struct ledger *ledger, const struct gpu_id *gpu)
{
    const struct ledger_header *header = &ledger->file->header;
    uint32_t share = (uint32_t)gpu->index < INDEXED_SHARES_MAX ? header->compute_by_index[gpu->index] : 0;
    return min_u64(share ? share : header->compute, SHARE_WHOLE);
}

bool ledger_change_limits(struct ledger *ledger, const struct limits *limits, enum limits_change change)
{
    struct ledger_header *header = &ledger->file->header;
    uint64_t hash = hash_bytes(limits, sizeof *limits);
    if (change == LIMITS_REPLACE && header->replaced_by == hash)
        return true;
    if (change == LIMITS_FORCE)
        change = LIMITS_REPLACE;

    bool may_change_memory = change != LIMITS_FILL || !header->memory_was_set;
    if (change != LIMITS_FILL || (may_change_memory && !header->compute && limits_have_any(limits))) {
        for (int i = 0; i < OPTIONS_MAX; i++)
            if (overrides(change, header->options[i], limits->options[i]))
                header->options[i] = limits->options[i];
        if (overrides(change, header->headroom, limits->headroom))
            header->headroom = limits->headroom;
    }
    uint32_t old_share = header->compute;
    change_compute(header, limits, change);
    bool has_room = !may_change_memory || change_memory(header, limits, change);
    for (int gpu = 0; gpu == 0 || gpu < ledger_gpu_count(ledger); gpu++) {
        gpu_entry(ledger, gpu)->limit_changes++;
        if (header->compute > old_share)
            gpu_entry(ledger, gpu)->paid_until = 0; /* it was computed with the old share */
    }
    if (has_room && change == LIMITS_REPLACE)
        header->replaced_by = hash;
    return has_room;
}

void ledger_read_limits(const struct ledger *ledger, struct limits *limits)
{
    const struct ledger_header *header = &ledger->file->header;
    *limits =
        (struct limits){.memory = header->memory, .headroom = header->headroom, .compute = header->compute};
    for (int i = 0; i < OPTIONS_MAX; i++)
        limits->options[i] = header->options[i];
    for (int i = 0; i < INDEXED_SHARES_MAX; i++)
        limits->compute_by_index[i] = header->compute_by_index[i];
    for (uint32_t i = 0; i < gpu_limit_count(header); i++) {
        uint64_t amount = header->gpu_limits[i].amount;
        if (amount)
            limits->gpu_limits[limits->gpu_limit_count++] =
                (struct gpu_limit){header->gpu_limits[i].gpu, amount};
    }
}

/* The most specific limit wins: the longest UUID, then an index, then the amount for every GPU. */
static uint64_t amount_for(const struct ledger_header *header, const struct gpu_id *gpu)
{
    uint64_t amount = header->memory;
    int64_t best_digits = -1;
    for (uint32_t i = 0; i < gpu_limit_count(header); i++) {
        const struct ledger_gpu_limit *entry = &header->gpu_limits[i];
        uint64_t own_amount = entry->amount;
        if (own_amount && entry->gpu.digits > best_digits && gpu_selector_matches(&entry->gpu, gpu)) {
            amount = own_amount;
            best_digits = entry->gpu.digits;
        }
    }
    return amount;
}

uint64_t ledger_limit(const struct ledger *ledger, const struct gpu_id *gpu, uint64_t parent_limit)
{
    const struct ledger_header *header = &ledger->file->header;
    uint64_t amount = amount_for(header, gpu);
    if (!amount || amount & LIMIT_NONE)
        return NO_LIMIT;
    if (amount & LIMIT_FRACTION)
        amount = parent_limit / MIB * min_u64(amount & ~LIMIT_FRACTION, LIMIT_WHOLE) / LIMIT_WHOLE * MIB;
    return (amount + min_u64(header->headroom, LIMIT_FRACTION)) & ~(LEDGER_PAGE - 1);
}
