#include "cli/set_reserve.h"

#include <string.h>
#include <unistd.h>

#include "cli/gpu_limits.h"
#include "cli/reservations.h"
#include "node/quotas.h"
#include "node/records.h"
#include "quota/queue.h"
#include "util/math.h"

struct size_list {
    size_t count;
    struct reservation_size items[LEDGER_GPUS];
};

static void add_gpu(struct size_list *list, const struct gpu_id *id)
{
    for (size_t i = 0; i < list->count; i++)
        if (gpu_id_equal(&list->items[i].gpu, id))
            return;
    if (list->count < LEDGER_GPUS)
        list->items[list->count++].gpu = *id;
}

/* A size for every GPU means those that the job was placed on, has reserved on, or has used. */
static bool list_gpus(struct size_list *list, const struct ledger *ledger, const struct limits *amounts,
                      struct error *error)
{
    for (int entry = 0; entry < ledger_gpu_count(ledger); entry++) {
        struct gpu_id id;
        struct totals totals = {0};
        if (!ledger_gpu_id(ledger, entry, &id) || ledger_gpu_is_closed(ledger, &id))
            continue;
        ledger_totals(ledger, entry, &totals);
        if (ledger_reserved(ledger, entry) || ledger_gave_up_reservation(ledger, entry) ||
            (amounts->memory & ~LIMIT_NONE && (ledger_is_placed(ledger) || totals.peak)))
            add_gpu(list, &id);
    }
    if (!amounts->gpu_limit_count && (list->count || !(amounts->memory & ~LIMIT_NONE)))
        return true;
    static struct visible_gpus gpus;
    if (!list_all_gpus(&gpus, error))
        return false;
    struct limits named = *amounts;
    named.memory = gpus.count == 1 ? amounts->memory : 0;
    for (size_t i = 0; i < gpus.count; i++)
        if (limits_value_on(&named, &gpus.items[i]->id))
            add_gpu(list, &gpus.items[i]->id);
    return list->count || fail(error, "the quota %s has not used a GPU yet; name one, as in --reserve 0=4G",
                               quota_label(ledger->path).text);
}

static bool check_cap(const struct reservation_set *set, const struct reservation_size *size,
                      struct error *error)
{
    const struct ledger *ledger = set->hierarchy.levels;
    uint64_t cap = amount_bytes(ctx->config.file.max_reserve, size->gpu.size);
    if (!cap || is_administrator())
        return true;
    struct record_list records;
    records_read_node_dir(&records);
    struct user_reserved reserved = user_reserved_bytes(
        &records, geteuid(), ledger->identity, hierarchy_scope(&set->hierarchy, 0), &size->gpu, size->bytes);
    records_free(&records);
    return user_reserved_fits(reserved, cap) ||
           fail(error,
                "cannot reserve %s on %s: the config file lets this user reserve %s there, and their other "
                "jobs have %s",
                size_text(size->bytes).text, gpu_label(&size->gpu).text, size_text(cap).text,
                size_text(reserved.without).text);
}

static bool find_size(const struct reservation_set *set, const struct limits *change, uint64_t before,
                      struct reservation_size *size, struct error *error)
{
    const struct ledger *ledger = set->hierarchy.levels;
    const struct gpu_id *id = &size->gpu;
    struct limits amounts = reserve_as_limits(&change->reserve), stored;
    ledger_read_limits(ledger, &stored);
    uint64_t parent_limit = hierarchy_parent_limit(&set->hierarchy, 0, id);
    uint64_t new_limit = limits_value_on(change, id), limit = ledger_limit(ledger, id, parent_limit);
    if (new_limit || change->memory & LIMIT_NONE)
        limit = new_limit ? amount_bytes(new_limit, parent_limit) + stored.headroom : NO_LIMIT;
    if (!amounts.memory && !limits_value_on(&amounts, id)) {
        size->bytes = min_u64(before, limit) & ~(LEDGER_PAGE - 1);
        return true;
    }
    size->bytes = amount_bytes(limits_value_on(&amounts, id), parent_limit) & ~(LEDGER_PAGE - 1);
    if (ledger_gpu_is_closed(ledger, id))
        return fail(error, "%s is closed to the quota %s, which was placed on other GPUs", gpu_label(id).text,
                    quota_label(ledger->path).text);
    if (size->bytes > limit)
        return fail(error,
                    "the reservation of %s is more than the memory limit of %s on %s; give --memory too",
                    size_text(size->bytes).text, size_text(limit).text, gpu_label(id).text);
    return size->bytes <= before || check_cap(set, size, error);
}

static bool pass_new_to_keeper(struct reservation_set *set, const struct size_list *before,
                               struct error *error)
{
    bool has_new = false;
    for (size_t i = 0; i < before->count; i++)
        has_new |= !before->items[i].bytes && reservation_set_find(set, &before->items[i].gpu);
    return !has_new || reservation_set_pass_to_keeper(set, error);
}

static bool store(struct ledger *ledger, const struct limits *change, struct error *error)
{
    return ledger_change_limits(ledger, change, LIMITS_UPDATE) ||
           fail(error, "the ledger %s has no room for more than %d limits for single GPUs", ledger->path,
                GPU_LIMITS_MAX);
}

/* A lower limit has lowered the reservation, so the stored setting has to follow. */
static struct limits with_lowered_reserve(const struct ledger *ledger, const struct limits *change,
                                          const struct size_list *before, const struct size_list *after)
{
    struct limits result = *change, stored;
    if (limits_give_reserve(change))
        return result;
    ledger_read_limits(ledger, &stored);
    struct reserve *reserve = &result.reserve;
    bool is_uniform = !stored.reserve.gpu_count && !change->gpu_limit_count;
    for (size_t i = 0; i < after->count; i++) {
        const struct reservation_size *size = &after->items[i];
        is_uniform &= size->bytes == after->items[0].bytes;
        if (size->bytes >= before->items[i].bytes || reserve->gpu_count == GPU_LIMITS_MAX)
            continue;
        struct gpu_limit *entry = &reserve->gpus[reserve->gpu_count++];
        *entry = (struct gpu_limit){
            {.digits = 2 * sizeof size->gpu.uuid, .index = (int32_t)size->gpu.instance}, size->bytes};
        memcpy(entry->gpu.uuid, size->gpu.uuid, sizeof entry->gpu.uuid);
    }
    if (is_uniform && reserve->gpu_count)
        *reserve = (struct reserve){.amount = after->items[0].bytes};
    reserve->max = stored.reserve.max;
    return result;
}

static bool resize_and_store(struct reservation_set *set, const struct limits *change, struct error *error)
{
    static struct size_list before, grown, after;
    struct limits amounts = reserve_as_limits(&change->reserve);
    struct error ignored;
    size_t failed;
    if (!list_gpus(&after, set->hierarchy.levels, &amounts, error))
        return false;
    before = grown = after;
    for (size_t i = 0; i < after.count; i++) {
        const struct reservation *reservation = reservation_set_join(set, &after.items[i].gpu, error);
        if (!reservation)
            return false;
        before.items[i].bytes = reservation_size(reservation);
        if (!find_size(set, change, before.items[i].bytes, &after.items[i], error))
            return false;
        grown.items[i].bytes = max_u64(before.items[i].bytes, after.items[i].bytes);
    }
    if (!reservation_set_resize(set, grown.items, grown.count, &failed, error))
        return false;
    struct limits complete = with_lowered_reserve(set->hierarchy.levels, change, &before, &after);
    bool is_stored =
        pass_new_to_keeper(set, &before, error) && store(set->hierarchy.levels, &complete, error);
    reservation_set_resize(set, is_stored ? after.items : before.items, after.count, &failed, &ignored);
    return is_stored;
}

/* The quota takes the memory when it wakes, and would wait for ever for more than it can have. */
static bool store_for_waking(struct reservation_set *set, const struct limits *change, struct error *error)
{
    static struct size_list before, after;
    struct ledger *ledger = set->hierarchy.levels;
    struct limits amounts = reserve_as_limits(&change->reserve);
    if (!list_gpus(&after, ledger, &amounts, error))
        return false;
    before = after;
    for (size_t i = 0; i < after.count; i++) {
        const struct gpu_id *id = &after.items[i].gpu;
        uint64_t most = hierarchy_parent_limit(&set->hierarchy, 0, id);
        int entry = ledger_find_gpu(ledger, id);
        before.items[i].bytes =
            entry >= 0 && ledger_gave_up_reservation(ledger, entry) ? ledger_reserve(ledger, id, most) : 0;
        if (!find_size(set, change, before.items[i].bytes, &after.items[i], error))
            return false;
        if (after.items[i].bytes > max_u64(most, before.items[i].bytes))
            return fail(error, "%s can never fit: the quota %s can have at most %s on %s",
                        size_text(after.items[i].bytes).text, quota_label(ledger->path).text,
                        size_text(most).text, gpu_label(id).text);
    }
    struct limits complete = with_lowered_reserve(ledger, change, &before, &after);
    if (!store(ledger, &complete, error))
        return false;
    for (size_t i = 0; i < after.count; i++) {
        int entry = ledger_add_gpu(ledger, &after.items[i].gpu);
        if (entry >= 0)
            ledger_note_given_up(ledger, entry, after.items[i].bytes != 0);
    }
    return true;
}

/* The quota may wake, or be suspended, at any point of this. */
static bool change_reserve(struct reservation_set *set, const struct limits *change, struct error *error)
{
    const struct ledger *ledger = set->hierarchy.levels;
    if (ledger_has_suspension_flag(ledger, SUSPENSION_GAVE_UP)) {
        bool is_stored = store_for_waking(set, change, error);
        if (!is_stored || ledger_has_suspension_flag(ledger, SUSPENSION_GAVE_UP))
            return is_stored;
    }
    if (!resize_and_store(set, change, error))
        return false;
    struct swap_room room = reservation_set_swap_room(set);
    if (ledger_has_suspension_flag(ledger, SUSPENSION_GAVE_UP))
        swap_room_settle(&room);
    return true;
}

bool change_limits_and_reserve(struct ledger *ledger, const struct limits *change, struct error *error)
{
    static struct reservation_set set;
    if (!limits_give_reserve(change) && !(limits_have_memory(change) && ledger_wants_reserve(ledger)))
        return store(ledger, change, error);
    set.path = ledger->path;
    bool is_changed = reservation_set_open(&set, error) && change_reserve(&set, change, error);
    reservation_set_close(&set);
    return is_changed;
}
