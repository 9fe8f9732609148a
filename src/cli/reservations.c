#include "cli/reservations.h"

#include <errno.h>
#include <string.h>

#include "node/quotas.h"
#include "quota/node_dir.h"
#include "util/clock.h"
#include "util/math.h"

enum {
    CALLERS_POLLED_MAX = 8
};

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
    return hierarchy_open(&set->hierarchy, &config, error);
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
