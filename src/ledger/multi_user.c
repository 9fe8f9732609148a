/* Access to a ledger that other users can truncate.
 *
 * A load or store beyond the end of a mapped file raises SIGBUS, but a system call that copies the same bytes
 * fails with EFAULT. Launches and queries reach such a ledger only in that way. Charges cannot: they need
 * compare-and-swap, which no system call offers. */
#include <errno.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include "ledger/internal.h"
#include "util/clock.h"

bool copy_without_fault(void *to, const void *from, size_t size)
{
    int saved_errno = errno;
    struct iovec local = {to, size}, remote = {(void *)from, size};
    long copied = syscall(SYS_process_vm_readv, syscall(SYS_gettid), &local, 1L, &remote, 1L, 0L);
    bool is_forbidden = copied < 0 && errno != EFAULT; /* by a seccomp filter */
    errno = saved_errno;
    if (is_forbidden)
        memcpy(to, from, size);
    return is_forbidden || (size_t)copied == size;
}

uint32_t ledger_load_u32(const struct ledger *ledger, const _Atomic uint32_t *word)
{
    uint32_t value = 0;
    if (!ledger->is_multi_user)
        return atomic_load_explicit(word, memory_order_relaxed);
    copy_without_fault(&value, word, sizeof value);
    return value;
}

uint64_t ledger_load_u64(const struct ledger *ledger, const _Atomic uint64_t *word)
{
    uint64_t value = 0;
    if (!ledger->is_multi_user)
        return atomic_load_explicit(word, memory_order_relaxed);
    copy_without_fault(&value, word, sizeof value);
    return value;
}

const _Atomic uint32_t *ledger_timing_flag(const struct ledger *ledger)
{
    return ledger->is_multi_user ? NULL : &ledger->file->header.is_timed;
}

/* Every launch asks, so the system call is made only once in each tick of the coarse clock. */
bool ledger_is_timed(struct ledger *ledger)
{
    if (!ledger->is_multi_user)
        return ledger->file->header.is_timed;
    int64_t now = clock_ns(CLOCK_MONOTONIC_COARSE);
    if (now == ledger->untimed_at)
        return false;
    if (ledger->untimed_at != INT64_MAX)
        ledger->untimed_at = ledger_load_u32(ledger, &ledger->file->header.is_timed) ? INT64_MAX : now;
    return ledger->untimed_at == INT64_MAX;
}

bool ledger_multi_user_watch_has_changed(const struct ledger_watch *watch)
{
    for (int i = 0; i < 2; i++) {
        uint64_t value;
        if (!copy_without_fault(&value, watch->words[i], sizeof value) || value != watch->values[i])
            return true;
    }
    return false;
}
