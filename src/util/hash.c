#include "util/hash.h"

#include <stdatomic.h>
#include <string.h>
#include <sys/auxv.h>
#include <unistd.h>

#include "util/clock.h"

uint64_t hash_bytes(const void *bytes, size_t size)
{
    uint64_t hash = UINT64_C(0xcbf29ce484222325); /* FNV-1a */
    for (size_t i = 0; i < size; i++)
        hash = (hash ^ ((const unsigned char *)bytes)[i]) * UINT64_C(0x100000001b3);
    return hash ? hash : 1;
}

/* AT_RANDOM differs between programs; the PID and the time differ between forks. */
uint64_t random_u64(void)
{
    static _Atomic uint64_t calls;
    uint64_t parts[5] = {atomic_fetch_add(&calls, 1), (uint64_t)getpid(),
                         (uint64_t)clock_ns(CLOCK_MONOTONIC)};
    const void *entropy = (const void *)getauxval(AT_RANDOM);
    if (entropy)
        memcpy(&parts[3], entropy, 16);
    uint64_t hash = hash_bytes(parts, sizeof parts);
    hash = (hash ^ hash >> 32) * UINT64_C(0x9E3779B97F4A7C15);
    return hash ^ hash >> 29;
}
