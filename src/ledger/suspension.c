/* The desired state, and what is noted about the quota as a whole. */
#include <errno.h>

#include "ledger/internal.h"
#include "util/futex.h"
#include "util/str.h"

#define LEASE_TIME (3 * SECOND)

static struct ledger_suspension *suspension_of(const struct ledger *ledger)
{
    return &ledger->file->header.suspension;
}

uint32_t ledger_desired(const struct ledger *ledger)
{
    return ledger_load_u32(ledger, &suspension_of(ledger)->desired);
}

bool ledger_change_desired(struct ledger *ledger, uint32_t seen, enum desired_state state)
{
    if (!atomic_compare_exchange_strong(&suspension_of(ledger)->desired, &seen, desired_after(seen, state)))
        return false;
    ledger_signal(ledger);
    return true;
}

void ledger_note_suspend_refusal(struct ledger *ledger, uint32_t desired, const char *reason)
{
    struct suspend_refusal refusal = {clock_ns(CLOCK_REALTIME), desired, ""};
    str_copy(refusal.reason, sizeof refusal.reason, reason);
    suspension_of(ledger)->refusal = refusal;
}

void ledger_suspend_refusal(const struct ledger *ledger, struct suspend_refusal *refusal)
{
    *refusal = suspension_of(ledger)->refusal;
    refusal->reason[sizeof refusal->reason - 1] = '\0';
    str_sanitize(refusal->reason);
}

uint32_t ledger_signal_count(const struct ledger *ledger)
{
    return ledger_load_u32(ledger, &suspension_of(ledger)->signal);
}

void ledger_signal(struct ledger *ledger)
{
    suspension_of(ledger)->signal++;
    futex_wake_all(&suspension_of(ledger)->signal);
}

void ledger_await_signal(const struct ledger *ledger, uint32_t seen, int64_t timeout)
{
    if (!futex_wait(&suspension_of(ledger)->signal, seen, timeout) &&
        errno == EFAULT) /* the file has been cut short */
        sleep_ns(timeout);
}

bool ledger_has_suspension_flag(const struct ledger *ledger, enum suspension_flag flag)
{
    return ledger_load_u32(ledger, &suspension_of(ledger)->flags) & flag;
}

bool ledger_set_suspension_flag(struct ledger *ledger, enum suspension_flag flag, bool value)
{
    _Atomic uint32_t *flags = &suspension_of(ledger)->flags;
    return value ? !(atomic_fetch_or(flags, flag) & flag) : atomic_fetch_and(flags, ~(uint32_t)flag) & flag;
}

bool ledger_gave_up_reservation(const struct ledger *ledger, int gpu)
{
    return ledger->file->header.schedule.pages[gpu].was_given_up;
}

void ledger_note_given_up(struct ledger *ledger, int gpu, bool was_reserved)
{
    ledger->file->header.schedule.pages[gpu].was_given_up = was_reserved;
}

bool ledger_take_lease(struct ledger *ledger, int64_t *lease)
{
    int64_t seen = suspension_of(ledger)->lease_until, now = clock_host_ns();
    bool is_free = seen == *lease || seen <= now || seen > now + 2 * LEASE_TIME;
    bool is_taken = is_free && atomic_compare_exchange_strong(&suspension_of(ledger)->lease_until, &seen,
                                                              now + LEASE_TIME);
    *lease = is_taken ? now + LEASE_TIME : 0;
    return is_taken;
}

void ledger_drop_lease(struct ledger *ledger, int64_t *lease)
{
    if (*lease)
        atomic_compare_exchange_strong(&suspension_of(ledger)->lease_until, lease, 0);
    *lease = 0;
}

void ledger_note_swap(struct ledger *ledger, bool is_wake, int64_t duration)
{
    struct ledger_suspension *suspension = suspension_of(ledger);
    suspension->swaps[is_wake].total_ns += (uint64_t)duration;
    suspension->swaps[is_wake].last_ns = (uint64_t)duration;
    suspension->swaps[is_wake].count++;
    if (!is_wake)
        suspension->refusal.at = 0;
}

struct swaps ledger_swaps(const struct ledger *ledger, bool is_wake)
{
    const struct ledger_suspension *suspension = suspension_of(ledger);
    return (struct swaps){suspension->swaps[is_wake].count, suspension->swaps[is_wake].total_ns,
                          suspension->swaps[is_wake].last_ns};
}

void ledger_forget_suspension(struct ledger *ledger)
{
    struct ledger_suspension *suspension = suspension_of(ledger);
    if (desired_state(suspension->desired) != DESIRED_RUNNING)
        suspension->desired = desired_after(suspension->desired, DESIRED_RUNNING);
    suspension->flags = 0;
    suspension->lease_until = suspension->refusal.at = 0;
}
