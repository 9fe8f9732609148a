/* The peak use within an interval of time, apart from the quota's own peak.
 *
 * Use is highest either just before it falls, or at the end. So a writer that is about to lower it first
 * raises every open interval to the present use, and a reader takes the larger of that and the present use.
 * A writer that is killed at any point therefore loses nothing. */
#include <errno.h>
#include <unistd.h>

#include "ledger/txn.h"
#include "util/filelock.h"
#include "util/math.h"

static _Atomic uint64_t *open_word(const struct ledger *ledger, uint32_t index)
{
    return &ledger->file->header.intervals.open[index / 64];
}

static uint64_t bit_of(uint32_t index)
{
    return UINT64_C(1) << index % 64;
}

/* The first open interval from this index on, or LEDGER_INTERVALS. */
static uint32_t next_open(const struct ledger *ledger, uint32_t index)
{
    for (; index < LEDGER_INTERVALS; index = (index | 63) + 1) {
        uint64_t rest = *open_word(ledger, index) >> index % 64;
        if (rest)
            return index + __builtin_ctzll(rest);
    }
    return LEDGER_INTERVALS;
}

#define FOR_EACH_OPEN(index, ledger)                                        \
    for (uint32_t index = next_open(ledger, 0); (index) < LEDGER_INTERVALS; \
         (index) = next_open(ledger, (index) + 1))

void intervals_raise(const struct txn *txn)
{
    FOR_EACH_OPEN (index, txn->ledger) {
        /* If the head has moved, this use may be from before the interval began. */
        if (txn->entry->head != txn->head)
            return;
        atomic_raise(&txn->rows[index].interval_peak, txn->used_before);
    }
}

uint64_t ledger_lowest_interval_peak(const struct ledger *ledger, int gpu)
{
    uint64_t lowest = NO_LIMIT;
    FOR_EACH_OPEN (index, ledger)
        lowest = min_u64(lowest, gpu_rows(ledger, gpu)[index].interval_peak * LEDGER_PAGE);
    return lowest;
}

static void close_abandoned(struct ledger *ledger, int fd)
{
    FOR_EACH_OPEN (index, ledger)
        if (file_lock_byte(fd, F_WRLCK, LOCK_FIRST_INTERVAL + index)) {
            atomic_fetch_and(open_word(ledger, index), ~bit_of(index));
            file_lock_byte(fd, F_UNLCK, LOCK_FIRST_INTERVAL + index);
        }
}

/* In rotation, so that a writer which was preempted in intervals_raise finds its interval still unused. */
static bool lock_free_interval(struct ledger *ledger, int fd, uint32_t *index, struct error *error)
{
    for (uint32_t step = 0; step < 2 * LEDGER_INTERVALS; step++) {
        *index = atomic_fetch_add(&ledger->file->header.intervals.next, 1) % LEDGER_INTERVALS;
        if (file_lock_byte(fd, F_WRLCK, LOCK_FIRST_INTERVAL + *index))
            return true;
        if (errno != EAGAIN && errno != EACCES)
            return fail(error, "cannot lock the ledger %s: %s", ledger->path, errno_text(errno));
    }
    return fail(error, "a quota can measure %d peaks at once, and this would be one more", LEDGER_INTERVALS);
}

bool ledger_interval_open(struct ledger *ledger, struct ledger_interval *interval, struct error *error)
{
    *interval = (struct ledger_interval){.ledger = ledger};
    int fd = ledger_reopen(ledger);
    if (fd < 0)
        return fail(error, "cannot open the ledger %s: %s", ledger->path, ledger_errno_text());
    close_abandoned(ledger, fd);
    if (!lock_free_interval(ledger, fd, &interval->index, error) ||
        !(interval->pin = ledger_pin(ledger, fd, &interval->kept_fd, error))) {
        close(fd);
        return false;
    }
    for (int gpu = 0; gpu < ledger_gpu_count(ledger); gpu++)
        if (ledger_gpu_is_counted(ledger, gpu))
            gpu_rows(ledger, gpu)[interval->index].interval_peak = 0;
    atomic_fetch_or(open_word(ledger, interval->index), bit_of(interval->index));
    return true;
}

bool ledger_interval_peak(const struct ledger_interval *interval, int gpu, uint64_t *bytes)
{
    /* The use comes first: whatever preceded it is then in the interval's peak. */
    struct txn txn;
    bool is_valid = txn_begin(&txn, interval->ledger, gpu);
    *bytes = max_u64(txn.used, txn.rows[interval->index].interval_peak) * LEDGER_PAGE;
    return is_valid && *open_word(interval->ledger, interval->index) & bit_of(interval->index);
}

void ledger_interval_close(struct ledger_interval *interval)
{
    atomic_fetch_and(open_word(interval->ledger, interval->index), ~bit_of(interval->index));
    ledger_unpin(interval->pin, interval->kept_fd);
}
