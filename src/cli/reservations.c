#include "cli/reservations.h"

#include <errno.h>
#include <string.h>

#include "node/quotas.h"
#include "node/records.h"
#include "quota/node_dir.h"
#include "util/clock.h"
#include "util/file.h"
#include "util/math.h"

#define PASS_TIME_MAX (5 * SECOND)
#define PASS_CHECK_INTERVAL (20 * MILLISECOND)

enum {
    CALLERS_POLLED_MAX = 8
};

/* The caller's own quotas lie inside the machine's, and are none of its levels. */
static void drop_inner_levels(struct hierarchy *hierarchy, uint64_t identity)
{
    int count = 0;
    while (count < hierarchy->depth && hierarchy->levels[count].identity != identity)
        count++;
    if (!count || count == hierarchy->depth)
        return;
    for (int level = 0; level < count; level++)
        ledger_close(&hierarchy->levels[level]);
    hierarchy->depth -= count;
    memmove(hierarchy->levels, hierarchy->levels + count, hierarchy->depth * sizeof *hierarchy->levels);
    hierarchy->own_depth = 0;
    hierarchy->hami = NULL;
}

/* The hierarchy is the one that a process of the job finds, since the link names the ledger. */
bool reservation_set_open(struct reservation_set *set, struct error *error)
{
    static struct effective_config config;
    if (set->hierarchy.depth)
        return true;
    node_dir_path(&ctx->config.environment, set->node_dir);
    config = ctx->config;
    config.environment.limits = (struct limits){0};
    str_copy(config.linked_ledger, sizeof config.linked_ledger, set->path);
    if (!hierarchy_open(&set->hierarchy, &config, error))
        return false;
    drop_inner_levels(&set->hierarchy, path_identity(set->path));
    return true;
}

struct reservation *reservation_set_find(const struct reservation_set *set, const struct gpu_id *gpu)
{
    for (size_t i = 0; i < set->count; i++)
        if (gpu_id_equal(&set->items[i].gpu, gpu))
            return set->items[i].reservation;
    return NULL;
}

struct reservation *reservation_set_join(struct reservation_set *set, const struct gpu_id *gpu,
                                         struct error *error)
{
    struct reservation *reservation = reservation_set_find(set, gpu);
    if (reservation || !reservation_set_open(set, error))
        return reservation;
    /* The ledger has no room for more GPUs than the set has. */
    reservation = reservation_open(set->hierarchy.levels, set->hierarchy.depth, gpu, set->node_dir, error);
    if (reservation) {
        set->items[set->count].gpu = *gpu;
        set->items[set->count++].reservation = reservation;
    }
    return reservation;
}

static void close_empty(struct reservation_set *set)
{
    for (size_t i = set->count; i-- > 0;)
        if (!reservation_size(set->items[i].reservation)) {
            reservation_close(set->items[i].reservation);
            set->items[i] = set->items[--set->count];
        }
}

/* Only growing can fail, so it comes first. */
bool reservation_set_resize(struct reservation_set *set, const struct reservation_size *sizes, size_t count,
                            size_t *failed, struct error *error)
{
    uint64_t before[LEDGER_GPUS];
    size_t grown = 0;
    for (; grown < count; grown++) {
        struct reservation *reservation = reservation_set_join(set, &sizes[grown].gpu, error);
        before[grown] = reservation ? reservation_size(reservation) : 0;
        if (!reservation || (sizes[grown].bytes > before[grown] &&
                             !reservation_resize(reservation, sizes[grown].bytes, error)))
            break;
    }
    int cause = errno;
    struct error ignored;
    for (size_t i = 0; i < grown; i++)
        reservation_resize(reservation_set_find(set, &sizes[i].gpu),
                           grown == count ? sizes[i].bytes : before[i], &ignored);
    close_empty(set);
    *failed = grown;
    errno = cause;
    return grown == count;
}

void reservation_set_poll(struct reservation_set *set, struct pollfd *polled, size_t count, int64_t due)
{
    struct pollfd all[CALLERS_POLLED_MAX + LEDGER_GPUS];
    count = min_u64(count, CALLERS_POLLED_MAX);
    for (size_t i = 0; i < count + set->count; i++)
        all[i] = (struct pollfd){i < count ? polled[i].fd : reservation_fd(set->items[i - count].reservation),
                                 POLLIN, 0};
    int64_t wait = max_i64((set->count ? min_i64(due, set->serve_due) : due) - clock_ns(CLOCK_MONOTONIC), 0);
    ppoll(all, count + set->count, &(struct timespec){wait / SECOND, wait % SECOND}, NULL);
    for (size_t i = 0; i < count; i++)
        polled[i].revents = all[i].revents;
    /* A job can truncate its ledger, and the reservations read it. */
    for (int level = 0; set->count && level < set->hierarchy.depth; level++)
        ledger_guard(&set->hierarchy.levels[level]);
    int64_t pause = SECOND;
    for (size_t i = 0; i < set->count; i++)
        pause = min_i64(pause, reservation_serve(set->items[i].reservation));
    set->serve_due = clock_ns(CLOCK_MONOTONIC) + pause;
}

enum keeper_answer {
    NO_KEEPER,
    KEEPER_LACKS_SOME,
    KEEPER_HOLDS_ALL
};

static enum keeper_answer ask_keepers(const struct reservation_set *set)
{
    struct record_list records;
    records_read_node_dir(&records);
    enum keeper_answer answer = NO_KEEPER;
    for (const struct record *record = records.items; record < records.items + records.count; record++) {
        if (record->header.quota != set->hierarchy.levels->identity || !record->header.keeper.pid ||
            answer == KEEPER_HOLDS_ALL)
            continue;
        answer = KEEPER_HOLDS_ALL;
        for (size_t i = 0; i < set->count; i++) {
            const struct record_gpu *gpu = record_gpu(record, &set->items[i].gpu);
            if (reservation_size(set->items[i].reservation) && !(gpu && gpu->reserved))
                answer = KEEPER_LACKS_SOME;
        }
    }
    records_free(&records);
    return answer;
}

bool reservation_set_pass_to_keeper(struct reservation_set *set, struct error *error)
{
    int64_t deadline = clock_ns(CLOCK_MONOTONIC) + PASS_TIME_MAX;
    enum keeper_answer answer = KEEPER_HOLDS_ALL;
    while (set->count && (answer = ask_keepers(set)) == KEEPER_LACKS_SOME) {
        int64_t now = clock_ns(CLOCK_MONOTONIC);
        if (now > deadline)
            return fail(error,
                        "the keeper of the quota %s has not taken the reservation over; is it stopped?",
                        quota_label(set->path).text);
        reservation_set_poll(set, NULL, 0, now + PASS_CHECK_INTERVAL);
    }
    if (answer == NO_KEEPER)
        log_msg(
            "note: gpuquota run did not start this job, so the memory is held only from its next allocation");
    return true;
}

static struct reservation *join_for_swap(void *set, int level, const struct gpu_id *gpu, struct error *error)
{
    (void)level;
    return reservation_set_join(set, gpu, error);
}

struct swap_room reservation_set_swap_room(struct reservation_set *set)
{
    return (struct swap_room){.hierarchy = &set->hierarchy,
                              .depth = 1,
                              .node_dir = set->node_dir,
                              .join = join_for_swap,
                              .context = set};
}

void reservation_set_close(struct reservation_set *set)
{
    while (set->count)
        reservation_close(set->items[--set->count].reservation);
    hierarchy_close(&set->hierarchy);
}
