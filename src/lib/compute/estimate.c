#include "lib/compute/estimate.h"

#include <stdlib.h>

#define ESTIMATE_INITIAL (5 * MICROSECOND)
#define ESTIMATE_MIN MICROSECOND

struct estimate *estimate_find(struct estimate_table *estimates, const void *code, uint64_t shape)
{
    uint64_t key =
        ((uintptr_t)code + shape * UINT64_C(0xC2B2AE3D27D4EB4F)) * UINT64_C(0x9E3779B97F4A7C15) | 1;
    struct estimate *set = &estimates->entries[key >> (64 - ESTIMATE_BITS)], *cheapest = set;
    for (struct estimate *estimate = set; estimate < set + ESTIMATE_WAYS; estimate++) {
        if (atomic_load_explicit(&estimate->key, memory_order_relaxed) == key)
            return estimate;
        if (estimate->ns < cheapest->ns)
            cheapest = estimate;
    }
    cheapest->state = ESTIMATE_NEW;
    cheapest->ends_runs = 0;
    cheapest->ns = ESTIMATE_INITIAL;
    cheapest->key = key;
    return cheapest;
}

/* Returns the factor for the estimates. A large change in a batch of one kernel is adopted at once. In a
 * mixed batch it is not known which kernel changed. */
static double update_factor(double ratio, bool is_conclusive, bool is_noisy)
{
    if (is_conclusive && !is_noisy && (ratio > 2 || ratio < 0.5))
        return ratio;
    return 1 + ((ratio < 8 ? ratio : 8) - 1) * (is_noisy ? 0.1 : 0.25);
}

void estimates_update(const struct launch *launches, unsigned count, int64_t measured, bool is_noisy)
{
    int64_t expected = 0;
    bool is_one_kernel = true;
    for (unsigned i = 0; i < count; i++) {
        expected += launches[i].ns;
        is_one_kernel &= launches[i].estimate == launches[0].estimate;
    }
    if (expected <= 0)
        return;
    double ratio = (double)measured / (double)expected;
    double factor =
        update_factor(ratio, is_one_kernel && llabs(measured - expected) > ESTIMATE_TOLERANCE, is_noisy);
    for (unsigned i = 0; i < (is_one_kernel ? 1 : count); i++) {
        struct estimate *estimate = launches[i].estimate;
        int state = estimate->state;
        int64_t base = is_one_kernel ? expected / count : launches[i].ns;
        int64_t ns = (int64_t)((double)base * (state < ESTIMATE_KNOWN ? ratio : factor));
        atomic_store_explicit(&estimate->ns, ns > ESTIMATE_MIN ? ns : ESTIMATE_MIN, memory_order_relaxed);
        if (state < ESTIMATE_KNOWN)
            estimate->state = state == ESTIMATE_MEASURED_ONCE ? ESTIMATE_KNOWN : ESTIMATE_MEASURED_ONCE;
    }
}
