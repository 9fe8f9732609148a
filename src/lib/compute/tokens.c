#include "lib/compute/tokens.h"

#include <stdlib.h>

#include "ledger/rate_limit.h"
#include "lib/runtime/handles.h"

#define WATCH_PERIOD (200 * MILLISECOND)
#define NEIGHBOUR_MEMORY (800 * MILLISECOND)
#define IDLE_AFTER (50 * MILLISECOND)

const struct overseer *_Atomic compute_overseer;

static struct budget *_Atomic budgets;

static const _Atomic uint32_t undecided = 1;
const _Atomic uint32_t *_Atomic compute_switch = &undecided;

void compute_set_overseer(const struct overseer *overseer)
{
    compute_overseer = overseer;
    compute_switch = &undecided;
}

bool compute_is_on(void)
{
    if (compute_switch != &undecided)
        return compute_may_be_on();
    if (!session.is_open)
        return false;
    bool is_on = compute_overseer != NULL;
    if (!is_on && session.hierarchy.depth == 1)
        compute_switch = &session.hierarchy.levels[0].file->header.is_timed;
    for (int level = 0; level < session.hierarchy.depth; level++)
        is_on |= session.hierarchy.levels[level].file->header.is_timed != 0;
    return is_on;
}

static struct budget *find_or_add(const struct account *account, const struct gpu *gpu)
{
    struct budget *budget = budgets;
    while (budget && !gpu_id_equal(&budget->id, &gpu->id))
        budget = budget->next;
    if (budget || !(budget = calloc(1, sizeof *budget)))
        return budget;
    budget->id = gpu->id;
    for (int level = 0; level < session.hierarchy.depth; level++) {
        struct ledger_file *file = session.hierarchy.levels[level].file;
        budget->slots[level] = account->slots[level].slot_index;
        budget->gpus[level] = &file->gpus[gpu->numbers[level]];
        budget->rows[level] = &file->rows[gpu->numbers[level]][budget->slots[level]];
    }
    budget->next = budgets;
    budgets = budget;
    return budget;
}

struct budget *budget_for(const uint8_t uuid[16])
{
    static bool has_warned;
    struct gpu *gpu;
    struct error error;
    session_lock();
    fail(&error, "the library did not see it being opened");
    struct account *account = objects_find_user(uuid, &gpu);
    struct budget *budget =
        account && account_prepare(account, gpu, account->fd, &error) ? find_or_add(account, gpu) : NULL;
    if (!budget && !has_warned)
        log_msg("warning: time on %s is neither measured nor limited: %s", uuid_text(uuid, 8).text,
                error.text);
    has_warned |= !budget;
    session_unlock();
    return budget;
}

static uint32_t share_at(const struct budget *budget, int level)
{
    uint32_t share = ledger_compute_share(&session.hierarchy.levels[level], &budget->id);
    return share < SHARE_WHOLE ? share : 0;
}

bool budget_has_share(const struct budget *budget)
{
    for (int level = 0; level < session.hierarchy.depth; level++)
        if (share_at(budget, level))
            return true;
    return false;
}

/* Its share is 0 if this level holds nothing back just now. */
static struct pace pace_at(const struct budget *budget, int level, int64_t now)
{
    struct pace pace = {budget->gpus[level], share_at(budget, level), budget->slots[level]};
    const struct overseer *overseer = compute_overseer;
    bool bursts = ledger_option(&session.hierarchy.levels[level], OPTION_COMPUTE_POLICY) == POLICY_BURST;
    /* The overseer speaks for the scheduler's quota, not for any inside it or around it. */
    if ((bursts && pace.gpu->capped_until < now) ||
        (overseer && &session.hierarchy.levels[level] == session.hierarchy.hami && !overseer->is_capping()))
        pace.share = 0;
    return pace;
}

struct turn budget_book(struct budget *budget, int64_t now, int64_t cost)
{
    int64_t length = 0, start = now;
    for (int level = 0; level < session.hierarchy.depth; level++) {
        struct pace pace = pace_at(budget, level, now);
        int64_t wanted = pace.share ? pace_turn_length(pace, now, cost, budget->contended_until > now) : 0;
        /* The innermost share sets the turn, unless one further out goes round in longer ones. */
        if (!length || (wanted > length && wanted > PACE_PERIOD))
            length = wanted;
    }
    /* Those who book behind a long turn sleep through it, even if it is handed back. */
    if (length > PACE_CONTENDED_TURN && atomic_exchange(&budget->handed_turn_back, false))
        length = cost > PACE_CONTENDED_TURN ? cost : PACE_CONTENDED_TURN;
    for (int level = 0; length && level < session.hierarchy.depth; level++) {
        struct pace pace = pace_at(budget, level, now);
        int64_t booked = pace.share ? pace_book(pace, now, length) : now;
        start = booked > start ? booked : start;
    }
    return (struct turn){start, cost, length ? length - cost : PACE_PERIOD};
}

/* Changes whenever a share is set or lifted at some level. */
static uint64_t shares_in_force(const struct budget *budget, int64_t now)
{
    uint64_t shares = 0;
    for (int level = 0; level < session.hierarchy.depth; level++)
        shares = shares * (SHARE_WHOLE + 1) + pace_at(budget, level, now).share;
    return shares;
}

void budget_begin_turn(struct budget *budget, int64_t now, struct turn turn)
{
    int64_t began = now;
    uint64_t shares = shares_in_force(budget, now);
    while (now < turn.start && shares && shares_in_force(budget, now) == shares) {
        sleep_ns(turn.start - now < WATCH_PERIOD ? turn.start - now : WATCH_PERIOD);
        now = clock_ns(CLOCK_MONOTONIC);
    }
    for (int level = 0; now > began && level < session.hierarchy.depth; level++) {
        budget->gpus[level]->wait_ns += now - began;
        budget->rows[level]->wait_ns += now - began;
    }
    budget->last_launch = now;
    budget->allowance += turn.spare;
    budget->unpublished += turn.first + turn.spare;
}

void budget_correct(struct budget *budget, int64_t gpu_ns)
{
    int64_t now = clock_ns(CLOCK_MONOTONIC);
    /* At guesses this low, what is left of the turn would last far too long. */
    if (gpu_ns > PACE_PERIOD)
        gpu_ns -= atomic_exchange(&budget->allowance, 0);
    budget->unpublished += gpu_ns;
    for (int level = 0; level < session.hierarchy.depth; level++) {
        struct pace pace = pace_at(budget, level, now);
        if (pace.share)
            pace_correct(pace, now, gpu_ns);
    }
}

void budget_note_probe(struct budget *budget, bool was_present)
{
    budget->probes++;
    budget->absences += !was_present;
}

/* The counters only ever rise: a guess that was too high is set against later use. */
static void publish(struct budget *budget)
{
    int64_t used = budget->unpublished;
    used -= budget->allowance;
    if (used <= 0)
        return;
    budget->unpublished -= used;
    budget->published += used;
    for (int level = 0; level < session.hierarchy.depth; level++) {
        budget->gpus[level]->gpu_ns += used;
        budget->rows[level]->gpu_ns += used;
    }
}

/* Time off the GPU that the quota's other processes do not account for has gone to a neighbour. */
static void watch_for_neighbours(struct budget *budget, int64_t now)
{
    unsigned probes = atomic_exchange(&budget->probes, 0), absences = atomic_exchange(&budget->absences, 0);
    bool is_contended = absences >= 2 && absences * 12 > probes;
    int64_t absent = (now - budget->watch.start) / budget->watch.ticks * absences;
    if (is_contended)
        budget->contended_until = now + NEIGHBOUR_MEMORY;
    for (int level = 0; level < session.hierarchy.depth; level++) {
        uint64_t all = budget->gpus[level]->gpu_ns;
        double others =
            (double)(all - budget->watch.all[level]) - (double)(budget->published - budget->watch.own);
        if (is_contended && (double)absent > 1.5 * others)
            budget->gpus[level]->capped_until = now + NEIGHBOUR_MEMORY;
        budget->watch.all[level] = all;
    }
    budget->watch.own = budget->published;
    budget->watch.start = now;
    budget->watch.ticks = 0;
}

static void report(struct budget *budget, int64_t now)
{
    const struct overseer *overseer = compute_overseer;
    int64_t percent =
        100 * (budget->published - budget->published_when_reported) / (now - budget->reported_at);
    if (overseer)
        overseer->report(&budget->id, percent < 100 ? (unsigned)percent : 100);
    budget->published_when_reported = budget->published;
    budget->reported_at = now;
}

void budgets_tick(int64_t now)
{
    for (struct budget *budget = budgets; budget; budget = budget->next) {
        publish(budget);
        /* A long turn that is not being used goes back to the others. */
        if (budget->allowance > PACE_CONTENDED_TURN && now - budget->last_launch > IDLE_AFTER) {
            budget_correct(budget, -atomic_exchange(&budget->allowance, 0));
            budget->handed_turn_back = true;
        }
        budget->watch.ticks++;
        if (now - budget->watch.start >= WATCH_PERIOD)
            watch_for_neighbours(budget, now);
        if (now - budget->reported_at >= SECOND)
            report(budget, now);
    }
}

void budgets_after_fork(void)
{
    budgets = NULL;
}
