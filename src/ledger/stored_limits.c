/* Changes and reads the limits in a ledger's header. */
#include <string.h>

#include "ledger/internal.h"
#include "util/hash.h"
#include "util/math.h"

/* The memory limits and the reservation are both stored in this form. */
struct stored_amounts {
    _Atomic uint64_t *general;
    _Atomic uint32_t *count;
    struct ledger_gpu_limit *entries;
};

static struct stored_amounts stored_memory(struct ledger_header *header)
{
    return (struct stored_amounts){&header->memory, &header->gpu_limit_count, header->gpu_limits};
}

static struct stored_amounts stored_reserve(struct ledger_header *header)
{
    struct ledger_placement *placement = &header->placement;
    return (struct stored_amounts){&placement->reserve, &placement->gpu_reserve_count,
                                   placement->gpu_reserves};
}

static uint32_t entry_count(struct stored_amounts stored)
{
    return min_u64(*stored.count, GPU_LIMITS_MAX);
}

static uint64_t gpu_limit_key(const struct gpu_limit *entry)
{
    return hash_bytes(&entry->gpu, sizeof entry->gpu);
}

static struct ledger_gpu_limit *claim_entry(struct stored_amounts stored, const struct gpu_limit *wanted)
{
    for (uint32_t i = 0; i < GPU_LIMITS_MAX; i++) {
        struct ledger_gpu_limit *entry = &stored.entries[i];
        uint64_t seen = 0;
        if (atomic_compare_exchange_strong(&entry->key, &seen, gpu_limit_key(wanted)) ||
            seen == gpu_limit_key(wanted)) {
            if (!entry->amount)
                entry->gpu = wanted->gpu;
            atomic_raise(stored.count, i + 1);
            return entry;
        }
    }
    return NULL;
}

static void clear_other_entries(struct stored_amounts stored, const struct limits *limits)
{
    for (uint32_t i = 0; i < entry_count(stored); i++) {
        bool kept = false;
        for (uint32_t j = 0; j < limits->gpu_limit_count; j++)
            kept |= stored.entries[i].key == gpu_limit_key(&limits->gpu_limits[j]);
        if (!kept)
            stored.entries[i].amount = 0;
    }
}

static bool overrides(enum limits_change change, uint64_t current, uint64_t given)
{
    return change == LIMITS_REPLACE || (given && (change == LIMITS_UPDATE || !current));
}

static bool change_amounts(struct stored_amounts stored, const struct limits *limits,
                           enum limits_change change)
{
    for (uint32_t i = 0; i < limits->gpu_limit_count; i++) {
        struct ledger_gpu_limit *entry = claim_entry(stored, &limits->gpu_limits[i]);
        if (!entry)
            return false;
        if (overrides(change, entry->amount, limits->gpu_limits[i].amount))
            entry->amount = limits->gpu_limits[i].amount;
    }
    if (overrides(change, *stored.general, limits->memory))
        *stored.general = limits->memory;
    if (change == LIMITS_REPLACE || (change == LIMITS_UPDATE && limits->memory))
        clear_other_entries(stored, limits);
    return true;
}

static void read_amounts(struct stored_amounts stored, struct limits *limits)
{
    limits->memory = *stored.general;
    for (uint32_t i = 0; i < entry_count(stored); i++) {
        uint64_t amount = stored.entries[i].amount;
        if (amount)
            limits->gpu_limits[limits->gpu_limit_count++] = (struct gpu_limit){stored.entries[i].gpu, amount};
    }
}

static uint64_t stored_amount_on(struct stored_amounts stored, const struct gpu_id *gpu)
{
    struct best_match best = {*stored.general, -1};
    for (uint32_t i = 0; i < entry_count(stored); i++)
        best_match_consider(&best, &stored.entries[i].gpu, stored.entries[i].amount, gpu);
    return best.amount;
}

static bool change_memory(struct ledger_header *header, const struct limits *limits,
                          enum limits_change change)
{
    if (!change_amounts(stored_memory(header), limits, change))
        return false;
    if (limits_have_memory(limits))
        header->memory_was_set = 1;
    return true;
}

static bool change_reserve(struct ledger_header *header, const struct limits *limits,
                           enum limits_change change)
{
    struct stored_amounts stored = stored_reserve(header);
    if (change == LIMITS_FILL && (*stored.general || *stored.count))
        return true;
    if (limits_give_reserve(limits))
        header->placement.max_reserve = limits->reserve.max;
    struct limits amounts = reserve_as_limits(&limits->reserve);
    return change_amounts(stored, &amounts, change);
}

/* Only the config file gives these, so whoever writes them at the same time writes the same. */
static void change_total_and_gpus(struct ledger_header *header, const struct limits *limits,
                                  enum limits_change change)
{
    if (overrides(change, header->total, limits->total))
        header->total = limits->total;
    if (!overrides(change, header->allowed.is_given, limits->allowed.is_given))
        return;
    if (limits->allowed.is_given) {
        memcpy(header->allowed.gpus, limits->allowed.gpus, sizeof header->allowed.gpus);
        header->allowed.count = limits->allowed.count;
    }
    __atomic_store_n(&header->allowed.is_given, limits->allowed.is_given, __ATOMIC_SEQ_CST);
}

/* Limits that an older release can express must hash as they do there, since both may share a ledger. */
static uint64_t limits_hash(const struct limits *limits)
{
    size_t size = limits->idle_suspend                        ? sizeof *limits
                  : limits->total || limits->allowed.is_given ? offsetof(struct limits, idle_suspend)
                  : limits_give_reserve(limits)               ? offsetof(struct limits, total)
                                                              : offsetof(struct limits, reserve);
    return hash_bytes(limits, size);
}

static void change_compute(struct ledger_header *header, const struct limits *limits,
                           enum limits_change change)
{
    for (int i = 0; i < INDEXED_SHARES_MAX && (change != LIMITS_FILL || !header->compute); i++) {
        if (overrides(change, header->compute_by_index[i], limits->compute_by_index[i]) ||
            (change == LIMITS_UPDATE && limits->compute))
            header->compute_by_index[i] = limits->compute_by_index[i];
        if (limits->compute_by_index[i])
            header->is_timed = 1;
    }
    if (overrides(change, header->compute, limits->compute))
        header->compute = limits->compute;
    if (limits->compute || limits->options[OPTION_TIMING] == OPTION_ON)
        header->is_timed = 1;
}

uint32_t ledger_option(const struct ledger *ledger, enum quota_option option)
{
    return ledger_load_u32(ledger, &ledger->file->header.options[option]);
}

/* The index that the GPU's entry has, which is the one that its limits were given for. A later process may
 * number the GPUs differently. */
static int32_t stored_index(const struct ledger *ledger, const struct gpu_id *gpu)
{
    int entry = ledger_find_gpu(ledger, gpu);
    int32_t index = entry < 0 ? -1 : gpu_entry(ledger, entry)->id.index;
    return index < 0 ? gpu->index : index;
}

static uint32_t indexed_share(const struct ledger_header *header, int32_t index)
{
    return (uint32_t)index < INDEXED_SHARES_MAX ? header->compute_by_index[index] : 0;
}

uint32_t ledger_compute_share(const struct ledger *ledger, const struct gpu_id *gpu)
{
    const struct ledger_header *header = &ledger->file->header;
    if (ledger->is_multi_user) /* the config file gives no shares by index */
        return min_u64(ledger_load_u32(ledger, &header->compute), SHARE_WHOLE);
    uint32_t share = indexed_share(header, gpu->index), any = 0;
    for (int index = 0; index < INDEXED_SHARES_MAX; index++)
        any |= header->compute_by_index[index];
    uint32_t stored = any ? indexed_share(header, stored_index(ledger, gpu)) : 0;
    share = share ? share : header->compute;
    return min_u64(stored && (!share || stored < share) ? stored : share, SHARE_WHOLE);
}

bool ledger_has_limit_for_index(const struct ledger *ledger, int32_t index)
{
    struct ledger_header *header = &ledger->file->header;
    for (uint32_t i = 0; i < entry_count(stored_memory(header)); i++)
        if (header->gpu_limits[i].amount && !header->gpu_limits[i].gpu.digits &&
            header->gpu_limits[i].gpu.index == index)
            return true;
    return indexed_share(header, index);
}

bool ledger_was_given(const struct ledger *ledger, const struct limits *limits)
{
    return ledger->file->header.replaced_by == limits_hash(limits);
}

void ledger_note_container_start(struct ledger *ledger, uint64_t start_id)
{
    if (atomic_exchange(&ledger->file->header.container_start, start_id) != start_id)
        for (int gpu = 0, count = ledger_gpu_count(ledger); gpu < count; gpu++)
            gpu_entry(ledger, gpu)->id.index = -1;
}

bool ledger_change_limits(struct ledger *ledger, const struct limits *limits, enum limits_change change)
{
    struct ledger_header *header = &ledger->file->header;
    uint64_t hash = limits_hash(limits);
    if (change == LIMITS_REPLACE && header->replaced_by == hash)
        return true;
    if (change == LIMITS_FORCE)
        change = LIMITS_REPLACE;

    bool may_change_memory = change != LIMITS_FILL || !header->memory_was_set;
    if (change != LIMITS_FILL || (may_change_memory && !header->compute && limits_have_any(limits))) {
        for (int i = 0; i < OPTIONS_MAX; i++)
            if (overrides(change, header->options[i], limits->options[i]))
                header->options[i] = limits->options[i];
        if (overrides(change, header->headroom, limits->headroom))
            header->headroom = limits->headroom;
    }
    if (overrides(change, header->options[OPTION_PRIORITY], limits->options[OPTION_PRIORITY]))
        header->options[OPTION_PRIORITY] = limits->options[OPTION_PRIORITY];
    if (overrides(change, header->schedule.idle_suspend, limits->idle_suspend))
        header->schedule.idle_suspend = limits->idle_suspend;
    uint32_t old_share = header->compute;
    change_compute(header, limits, change);
    change_total_and_gpus(header, limits, change);
    bool has_room = (!may_change_memory || change_memory(header, limits, change)) &&
                    change_reserve(header, limits, change);
    for (int gpu = 0; gpu == 0 || gpu < ledger_gpu_count(ledger); gpu++) {
        gpu_entry(ledger, gpu)->limit_changes++;
        if (header->compute > old_share)
            gpu_entry(ledger, gpu)->paid_until = 0; /* it was computed with the old share */
    }
    if (has_room && change == LIMITS_REPLACE)
        header->replaced_by = hash;
    return has_room;
}

void ledger_read_limits(const struct ledger *ledger, struct limits *limits)
{
    struct ledger_header *header = &ledger->file->header;
    struct limits reserved = {0};
    *limits = (struct limits){.headroom = header->headroom, .compute = header->compute};
    for (int i = 0; i < OPTIONS_MAX; i++)
        limits->options[i] = header->options[i];
    for (int i = 0; i < INDEXED_SHARES_MAX; i++)
        limits->compute_by_index[i] = header->compute_by_index[i];
    read_amounts(stored_memory(header), limits);
    read_amounts(stored_reserve(header), &reserved);
    reserve_from_limits(&limits->reserve, &reserved);
    limits->reserve.max = header->placement.max_reserve;
    limits->total = header->total & ~LIMIT_NONE;
    limits->idle_suspend = (uint64_t)ledger_idle_suspend(ledger);
    if (header->allowed.is_given)
        limits->allowed = header->allowed;
    limits->allowed.count = min_u64(limits->allowed.count, GPU_LIMITS_MAX);
}

static uint64_t with_headroom(const struct ledger_header *header, uint64_t bytes)
{
    return (bytes + min_u64(header->headroom, LIMIT_FRACTION)) & ~(LEDGER_PAGE - 1);
}

uint64_t ledger_total_limit(const struct ledger *ledger)
{
    uint64_t total = ledger->file->header.total;
    return total && total < LIMIT_FRACTION ? with_headroom(&ledger->file->header, total) : NO_LIMIT;
}

static uint64_t limit_for(struct ledger_header *header, const struct gpu_id *gpu, uint64_t parent_limit)
{
    uint64_t amount = stored_amount_on(stored_memory(header), gpu);
    if (!amount || amount & LIMIT_NONE)
        return NO_LIMIT;
    return with_headroom(header, amount_bytes(amount, parent_limit));
}

uint64_t ledger_limit(const struct ledger *ledger, const struct gpu_id *gpu, uint64_t parent_limit)
{
    struct ledger_header *header = &ledger->file->header;
    if (ledger_gpu_is_closed(ledger, gpu))
        return 0;
    uint64_t limit = min_u64(limit_for(header, gpu, parent_limit), ledger_total_limit(ledger));
    if (!header->gpu_limit_count)
        return limit;
    struct gpu_id stored = *gpu;
    stored.index = stored_index(ledger, gpu);
    return stored.index == gpu->index ? limit : min_u64(limit, limit_for(header, &stored, parent_limit));
}

bool ledger_wants_reserve(const struct ledger *ledger)
{
    const struct ledger_placement *placement = &ledger->file->header.placement;
    uint64_t any = ledger_load_u64(ledger, &placement->reserve) & ~LIMIT_NONE;
    /* An entry that has been taken off stays in the table, with an amount of 0. */
    uint32_t count = min_u64(ledger_load_u32(ledger, &placement->gpu_reserve_count), GPU_LIMITS_MAX);
    for (uint32_t i = 0; !any && i < count; i++)
        any = ledger_load_u64(ledger, &placement->gpu_reserves[i].amount);
    return any;
}

int64_t ledger_idle_suspend(const struct ledger *ledger)
{
    uint64_t stored = ledger_load_u64(ledger, &ledger->file->header.schedule.idle_suspend);
    return stored & LIMIT_NONE ? 0 : (int64_t)stored;
}

uint64_t ledger_reserve(const struct ledger *ledger, const struct gpu_id *gpu, uint64_t parent_limit)
{
    struct ledger_header *header = &ledger->file->header;
    uint64_t bytes = amount_bytes(stored_amount_on(stored_reserve(header), gpu), parent_limit);
    uint64_t max = header->placement.max_reserve;
    if (!bytes)
        return 0;
    if (max)
        bytes = min_u64(bytes, amount_bytes(max, gpu->size));
    return min_u64(bytes, ledger_limit(ledger, gpu, parent_limit)) & ~(LEDGER_PAGE - 1);
}

uint64_t ledger_reserve_cap(const struct ledger *ledger, const struct gpu_id *gpu)
{
    struct ledger_header *header = &ledger->file->header;
    uint64_t cap = amount_bytes(header->placement.max_reserve, gpu->size);
    return amount_bytes(stored_amount_on(stored_reserve(header), gpu), 0) > cap ? cap : 0;
}

bool ledger_assign_gpus(struct ledger *ledger, const struct gpu_id *gpus, size_t count)
{
    struct ledger_placement *placement = &ledger->file->header.placement;
    for (size_t i = 0; i < count; i++) {
        int gpu = ledger_add_gpu(ledger, &gpus[i]);
        if (gpu < 0)
            return false;
        placement->assigned[gpu / 64] |= UINT64_C(1) << gpu % 64;
    }
    placement->is_placed = 1;
    for (int gpu = 0; gpu < ledger_gpu_count(ledger); gpu++)
        gpu_entry(ledger, gpu)->limit_changes++;
    return true;
}

bool ledger_is_placed(const struct ledger *ledger)
{
    return ledger->file->header.placement.is_placed;
}

bool ledger_gpu_is_closed(const struct ledger *ledger, const struct gpu_id *gpu)
{
    if (!gpu_is_allowed(&ledger->file->header.allowed, gpu))
        return true;
    if (!ledger_is_placed(ledger))
        return false;
    int entry = ledger_find_gpu(ledger, gpu);
    return entry < 0 || !(ledger->file->header.placement.assigned[entry / 64] >> entry % 64 & 1);
}
