/* The driver keeps a checkpoint in one anonymous mapping. It faults that in, in small pages, and then fills
 * and empties it with memcpy calls of 2 MiB, all on one thread. Here the mapping gets huge pages, and helper
 * threads fault them in ahead of the copy and take a part of each memcpy. Nothing waits for a helper that has
 * not taken a part, so a busy machine only makes it slower. */
#include <sched.h>
#include <sys/mman.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "lib/suspend/private.h"
#include "util/host_limits.h"
#include "util/math.h"

#ifndef MADV_POPULATE_WRITE /* Linux 5.14 */
#define MADV_POPULATE_WRITE 23
#endif

#define HUGE_PAGE (2 * MIB)
#define PART (MIB / 32)
#define SPIN_TIME (2 * MILLISECOND) /* after a memcpy, the next is expected within this */

enum {
    HELPERS_MAX = 15,
    PAGES_AHEAD = 2 * HELPERS_MAX,
};

static struct {
    char *_Atomic start;
    _Atomic size_t size;
    _Atomic size_t faulted; /* up to here, some thread has begun to */
} mapping;

static struct {
    atomic_bool is_taken;
    char *to;
    const char *from;
    size_t size;
    _Atomic size_t parts_left, parts_done;
    _Atomic int64_t began_at;
} copy;

static atomic_bool is_active, is_checkpoint;
static pthread_t helpers[HELPERS_MAX];
static unsigned helper_count;

/* False if there is none left before `end`. It changes no data, and is harmless if the mapping has gone. */
static bool fault_in_next_page(size_t end)
{
    size_t size = mapping.size, offset;
    if (mapping.faulted >= min_u64(end, size) ||
        (offset = atomic_fetch_add(&mapping.faulted, HUGE_PAGE)) >= size)
        return false;
    if (madvise(mapping.start + offset, min_u64(HUGE_PAGE, size - offset), MADV_POPULATE_WRITE) != 0)
        mapping.faulted = size;
    return true;
}

/* The destination is not read again soon, and memcpy bypasses the cache only for much larger sizes. That
 * takes a third off a wake. */
static void copy_past_cache(char *to, const char *from, size_t size)
{
#ifdef __SSE2__
    if (((uintptr_t)to | size) % sizeof(__m128i) == 0) {
        for (size_t i = 0; i < size; i += sizeof(__m128i))
            _mm_stream_si128((__m128i *)(to + i), _mm_loadu_si128((const __m128i *)(from + i)));
        _mm_sfence();
        return;
    }
#endif
    memcpy(to, from, size);
}

static bool copy_next_part(void)
{
    size_t left = copy.parts_left;
    while (left && !atomic_compare_exchange_weak(&copy.parts_left, &left, left - 1)) {
    }
    if (!left)
        return false;
    size_t offset = (left - 1) * PART;
    copy_past_cache(copy.to + offset, copy.from + offset, min_u64(PART, copy.size - offset));
    copy.parts_done++;
    return true;
}

static void *help(void *unused)
{
    pthread_setname_np(pthread_self(), "gpuquota-copy");
    while (is_active) {
        if (copy_next_part() || fault_in_next_page(SIZE_MAX))
            continue;
        if (clock_ns(CLOCK_MONOTONIC) - copy.began_at < SPIN_TIME)
            sched_yield();
        else
            sleep_ns(SPIN_TIME / 4);
    }
    return unused;
}

void host_copy_begin(bool is_restore)
{
    if (!is_restore)
        mapping.size = 0;
    is_checkpoint = !is_restore;
    is_active = true;
    unsigned wanted = min_u64(usable_cpu_count() - 1, HELPERS_MAX);
    for (helper_count = 0; helper_count < wanted; helper_count++)
        if (runtime_create_thread(&helpers[helper_count], help, NULL) != 0)
            break;
}

void host_copy_end(void)
{
    is_active = is_checkpoint = false;
    while (helper_count > 0)
        pthread_join(helpers[--helper_count], NULL);
    mapping.faulted = mapping.size;
}

void *host_copy_mmap(void *address, size_t size, int protection, int flags, int fd, off_t offset)
{
    if (!is_checkpoint || address || flags != (MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE) ||
        size < HUGE_PAGE || mapping.size)
        return mmap(address, size, protection, flags, fd, offset);
    void *start = mmap(NULL, size, protection, flags & ~MAP_POPULATE, fd, offset);
    if (start == MAP_FAILED)
        return start;
    madvise(start, size, MADV_HUGEPAGE);
    madvise(start, size, MADV_DONTFORK); /* a child would keep the copy after the process has woken */
    mapping.start = start;
    mapping.faulted = 0;
    mapping.size = size;
    return start;
}

void *host_copy_memcpy(void *to, const void *from, size_t size)
{
    if (size < 8 * PART || !is_active)
        return memcpy(to, from, size);
    size_t offset = (uintptr_t)(is_checkpoint ? to : from) - (uintptr_t)mapping.start;
    if (offset >= mapping.size || atomic_exchange(&copy.is_taken, true))
        return memcpy(to, from, size);
    /* Two threads that fault on one page would each clear one. */
    while (fault_in_next_page(offset + size + PAGES_AHEAD * HUGE_PAGE)) {
    }
    size_t parts = (size + PART - 1) / PART;
    copy.to = to;
    copy.from = from;
    copy.size = size;
    copy.began_at = clock_ns(CLOCK_MONOTONIC);
    copy.parts_done = 0;
    copy.parts_left = parts;
    while (copy_next_part()) {
    }
    while (copy.parts_done < parts)
        sched_yield();
    copy.is_taken = false;
    return to;
}
