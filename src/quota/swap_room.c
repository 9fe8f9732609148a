#include "quota/swap_room.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "quota/offer.h"
#include "util/math.h"

#define STEP_TIME_MAX (100 * MILLISECOND)
#define OVERTAKE_AFTER (3 * SECOND)

/* A place in the queue, for one level. The arrays are by the record's GPUs. */
struct swap_waiter {
    struct swap_room *room;
    int level;
    bool is_queued;
    int64_t has_room_since; /* while it is behind others; else 0 */
    struct own_record record;
    struct queue queue;
    struct reservation *reservations[LEDGER_GPUS];
    uint64_t needed[LEDGER_GPUS], configured[LEDGER_GPUS];
};

static uint64_t configured_size(const struct hierarchy *hierarchy, int level, const struct gpu_id *gpu)
{
    uint64_t parent_limit = hierarchy_parent_limit(hierarchy, level, gpu);
    return min_u64(ledger_reserve(&hierarchy->levels[level], gpu, parent_limit),
                   parent_limit & ~(LEDGER_PAGE - 1));
}

static uint64_t used_bytes(const struct ledger *ledger, const struct gpu_id *gpu)
{
    struct totals totals = {0};
    int entry = ledger_find_gpu(ledger, gpu);
    if (entry >= 0)
        ledger_totals(ledger, entry, &totals);
    return totals.used;
}

/* ---- Giving up */

bool swap_room_is_unsettled(const struct ledger *ledger)
{
    return ledger_has_suspension_flag(ledger, SUSPENSION_ENLARGED) ||
           (desired_state(ledger_desired(ledger)) >= DESIRED_IDLE &&
            !ledger_has_suspension_flag(ledger, SUSPENSION_GAVE_UP));
}

static bool is_suspended(const struct hierarchy *hierarchy, int level, const struct members *members)
{
    const struct ledger *ledger = &hierarchy->levels[level];
    bool is_asked = desired_state(ledger_desired(ledger)) == DESIRED_IDLE ||
                    (members->count && ledger_idle_suspend(ledger));
    for (int outer = level; outer < hierarchy->depth; outer++)
        is_asked |= desired_state(ledger_desired(&hierarchy->levels[outer])) == DESIRED_SUSPENDED;
    struct slot_info unused;
    return is_asked && members->in_state[MEMBER_SUSPENDED] == members->count &&
           !ledger_find_non_member(ledger, &unused);
}

/* Returns whether every reservation could be reached. */
static bool shrink(struct swap_room *room, int level, bool gives_up)
{
    struct ledger *ledger = &room->hierarchy->levels[level];
    bool is_done = true;
    for (int entry = 0; entry < ledger_gpu_count(ledger); entry++) {
        struct gpu_id id;
        struct error ignored;
        if (!ledger_reserved(ledger, entry) || !ledger_gpu_id(ledger, entry, &id))
            continue;
        struct reservation *reservation = room->join(room->context, level, &id, &ignored);
        uint64_t size = gives_up ? 0 : configured_size(room->hierarchy, level, &id);
        if (gives_up)
            ledger_note_given_up(ledger, entry, true);
        if (reservation && size < reservation_size(reservation))
            reservation_resize(reservation, size, &ignored);
        else if (reservation)
            reservation_balance(reservation, 0); /* the ledger's figure was left by a killed process */
        is_done &= reservation != NULL;
    }
    return is_done;
}

static void settle_level(struct swap_room *room, int level)
{
    struct ledger *ledger = &room->hierarchy->levels[level];
    struct members members;
    ledger_members(ledger, &members);
    if (is_suspended(room->hierarchy, level, &members)) {
        ledger_set_suspension_flag(ledger, SUSPENSION_GAVE_UP, true);
        if (shrink(room, level, true))
            ledger_set_suspension_flag(ledger, SUSPENSION_ENLARGED, false);
    } else if (ledger_has_suspension_flag(ledger, SUSPENSION_ENLARGED) &&
               !members.in_state[MEMBER_RESTORING] && shrink(room, level, false)) {
        ledger_set_suspension_flag(ledger, SUSPENSION_ENLARGED, false);
    }
}

void swap_room_settle(struct swap_room *room)
{
    for (int level = 0; level < room->depth; level++) {
        struct ledger *ledger = &room->hierarchy->levels[level];
        if (!ledger_take_lease(ledger, &room->leases[level]))
            continue;
        settle_level(room, level);
        ledger_drop_lease(ledger, &room->leases[level]);
    }
}

/* ---- The queue's driver */

static struct ledger *ledger_of(const struct swap_waiter *waiter)
{
    return &waiter->room->hierarchy->levels[waiter->level];
}

static uint64_t room_on(void *context, size_t i)
{
    const struct swap_waiter *waiter = context;
    const struct hierarchy *hierarchy = waiter->room->hierarchy;
    const struct gpu_id *id = &waiter->record.gpus[i].id;
    uint64_t room = reservation_card_free(waiter->reservations[i]) + used_bytes(ledger_of(waiter), id);
    for (int level = waiter->level; level < hierarchy->depth; level++) {
        int entry = ledger_find_gpu(&hierarchy->levels[level], id);
        room += entry < 0 ? 0 : ledger_held(&hierarchy->levels[level], entry);
    }
    bool has_spare = waiter->configured[i] >= waiter->needed[i] + waiter->room->margin;
    return min_u64(saturating_sub(room, has_spare ? 0 : waiter->room->margin), id->size);
}

/* A limit that has been lowered since leaves a running job its memory, and so it does a suspended one. */
static bool fits_in_own_limit(const struct swap_waiter *waiter, size_t i, struct error *error)
{
    const struct ledger *ledger = ledger_of(waiter);
    const struct gpu_id *id = &waiter->record.gpus[i].id;
    uint64_t used = used_bytes(ledger, id);
    uint64_t limit =
        ledger_limit(ledger, id, hierarchy_parent_limit(waiter->room->hierarchy, waiter->level, id));
    if (!waiter->room->is_alone || !waiter->needed[i] || !used || used + waiter->needed[i] <= limit ||
        ledger_option(ledger, OPTION_MODE) == MODE_WARN)
        return true;
    errno = EDQUOT;
    return fail(error, "the other processes of the quota %s use %s of its %s", quota_label(ledger->path).text,
                size_text(used).text, size_text(limit).text);
}

static bool take_memory(void *context, size_t *full, struct error *error)
{
    const struct swap_waiter *waiter = context;
    uint64_t before[LEDGER_GPUS];
    size_t count = waiter->record.header.gpu_count;
    for (*full = 0; *full < count; ++*full) {
        uint64_t size = waiter->record.gpus[*full].reserved;
        before[*full] = reservation_size(waiter->reservations[*full]);
        if (size > waiter->configured[*full])
            ledger_set_suspension_flag(ledger_of(waiter), SUSPENSION_ENLARGED, true);
        if (!fits_in_own_limit(waiter, *full, error) ||
            (size > before[*full] && !reservation_resize(waiter->reservations[*full], size, error)))
            break;
    }
    int cause = errno;
    struct error ignored;
    for (size_t i = 0; *full < count && i < *full; i++)
        reservation_resize(waiter->reservations[i], before[i], &ignored);
    errno = cause;
    return *full == count;
}

static bool place(void *context, struct error *error)
{
    (void)context, (void)error;
    return true;
}

/* ---- Taking */

static void leave_queue(struct swap_room *room)
{
    if (room->waiter) {
        queue_leave(&room->waiter->queue);
        record_withdraw(&room->waiter->record);
    }
    free(room->waiter);
    room->waiter = NULL;
}

void swap_room_leave(struct swap_room *room)
{
    leave_queue(room);
    for (int level = 0; level < room->depth; level++)
        ledger_drop_lease(&room->hierarchy->levels[level], &room->leases[level]);
    *room->waits_for.text = '\0';
}

static struct swap_waiter *new_waiter(struct swap_room *room, int level)
{
    struct swap_waiter *waiter = calloc(1, sizeof *waiter);
    if (!waiter)
        return NULL;
    const struct hierarchy *hierarchy = room->hierarchy;
    waiter->room = room;
    waiter->level = level;
    record_init(&waiter->record, room->node_dir, &hierarchy->levels[level]);
    struct record_header *header = &waiter->record.header;
    header->flags = RECORD_OF_PROCESS | RECORD_IS_WAKING | (room->is_alone ? RECORD_HAS_OWN_LIMITS : 0);
    header->scope = hierarchy_scope(hierarchy, level);
    header->parent = level + 1 < hierarchy->depth ? hierarchy->levels[level + 1].identity : 0;
    waiter->queue = (struct queue){.record = &waiter->record,
                                   .driver = {room_on, take_memory, place, waiter},
                                   .levels = &hierarchy->levels[level],
                                   .depth = hierarchy->depth - level};
    return waiter;
}

static bool add_gpu(struct swap_waiter *waiter, const struct gpu_id *id, uint64_t needed, struct error *error)
{
    struct swap_room *room = waiter->room;
    uint64_t configured = configured_size(room->hierarchy, waiter->level, id);
    uint64_t used = used_bytes(ledger_of(waiter), id), size = max_u64(configured, needed ? used + needed : 0);
    if (!size)
        return true;
    size_t i = waiter->record.header.gpu_count++;
    struct record_gpu *gpu = &waiter->record.gpus[i];
    *gpu = (struct record_gpu){
        .id = *id, .limit = NO_LIMIT, .reserved = size, .used = used, .flags = gpu->flags};
    waiter->needed[i] = needed;
    waiter->configured[i] = configured;
    return (waiter->reservations[i] = room->join(room->context, waiter->level, id, error)) != NULL;
}

/* Done anew at each step, since members end and settings change. */
static bool list_gpus(struct swap_waiter *waiter, struct error *error)
{
    const struct swap_room *room = waiter->room;
    struct ledger *ledger = ledger_of(waiter);
    struct record_header *header = &waiter->record.header;
    struct members members = {0};
    if (waiter->level == 0)
        ledger_direct_members(ledger, &members);
    const uint64_t *own = room->is_alone && waiter->level == 0 ? room->own_bytes : members.suspended;
    header->gpu_count = 0;
    for (int entry = 0; entry < ledger_gpu_count(ledger); entry++) {
        struct gpu_id id;
        if ((own[entry] || ledger_gave_up_reservation(ledger, entry)) && ledger_gpu_id(ledger, entry, &id) &&
            !add_gpu(waiter, &id, own[entry] ? own[entry] + members.restoring[entry] : 0, error))
            return false;
    }
    header->gpus_wanted = header->gpu_count;
    return true;
}

/* So it is when a suspend is undone before the reservation was given up. */
static bool has_reservations(const struct swap_waiter *waiter)
{
    struct error ignored;
    for (size_t i = 0; i < waiter->record.header.gpu_count; i++)
        if (reservation_size(waiter->reservations[i]) < waiter->record.gpus[i].reserved ||
            !fits_in_own_limit(waiter, i, &ignored))
            return false;
    return true;
}

/* The user's cap is on what the settings promise, and not on memory that the job had without a promise. */
static uint64_t max_reserve(const struct swap_waiter *waiter)
{
    struct limits limits;
    ledger_read_limits(ledger_of(waiter), &limits);
    for (size_t i = 0; i < waiter->record.header.gpu_count; i++)
        if (waiter->record.gpus[i].reserved > waiter->configured[i])
            return 0;
    return limits.reserve.max;
}

static void describe_wait(const struct swap_waiter *waiter, const struct error *refusal, struct error *text)
{
    size_t i = 0;
    while (i + 1 < waiter->record.header.gpu_count && !waiter->queue.gpus[i].ahead &&
           !waiter->queue.gpus[i].has_failed && waiter->queue.gpus[i].room >= waiter->record.gpus[i].reserved)
        i++;
    const struct record_gpu *wanted = &waiter->record.gpus[i];
    const struct queue_gpu *gpu = &waiter->queue.gpus[i];
    if (gpu->has_failed && !*refusal->text && *text->text)
        return;
    fail(text, "%s on %s: ", size_text(wanted->reserved - wanted->used).text, gpu_label(&wanted->id).text);
    if (gpu->ahead)
        fail(text, "%s%s is ahead in the queue", text->text, gpu->ahead->header.name);
    else if (gpu->exclusive)
        fail(text, "%s%s has that GPU to itself", text->text, gpu->exclusive->header.name);
    else if (*refusal->text)
        fail(text, "%s%s", text->text, refusal->text);
    else if (gpu->room >= wanted->reserved)
        fail(text, "%sthe config file lets this user reserve no more there", text->text);
    else
        fail(text, "%sonly %s is free", text->text, size_text(saturating_sub(gpu->room, wanted->used)).text);
}

/* Room that lies unused for seconds is of no use to the waiters ahead, and whoever has the memory that they
 * lack may be waiting for this job. */
static bool overtakes(struct swap_waiter *waiter)
{
    bool has_room = waiter->room->may_overtake, is_behind = false;
    for (size_t i = 0; has_room && i < waiter->record.header.gpu_count; i++) {
        const struct queue_gpu *gpu = &waiter->queue.gpus[i];
        is_behind |= gpu->ahead != NULL;
        has_room = !gpu->exclusive && room_on(waiter, i) >= waiter->record.gpus[i].reserved &&
                   user_reserved_fits(
                       gpu->of_user, amount_bytes(waiter->queue.max_reserve, waiter->record.gpus[i].id.size));
    }
    int64_t now = clock_ns(CLOCK_MONOTONIC);
    if (!has_room || !is_behind || offers_total(&(struct offer){0}, NULL, waiter->room->node_dir).host_bytes)
        waiter->has_room_since = 0;
    else if (!waiter->has_room_since)
        waiter->has_room_since = now;
    return waiter->has_room_since && now - waiter->has_room_since > OVERTAKE_AFTER &&
           take_memory(waiter, &(size_t){0}, &(struct error){""});
}

static bool step_in_queue(struct swap_waiter *waiter)
{
    struct swap_room *room = waiter->room;
    struct queue *queue = &waiter->queue;
    struct error error = {""};
    if (!list_gpus(waiter, &error)) {
        fail(&room->waits_for, "its reservation: %s", error.text);
        sleep_ns(STEP_TIME_MAX);
        return false;
    }
    if (has_reservations(waiter))
        return true;
    int priority = priority_number(hierarchy_priority(room->hierarchy));
    bool must_reorder = waiter->is_queued && priority != waiter->record.header.priority;
    waiter->record.header.priority = priority;
    queue->max_reserve = max_reserve(waiter);
    if (!waiter->is_queued)
        queue_join(queue, &(struct error){""});
    waiter->is_queued = true;
    if (must_reorder)
        queue_reorder(queue);
    enum queue_result result = queue_step(queue, &error);
    if (result == QUEUE_ADMITTED || (result == QUEUE_NO_ROOM && overtakes(waiter)))
        return true;
    if (result == QUEUE_FAILED) {
        fail(&room->waits_for, "its reservation: %s", error.text);
        leave_queue(room);
        sleep_ns(STEP_TIME_MAX);
        return false;
    }
    if (result == QUEUE_NO_ROOM)
        describe_wait(waiter, &error, &room->waits_for);
    int64_t pause = min_i64(max_i64(queue->due - clock_host_ns(), 0), STEP_TIME_MAX);
    poll(queue->polled, queue->polled_count, (int)(pause / MILLISECOND) + 1);
    return false;
}

static bool take_level(struct swap_room *room, int level)
{
    struct ledger *ledger = &room->hierarchy->levels[level];
    uint32_t signals = ledger_signal_count(ledger);
    if (room->waiter && room->waiter->level != level)
        swap_room_leave(room);
    if (!ledger_take_lease(ledger, &room->leases[level])) {
        leave_queue(room);
        ledger_await_signal(ledger, signals, STEP_TIME_MAX / 4);
        return false;
    }
    if (ledger_has_suspension_flag(ledger, SUSPENSION_ENLARGED))
        settle_level(room, level);
    room->waiter = room->waiter ? room->waiter : new_waiter(room, level);
    if (!room->waiter)
        sleep_ns(STEP_TIME_MAX);
    if (!room->waiter || !step_in_queue(room->waiter))
        return false;
    ledger_set_suspension_flag(ledger, SUSPENSION_GAVE_UP, false);
    for (int entry = 0; entry < ledger_gpu_count(ledger); entry++)
        ledger_note_given_up(ledger, entry, false);
    if (level == 0 && room->is_alone && room->own_slot)
        ledger_set_member_state(ledger, room->own_slot, MEMBER_RESTORING);
    else if (level == 0 && !room->is_alone)
        ledger_admit_members(ledger);
    swap_room_leave(room);
    return true;
}

/* The outermost first, because an inner reservation draws on an outer one. */
bool swap_room_take(struct swap_room *room)
{
    for (int level = room->depth - 1; level > 0; level--)
        if (ledger_has_suspension_flag(&room->hierarchy->levels[level], SUSPENSION_GAVE_UP) &&
            !take_level(room, level))
            return false;
    return take_level(room, 0);
}

bool find_non_member(const struct ledger *ledger, struct error *reason)
{
    struct slot_info slot;
    if (!ledger_find_non_member(ledger, &slot))
        return false;
    str_sanitize(slot.command);
    fail(reason, "process %d (%.60s) %s", slot.process.pid, slot.command,
         slot.engines & ENGINE_GRAPHICS ? "uses the GPU for graphics"
         : slot.active_at               ? "does not use the GPU through CUDA, or runs under an older gpuquota"
                                        : "runs under an older gpuquota");
    return true;
}
