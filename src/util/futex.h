/* Waiting for a word to change. These also work between processes that share the word. */
#pragma once
#include <limits.h>
#include <stdbool.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "util/clock.h"

/* False, with errno, unless it was woken. */
static inline bool futex_wait(const _Atomic uint32_t *word, uint32_t seen, int64_t timeout)
{
    struct timespec pause = {timeout / SECOND, timeout % SECOND};
    return syscall(SYS_futex, word, 0 /* FUTEX_WAIT */, seen, &pause, NULL, 0) == 0;
}

static inline void futex_wake_all(const _Atomic uint32_t *word)
{
    syscall(SYS_futex, word, 1 /* FUTEX_WAKE */, INT_MAX, NULL, NULL, 0);
}
