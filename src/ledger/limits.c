/* Limits as values: comparing them, and finding the one for a GPU. stored_limits.c keeps them in a ledger. */
#include "ledger/limits.h"

#include <string.h>

#include "ledger/internal.h"
#include "util/math.h"

bool limits_have_memory(const struct limits *limits)
{
    return limits->memory || limits->gpu_limit_count;
}

bool limits_restrict_memory(const struct limits *limits)
{
    return limits_have_memory(limits) || limits->total || limits->allowed.is_given;
}

bool limits_have_any(const struct limits *limits)
{
    bool any = limits_restrict_memory(limits) || limits->compute || limits->idle_suspend;
    for (int i = 0; i < INDEXED_SHARES_MAX; i++)
        any |= limits->compute_by_index[i] != 0;
    return any;
}

void limits_copy_memory(struct limits *to, const struct limits *from)
{
    to->memory = from->memory;
    to->gpu_limit_count = from->gpu_limit_count;
    memcpy(to->gpu_limits, from->gpu_limits, sizeof to->gpu_limits);
}

void limits_copy_compute(struct limits *to, const struct limits *from)
{
    to->compute = from->compute;
    memcpy(to->compute_by_index, from->compute_by_index, sizeof to->compute_by_index);
}

uint32_t priority_lower(uint32_t one, uint32_t other)
{
    one = one < PRIORITY_NONE ? one : 0;
    return other && other < (one ? one : PRIORITY_NONE) ? other : one;
}

enum priority priority_or_normal(uint32_t stored)
{
    return stored && stored < PRIORITY_NONE ? stored : PRIORITY_NORMAL;
}

int priority_number(uint32_t stored)
{
    return (int)priority_or_normal(stored) - PRIORITY_NORMAL;
}

bool limits_give_reserve(const struct limits *limits)
{
    return limits->reserve.amount || limits->reserve.gpu_count;
}

struct limits reserve_as_limits(const struct reserve *reserve)
{
    struct limits limits = {.memory = reserve->amount, .gpu_limit_count = reserve->gpu_count};
    memcpy(limits.gpu_limits, reserve->gpus, sizeof limits.gpu_limits);
    return limits;
}

void reserve_from_limits(struct reserve *reserve, const struct limits *limits)
{
    reserve->amount = limits->memory;
    reserve->gpu_count = limits->gpu_limit_count;
    memcpy(reserve->gpus, limits->gpu_limits, sizeof reserve->gpus);
}

uint64_t amount_bytes(uint64_t amount, uint64_t whole)
{
    if (amount & LIMIT_NONE)
        return 0;
    if (amount & LIMIT_FRACTION)
        return whole / MIB * min_u64(amount & ~LIMIT_FRACTION, LIMIT_WHOLE) / LIMIT_WHOLE * MIB;
    return amount;
}

uint64_t limits_find_gpu(const struct limits *limits, const struct gpu_selector *selector)
{
    for (uint32_t i = 0; i < limits->gpu_limit_count; i++)
        if (memcmp(&limits->gpu_limits[i].gpu, selector, sizeof *selector) == 0)
            return limits->gpu_limits[i].amount;
    return 0;
}

bool gpu_selector_matches(const struct gpu_selector *selector, const struct gpu_id *gpu)
{
    if (selector->digits == 0)
        return selector->index == gpu->index;
    for (unsigned i = 0; i < selector->digits && i < 32; i++)
        if ((selector->uuid[i / 2] ^ gpu->uuid[i / 2]) & (i % 2 ? 0x0F : 0xF0))
            return false;
    return !selector->index || (uint32_t)selector->index == gpu->instance;
}

bool gpu_is_allowed(const struct allowed_gpus *allowed, const struct gpu_id *gpu)
{
    if (!allowed->is_given)
        return true;
    for (uint32_t i = 0, count = min_u64(allowed->count, GPU_LIMITS_MAX); i < count; i++)
        if (gpu_selector_matches(&allowed->gpus[i], gpu))
            return true;
    return false;
}

void best_match_consider(struct best_match *best, const struct gpu_selector *selector, uint64_t amount,
                         const struct gpu_id *gpu)
{
    int64_t rank = (int64_t)selector->digits + (selector->digits && selector->index ? 32 : 0);
    if (amount && rank > best->rank && gpu_selector_matches(selector, gpu))
        *best = (struct best_match){amount, rank};
}

uint64_t limits_value_on(const struct limits *limits, const struct gpu_id *gpu)
{
    struct best_match best = {limits->memory, -1};
    for (uint32_t i = 0; i < limits->gpu_limit_count; i++)
        best_match_consider(&best, &limits->gpu_limits[i].gpu, limits->gpu_limits[i].amount, gpu);
    return best.amount & LIMIT_NONE ? 0 : best.amount;
}

static bool memory_is_within(const struct limits *inner, const struct limits *outer,
                             const struct gpu_selector *selector)
{
    struct gpu_id gpu = {.instance = selector->digits ? (uint32_t)selector->index : 0,
                         .index = selector->digits ? -1 : selector->index};
    memcpy(gpu.uuid, selector->uuid, sizeof gpu.uuid);
    uint64_t value = limits_value_on(inner, &gpu), bound = limits_value_on(outer, &gpu);
    return !bound || (value && value <= bound && !((value ^ bound) & LIMIT_FRACTION) &&
                      inner->headroom <= outer->headroom);
}

static uint32_t share_at(const struct limits *limits, int index)
{
    uint32_t share =
        index >= 0 && limits->compute_by_index[index] ? limits->compute_by_index[index] : limits->compute;
    return share ? share : SHARE_WHOLE;
}

static uint64_t idle_time(const struct limits *limits)
{
    return limits->idle_suspend ? limits->idle_suspend : LIMIT_NONE;
}

bool limits_are_within(const struct limits *inner, const struct limits *outer)
{
    bool is_within = memory_is_within(inner, outer, &(struct gpu_selector){.index = -1});
    for (uint32_t i = 0; i < inner->gpu_limit_count; i++)
        is_within &= memory_is_within(inner, outer, &inner->gpu_limits[i].gpu);
    for (uint32_t i = 0; i < outer->gpu_limit_count; i++)
        is_within &= memory_is_within(inner, outer, &outer->gpu_limits[i].gpu);
    for (int index = -1; index < INDEXED_SHARES_MAX; index++)
        is_within &= share_at(inner, index) <= share_at(outer, index);
    is_within &= priority_or_normal(inner->options[OPTION_PRIORITY]) <=
                 priority_or_normal(outer->options[OPTION_PRIORITY]);
    is_within &= idle_time(inner) <= idle_time(outer);
    /* Each option before OPTION_TIMING has the looser word as its second. */
    for (int option = 0; option < OPTION_TIMING && limits_have_any(outer); option++)
        is_within &= inner->options[option] != 2 || outer->options[option] == 2;
    return is_within;
}
