#include "quota/total.h"

#include "quota/neighbours.h"
#include "util/math.h"

/* What the quota takes of one GPU, given that so much is charged there. */
static uint64_t with_reservations(const struct ledger *levels, int level, const struct gpu_id *gpu,
                                  bool is_requested, uint64_t charged, const char *node_dir)
{
    const struct ledger *quota = &levels[level];
    struct neighbours neighbours = neighbours_read(node_dir, gpu, NULL);
    uint64_t bytes = is_requested ? charged + neighbours_unused_inside(&neighbours, levels, level)
                                  : max_u64(charged + neighbours_unused_inside(&neighbours, quota, 0),
                                            neighbours_size_of(&neighbours, quota));
    neighbours_free(&neighbours);
    return bytes;
}

struct total_use total_use(const struct ledger *levels, int level, const struct gpu_id *gpu,
                           const char *node_dir)
{
    const struct ledger *quota = &levels[level];
    bool may_reserve = node_dir && (ledger_has_inner_reservations(quota) || ledger_wants_reserve(quota));
    struct total_use use = {0};
    for (int entry = 0; entry < ledger_gpu_count(quota); entry++) {
        struct gpu_id id;
        struct totals totals = {0};
        if (!ledger_gpu_id(quota, entry, &id))
            continue;
        use.is_damaged |= ledger_gpu_is_counted(quota, entry) && !ledger_totals(quota, entry, &totals);
        uint64_t charged = totals.used + totals.pending;
        use.pending += totals.pending;
        use.bytes += may_reserve
                         ? with_reservations(levels, level, &id, gpu_id_equal(&id, gpu), charged, node_dir)
                         : charged;
    }
    return use;
}

static void reap(struct ledger *ledger, const struct ctl_file *ctl, bool may_wait)
{
    for (int entry = 0; entry < ledger_gpu_count(ledger); entry++)
        if (ledger_gpu_is_counted(ledger, entry) && (!may_wait || ledger_reap_is_due(ledger, entry)))
            ledger_reap(ledger, entry, NULL, ctl);
}

void total_reap(struct ledger *ledger, const struct ctl_file *ctl)
{
    reap(ledger, ctl, false);
}

uint64_t total_exiting_bytes(const struct ledger *ledger, const struct ledger_slot *own)
{
    uint64_t bytes = 0;
    for (int entry = 0; entry < ledger_gpu_count(ledger); entry++)
        if (ledger_gpu_is_counted(ledger, entry))
            bytes += ledger_exiting_bytes(ledger, entry, own);
    return bytes;
}

bool hierarchy_has_total(const struct hierarchy *hierarchy)
{
    for (int level = 0; level < hierarchy->depth; level++)
        if (ledger_total_limit(&hierarchy->levels[level]) != NO_LIMIT)
            return true;
    return false;
}

void hierarchy_reap_totals(struct hierarchy *hierarchy, const struct ctl_file *ctl)
{
    for (struct ledger *ledger = hierarchy->levels; ledger < hierarchy->levels + hierarchy->depth; ledger++)
        if (ledger_total_limit(ledger) != NO_LIMIT)
            reap(ledger, ctl, !ledger->is_copy);
}

uint64_t hierarchy_total_room(const struct hierarchy *hierarchy, const struct gpu_id *gpu,
                              const char *node_dir)
{
    uint64_t room = NO_LIMIT;
    for (int level = 0; level < hierarchy->depth; level++) {
        uint64_t total = ledger_total_limit(&hierarchy->levels[level]);
        if (total != NO_LIMIT)
            room = min_u64(room,
                           saturating_sub(total, total_use(hierarchy->levels, level, gpu, node_dir).bytes));
    }
    return room;
}
