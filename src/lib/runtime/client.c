#include "lib/runtime/client.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "ledger/ledger.h"
#include "util/clock.h"
#include "util/filelock.h"
#include "util/math.h"

#ifndef MADV_WIPEONFORK /* Linux 4.14 */
#define MADV_WIPEONFORK 18
#endif

#define CHEAP_SWEEP (50 * MICROSECOND)
#define GUARD_REST (10 * MILLISECOND)

enum {
    REST_PER_SWEEP = 400 /* sweeps that can wait take a quarter of a percent of the time at most */
};

static struct gpu *gpus;
static struct account *accounts;
static unsigned fork_count;
/* In a page that the kernel wipes in a child, since a raw clone or _Fork runs no handlers. */
static bool *fork_is_counted;

static bool fail_for_damage(const struct ledger *ledger, struct error *error)
{
    return fail(error, "the ledger %s was cut short or overwritten while in use; stop its jobs and remove it",
                ledger->path);
}

void guard_ledgers(void)
{
    static int64_t guarded_at;
    int64_t now = clock_ns(CLOCK_MONOTONIC_COARSE);
    if (now - guarded_at < GUARD_REST)
        return;
    guarded_at = now;
    for (int level = 0; level < session.hierarchy.depth; level++) {
        struct error error;
        struct ledger *ledger = &session.hierarchy.levels[level];
        if (!ledger_guard(ledger) && !fail_for_damage(ledger, &error))
            runtime_cannot_count(error.text);
    }
}

static void watch_for_raw_forks(void)
{
    void *page = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (page == MAP_FAILED)
        return;
    madvise(page, 1, MADV_WIPEONFORK);
    fork_is_counted = page;
}

static unsigned count_forks(void)
{
    if (fork_is_counted && !*fork_is_counted) {
        *fork_is_counted = true;
        fork_count++;
    }
    return fork_count;
}

struct gpu *gpu_register(const struct gpu_id *id)
{
    struct gpu *gpu = gpus;
    while (gpu && !gpu_id_equal(&gpu->id, id))
        gpu = gpu->next;
    if (gpu || !(gpu = calloc(1, sizeof *gpu)))
        return gpu;
    gpu->id = *id;
    for (int level = 0; level < session.hierarchy.depth; level++)
        gpu->numbers[level] = ledger_add_gpu(&session.hierarchy.levels[level], id);
    gpu->next = gpus;
    return gpus = gpu;
}

uint64_t gpu_limits(const struct gpu *gpu, uint64_t level_limits[LEVELS_MAX])
{
    uint64_t tightest = hierarchy_limits(&session.hierarchy, &gpu->id, level_limits), ceiling = gpu->id.size;
    /* Noted for readers, who see one level at a time. */
    for (int level = session.hierarchy.depth - 1; level >= 0; level--) {
        if (gpu->numbers[level] >= 0)
            ledger_note_parent_limit(&session.hierarchy.levels[level], gpu->numbers[level], ceiling);
        ceiling = min_u64(ceiling, level_limits[level]);
    }
    return tightest;
}

bool account_is_ours(const struct account *account)
{
    return account->fork_count == count_forks();
}

static struct account *any_seated_account(void)
{
    struct account *account = accounts;
    while (account && !(account->is_seated && account_is_ours(account)))
        account = account->next;
    return account;
}

int64_t gpu_next_sweep(const struct gpu *gpu)
{
    return gpu->swept_at + gpu->sweep_cost * REST_PER_SWEEP;
}

void gpu_reap(struct gpu *gpu, int fd, enum urgency urgency)
{
    int64_t start = clock_ns(CLOCK_MONOTONIC);
    bool is_due = start > gpu_next_sweep(gpu);
    if (urgency != REAP_NOW && !is_due && (urgency == REAP_IF_DUE || gpu->sweep_cost > CHEAP_SWEEP))
        return;
    /* Costed in CPU time, so that a sweep which was preempted does not put off the next ones. */
    int64_t cpu_start = clock_ns(CLOCK_THREAD_CPUTIME_ID);
    struct ctl_file ctl = ctl_file_of(fd);
    const struct account *writer = any_seated_account();
    for (int level = 0; level < session.hierarchy.depth; level++)
        if (gpu->numbers[level] >= 0 &&
            (urgency == REAP_NOW ||
             ledger_reap_is_due(&session.hierarchy.levels[level], gpu->numbers[level])))
            ledger_reap(&session.hierarchy.levels[level], gpu->numbers[level],
                        writer ? &writer->slots[level] : NULL, &ctl);
    int64_t cost = clock_ns(CLOCK_THREAD_CPUTIME_ID) - cpu_start;
    /* One dear sweep, such as the one that found the dead, does not make the quota a large one. */
    gpu->sweep_cost = (int64_t)min_u64(cost, 4 * gpu->sweep_cost + 2 * MICROSECOND);
    gpu->swept_at = start;
}

struct account *account_open(int fd)
{
    struct account *account = malloc(sizeof *account);
    if (!account)
        return NULL;
    if (!fork_is_counted)
        watch_for_raw_forks();
    struct ctl_file ctl = ctl_file_of(fd);
    *account = (struct account){.next = accounts,
                                .references = 1,
                                .fork_count = count_forks(),
                                .fd = fd,
                                .liveness_lock = liveness_lock_take(&ctl),
                                .node = ctl.node};
    return accounts = account;
}

static void leave_seats(struct account *account)
{
    for (int level = 0; level < session.hierarchy.depth; level++)
        ledger_leave(&account->slots[level]);
}

void account_release(struct account *account, int fd)
{
    if (--account->references > 0)
        return;
    if (account_is_ours(account))
        liveness_lock_drop(fd, account->liveness_lock);
    leave_seats(account);
    struct account **link = &accounts;
    while (*link != account)
        link = &(*link)->next;
    *link = account->next;
    free(account);
}

bool account_is_orphaned(const struct account *account, const struct ctl_file *ctl)
{
    return account->liveness_lock && account->node == ctl->node &&
           !file_range_is_locked(ctl->fd, account->liveness_lock, 1);
}

static bool take_seats(struct account *account, int fd, struct error *error)
{
    struct slot_params params;
    struct ctl_file ctl = ctl_file_of(fd);
    session_describe_process(&params);
    params.liveness_lock = account->liveness_lock;
    params.node = account->node;
    for (int level = 0; level < session.hierarchy.depth; level++) {
        struct ledger *ledger = &session.hierarchy.levels[level];
        if (!ledger_join(ledger, &params, &ctl, &account->slots[level], error) ||
            (account->liveness_lock && !ledger_claim_path(ledger, &ctl, error))) {
            leave_seats(account);
            return false;
        }
    }
    account->is_seated = true;
    account_add_engine(account, 0);
    return true;
}

bool account_prepare(struct account *account, const struct gpu *gpu, int fd, struct error *error)
{
    for (int level = 0; level < session.hierarchy.depth; level++) {
        struct ledger *ledger = &session.hierarchy.levels[level];
        if (!ledger_is_intact(ledger))
            return fail_for_damage(ledger, error);
        if (gpu->numbers[level] < 0)
            return fail(error, "the ledger %s has no room for more than %d GPUs", ledger->path, LEDGER_GPUS);
        if (!ledger_prepare_rows(ledger, gpu->numbers[level], error))
            return false;
    }
    return account->is_seated || take_seats(account, fd, error);
}

void account_add_engine(struct account *account, uint32_t engine)
{
    account->engines |= engine;
    for (int level = 0; account->is_seated && level < session.hierarchy.depth; level++)
        ledger_slot_set_engines(&session.hierarchy.levels[level], &account->slots[level], account->engines);
}

struct account *account_writer(struct account *holder, const struct gpu *gpu, int fd)
{
    struct account *writer = account_is_ours(holder) ? holder : any_seated_account();
    if (writer) {
        writer->references++;
        return writer;
    }
    struct error ignored;
    writer = account_open(fd);
    if (!writer || account_prepare(writer, gpu, fd, &ignored))
        return writer;
    account_release(writer, fd);
    return NULL;
}

void accounts_after_fork(void)
{
    fork_count++;
}
