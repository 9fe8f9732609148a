/* Arithmetic that must not wrap, and the units in use. */
#pragma once
#include <stdatomic.h>
#include <stdint.h>

#define KIB (UINT64_C(1) << 10)
#define MIB (UINT64_C(1) << 20)
#define GIB (UINT64_C(1) << 30)

static inline uint64_t min_u64(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

static inline uint64_t max_u64(uint64_t a, uint64_t b)
{
    return a > b ? a : b;
}

static inline int64_t min_i64(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

static inline int64_t max_i64(int64_t a, int64_t b)
{
    return a > b ? a : b;
}

static inline uint64_t saturating_sub(uint64_t a, uint64_t b)
{
    return a > b ? a - b : 0;
}

/* The unit is a power of two. Stays at the largest multiple rather than wrap. */
static inline uint64_t round_up(uint64_t value, uint64_t unit)
{
    return (min_u64(value, UINT64_MAX - unit) + unit - 1) & ~(unit - 1);
}

static inline void atomic_raise(_Atomic uint32_t *word, uint32_t value)
{
    uint32_t seen = atomic_load(word);
    while (seen < value && !atomic_compare_exchange_weak(word, &seen, value)) {
    }
}
