#include "lib/compute/estimate.h"

#include <stdlib.h>

#define FIRST_GUESS (5 * MICROSECOND)
#define LOWEST_GUESS MICROSECOND

struct cost *cost_find(struct costs *costs, const void *code, uint64_t shape)
{
    uint64_t key =
        ((uintptr_t)code + shape * UINT64_C(0xC2B2AE3D27D4EB4F)) * UINT64_C(0x9E3779B97F4A7C15) | 1;
    struct cost *set = &costs->entries[key >> (64 - COST_BITS)], *cheapest = set;
    for (struct cost *cost = set; cost < set + COST_WAYS; cost++) {
        if (atomic_load_explicit(&cost->key, memory_order_relaxed) == key)
            return cost;
        if (cost->ns < cheapest->ns)
            cheapest = cost;
    }
    cheapest->state = COST_NEW;
    cheapest->ends_runs = 0;
    cheapest->ns = FIRST_GUESS;
    cheapest->key = key;
    return cheapest;
}

/* A kernel that runs alone and has clearly changed is believed at once. In a mixed batch nobody knows which
 * did. */
static double step_towards(double ratio, bool is_clear, bool is_noisy)
{
    if (is_clear && !is_noisy && (ratio > 2 || ratio < 0.5))
        return ratio;
    return 1 + ((ratio < 8 ? ratio : 8) - 1) * (is_noisy ? 0.1 : 0.25);
}

void costs_learn(const struct guess *guesses, unsigned count, int64_t measured, bool is_noisy)
{
    int64_t expected = 0;
    bool is_one_kernel = true;
    for (unsigned i = 0; i < count; i++) {
        expected += guesses[i].ns;
        is_one_kernel &= guesses[i].cost == guesses[0].cost;
    }
    if (expected <= 0)
        return;
    double ratio = (double)measured / (double)expected;
    double step = step_towards(ratio, is_one_kernel && llabs(measured - expected) > COST_SURPRISE, is_noisy);
    for (unsigned i = 0; i < (is_one_kernel ? 1 : count); i++) {
        struct cost *cost = guesses[i].cost;
        int state = cost->state;
        int64_t base = is_one_kernel ? expected / count : guesses[i].ns;
        int64_t ns = (int64_t)((double)base * (state < COST_KNOWN ? ratio : step));
        atomic_store_explicit(&cost->ns, ns > LOWEST_GUESS ? ns : LOWEST_GUESS, memory_order_relaxed);
        if (state < COST_KNOWN)
            cost->state = state == COST_MEASURED_ONCE ? COST_KNOWN : COST_MEASURED_ONCE;
    }
}
