/* The library's part in reservations. A job's request is tried first, and held memory is given up for it only
 * if the card has no other room. Every job, with a reservation or without, leaves alone what is owed to its
 * neighbours. */
#include "lib/memory/reserve.h"

#include "util/clock.h"
#include "util/math.h"

#define SCAN_PERIOD (20 * MILLISECOND)        /* a new reservation's job takes longer than this to start */
#define OWN_WAIT_MAX (250 * MILLISECOND)      /* for a neighbour to give back what it has found to be ours */
#define NEIGHBOUR_WAIT_MAX (20 * MILLISECOND) /* for a neighbour's hand-over to end */
#define HAND_OVER_TIME_MAX SECOND

enum {
    DRIVER_ATTEMPTS = 4
};

static uint64_t release(const struct gpu_reservations *state, uint64_t bytes)
{
    uint64_t released = 0;
    FOR_EACH_OWN (reservation, state)
        released += reservation_release(reservation, saturating_sub(bytes, released));
    return released;
}

static uint64_t next_piece(const struct gpu_reservations *state, uint64_t bytes)
{
    uint64_t size = 0;
    FOR_EACH_OWN (reservation, state)
        size = size ? size : reservation_next_piece(reservation, bytes);
    return size;
}

/* Takes memory back while it is being freed. */
struct retake {
    const struct gpu_reservations *state;
    uint64_t bytes;
    struct retrier retrier;
};

static bool try_retake(void *context)
{
    struct retake *retake = context;
    FOR_EACH_OWN (reservation, retake->state)
        retake->bytes = saturating_sub(retake->bytes, reservation_retake(reservation, retake->bytes));
    return !retake->bytes;
}

static void retake_start(struct retake *retake, const struct gpu_reservations *state, uint64_t bytes)
{
    *retake = (struct retake){.state = state, .bytes = bytes};
    FOR_EACH_OWN (reservation, state)
        reservation_note_hand_over(reservation, true);
    if (bytes)
        retrier_start(&retake->retrier, try_retake, retake);
}

static void retake_finish(struct retake *retake)
{
    if (retake->retrier.attempt)
        retrier_finish(&retake->retrier);
    FOR_EACH_OWN (reservation, retake->state)
        reservation_note_hand_over(reservation, false);
}

/* ---- Neighbours */

static struct neighbour_totals read_others(struct gpu_reservations *state, const struct ctl_file *ctl)
{
    struct neighbours neighbours = neighbours_read(runtime_node_dir(), &state->gpu->id, ctl);
    struct neighbour_totals totals =
        neighbours_total(&neighbours, state->hierarchy->levels, state->hierarchy->depth);
    neighbours_free(&neighbours);
    state->others_reserved = totals.reserved;
    state->scanned_at = clock_ns(CLOCK_MONOTONIC_COARSE);
    return totals;
}

static uint64_t others_reserved(struct gpu_reservations *state)
{
    if (clock_ns(CLOCK_MONOTONIC_COARSE) - state->scanned_at >= SCAN_PERIOD)
        read_others(state, NULL);
    return state->others_reserved;
}

uint64_t reserve_promised_inside(const struct hierarchy *hierarchy, struct gpu *gpu, int level)
{
    struct hierarchy *live = runtime_hierarchy(); /* a query passes a copy */
    struct gpu_reservations *state =
        live && ledger_has_inner_reservations(&hierarchy->levels[level]) ? reservations_on(live, gpu) : NULL;
    if (!state || !others_reserved(state))
        return 0;
    struct neighbours neighbours = neighbours_read(runtime_node_dir(), &gpu->id, NULL);
    uint64_t unused = neighbours_unused_inside(&neighbours, hierarchy->levels, level);
    neighbours_free(&neighbours);
    return unused;
}

/* How much of the card's free memory is not owed to a neighbour; negative if some of theirs is missing. The
 * driver and the files cannot be read at one instant, so what neighbours take meanwhile counts as owed. */
static int64_t spare_bytes(struct gpu_reservations *state, const struct request *request, uint64_t needed)
{
    uint64_t free_bytes = gpu_free_bytes(rm_client_of(request), request->object);
    if (free_bytes == NO_LIMIT || free_bytes >= state->others_reserved + needed)
        return INT64_MAX;
    struct ctl_file ctl = ctl_file_of(request->fd);
    struct neighbour_totals before = read_others(state, &ctl);
    if (!before.owed)
        return INT64_MAX;
    free_bytes = gpu_free_bytes(rm_client_of(request), request->object);
    struct neighbour_totals after = read_others(state, &ctl);
    uint64_t owed = after.owed + min_u64(saturating_sub(after.taken, before.taken), after.reserved);
    return owed ? (int64_t)free_bytes - (int64_t)owed : INT64_MAX;
}

static bool has_taken_what_is_owed(struct gpu_reservations *state, const struct request *request)
{
    for (int64_t deadline = 0; spare_bytes(state, request, 0) < 0;) {
        int64_t now = clock_ns(CLOCK_MONOTONIC);
        deadline = deadline ? deadline : now + MILLISECOND; /* a hand-over may just be in progress */
        if (now > deadline)
            return true;
    }
    return false;
}

/* ---- Allocating */

struct own_totals {
    uint64_t unused, held;
};

static struct own_totals own_totals(const struct gpu_reservations *state)
{
    struct own_totals totals = {0};
    FOR_EACH_OWN (reservation, state) {
        totals.unused = max_u64(totals.unused, reservation_unused(reservation));
        totals.held += reservation_held(reservation);
    }
    return totals;
}

struct attempt {
    struct gpu_reservations *state;
    struct request *request;
    enum request_result result;
    bool is_owed_to_others; /* which is why it was not tried */
};

/* Memory beyond the job's own reservation is taken only if no neighbour is owed it. */
static enum request_result try_beside_others(struct attempt *attempt)
{
    struct gpu_reservations *state = attempt->state;
    struct request *request = attempt->request;
    uint64_t beyond = saturating_sub(request->bytes, own_totals(state).unused);
    attempt->is_owed_to_others =
        beyond && spare_bytes(state, request, beyond) < (int64_t)min_u64(beyond, INT64_MAX / 2);
    if (!attempt->is_owed_to_others) {
        enum request_result result = request_forward(request);
        if (result != REQUEST_DONE ||
            gpu_free_bytes(rm_client_of(request), request->object) >= state->others_reserved)
            return result;
        /* It may have come out of a neighbour's hand-over, which then needs our excess at once. */
        FOR_EACH_OWN (reservation, state)
            reservation_trim(reservation, request->bytes);
        if (!beyond || !has_taken_what_is_owed(state, request))
            return REQUEST_DONE;
        rm_free(rm_client_of(request), request_handle(request, 0));
    }
    request_refuse(request);
    return REQUEST_CARD_FULL;
}

/* False if the card has no room for it. */
static bool try_request(void *context)
{
    struct attempt *attempt = context;
    attempt->is_owed_to_others = false;
    attempt->result =
        others_reserved(attempt->state) ? try_beside_others(attempt) : request_forward(attempt->request);
    return attempt->result != REQUEST_CARD_FULL;
}

/* Gives up held memory for the request, and takes back what that leaves over. False if there was none. A
 * request that cannot succeed yet still waits for the scrubber, and holds up the next free all that time. So
 * it is not repeated before the last piece. */
static bool hand_over(struct attempt *attempt, uint64_t bytes)
{
    uint64_t released = 0, piece;
    while ((piece = next_piece(attempt->state, saturating_sub(bytes, released))) && released + piece < bytes)
        released += release(attempt->state, piece);
    struct retake rest;
    struct retrier request;
    retake_start(&rest, attempt->state, saturating_sub(released + piece, attempt->request->bytes));
    retrier_start(&request, try_request, attempt);
    released += release(attempt->state, saturating_sub(bytes, released));
    retrier_finish(&request);
    retake_finish(&rest);
    retrier_join(&request);
    retrier_join(&rest.retrier);
    return released;
}

enum request_result reserve_forward_allocation(const struct account *account, struct request *request)
{
    struct attempt attempt = {.state = reservations_join(account->client->hierarchy, account->gpu),
                              .request = request};
    if (!attempt.state)
        return request_forward(request);
    if (!attempt.state->is_published && !atomic_exchange(&attempt.state->is_published, true))
        publish_use_of_gpu(attempt.state->hierarchy, &account->gpu->id);
    for (int64_t start = 0; !try_request(&attempt); sleep_ns(200 * MICROSECOND)) {
        reservations_balance(attempt.state, UINT64_MAX); /* the charge may have reaped a dead process */
        struct own_totals own = own_totals(attempt.state);
        if (!own.unused && !attempt.is_owed_to_others)
            break;
        uint64_t free_bytes = gpu_free_bytes(rm_client_of(request), request->object);
        uint64_t lacking =
            max_u64(saturating_sub(request->bytes, free_bytes == NO_LIMIT ? 0 : free_bytes), 1);
        int64_t now = clock_ns(CLOCK_MONOTONIC);
        start = start ? start : now;
        uint64_t ample = min_u64(min_u64(lacking + UNUSABLE_FREE_MAX, request->bytes), own.held);
        /* Nothing is given up for a request that cannot fit. */
        bool has_released = lacking <= own.held && !attempt.is_owed_to_others &&
                            now - start < HAND_OVER_TIME_MAX && hand_over(&attempt, ample);
        bool is_ours = lacking <= own.unused;
        int64_t patience = is_ours ? OWN_WAIT_MAX : attempt.is_owed_to_others ? NEIGHBOUR_WAIT_MAX : 0;
        if (attempt.result != REQUEST_CARD_FULL || (!has_released && now - start >= patience))
            break;
    }
    return attempt.result;
}

/* ---- The driver's own needs */

static bool release_for_driver_on(struct gpu_reservations *state)
{
    uint64_t lacking = 0;
    FOR_EACH_OWN (reservation, state)
        lacking = reservation_leave_driver_room(reservation);
    if (!lacking)
        return false;
    struct retake rest;
    retake_start(&rest, state, saturating_sub(next_piece(state, lacking), lacking));
    bool has_released = release(state, lacking);
    retake_finish(&rest);
    retrier_join(&rest.retrier);
    reservations_balance(state, UINT64_MAX);
    return has_released;
}

/* The request names no GPU that we could tell, so this goes through all on which a quota has a reservation.
 */
static bool release_for_driver(struct hierarchy *hierarchy)
{
    bool has_released = false;
    for (const struct ledger *ledger = hierarchy->levels; ledger < hierarchy->levels + hierarchy->depth;
         ledger++)
        for (int entry = 0; entry < ledger_gpu_count(ledger); entry++) {
            struct gpu_id id;
            if (!ledger_held(ledger, entry) || !ledger_gpu_id(ledger, entry, &id))
                continue;
            runtime_lock();
            struct gpu *gpu = gpu_register(&id);
            runtime_unlock();
            struct gpu_reservations *state = gpu ? reservations_join(hierarchy, gpu) : NULL;
            has_released |= state && release_for_driver_on(state);
        }
    return has_released;
}

static bool runs_work(enum object_type type)
{
    return type == OBJECT_CHANNEL_GROUP || type == OBJECT_CHANNEL || type == OBJECT_COMPUTE_ENGINE ||
           type == OBJECT_GRAPHICS_ENGINE;
}

/* A channel group that has failed for want of memory leaves its handle taken, and cannot be tried again. So
 * room is made before any object that runs work is created. */
enum request_result reserve_forward(struct request *request)
{
    struct hierarchy *hierarchy = runtime_hierarchy();
    if (!hierarchy)
        return request_forward(request);
    bool is_restoring = memory_swap_phase == SWAP_RESTORE;
    if (request->kind == REQUEST_CREATE && runs_work(request->type) &&
        (is_restoring || wants_reservation(hierarchy))) {
        do
            release_for_driver(hierarchy);
        while (is_restoring && gpu_free_bytes(rm_client_of(request), request->object) < UNUSABLE_FREE_MAX &&
               swap_awaits_room());
    }
    enum request_result result = request_forward(request);
    for (int attempt = 0; result == REQUEST_CARD_FULL; attempt++) {
        bool has_released = is_restoring ? release_for_driver(hierarchy)
                                         : attempt < DRIVER_ATTEMPTS && wants_reservation(hierarchy) &&
                                               release_for_driver(hierarchy);
        if (!has_released && !swap_awaits_room())
            break;
        result = request_forward(request);
    }
    return result;
}

/* ---- Freeing */

struct leaving {
    size_t count;
    struct {
        struct account *account;
        uint64_t bytes;
    } items[NV_MAX_DEVICES];
};

/* Locked. Takes a reference to each account's client. */
static void add_leaving(struct leaving *leaving, const struct handle *handle)
{
    const struct allocation *allocation = handle->type == OBJECT_MEMORY ? handle->data : NULL;
    if (!allocation || allocation->references > 1 || allocation->is_imported)
        return;
    size_t i = 0;
    while (i < leaving->count && leaving->items[i].account != allocation->account)
        i++;
    if (i == COUNT_OF(leaving->items))
        return;
    if (i == leaving->count) {
        leaving->items[leaving->count++].account = allocation->account;
        allocation->account->client->references++;
    }
    leaving->items[i].bytes += round_up(allocation->bytes, LEDGER_PAGE);
}

/* Returns a GPU on which memory is missing afterwards, if there is one, and what leaves there. */
static struct retake note_leaving(const struct leaving *leaving, int sign)
{
    struct retake incomplete = {0};
    for (size_t i = 0; i < leaving->count; i++) {
        const struct account *account = leaving->items[i].account;
        struct gpu_reservations *state = reservations_join(account->client->hierarchy, account->gpu);
        for (int level = 0; state && level < account->depth; level++) {
            struct reservation *reservation = state->own[level];
            if (reservation && !reservation_note_leaving(reservation, account->levels[level].slot,
                                                         sign * (int64_t)leaving->items[i].bytes))
                incomplete = (struct retake){.state = state, .bytes = leaving->items[i].bytes};
        }
    }
    return incomplete;
}

/* If the card has room, the memory is replaced before it is freed. Otherwise it is taken back at once. */
void reserve_on_free(struct request *request)
{
    if (!wants_reservation(runtime_hierarchy())) {
        runtime_on_free(request);
        return;
    }
    struct leaving leaving = {0};
    runtime_lock();
    const struct handle *top = handle_find(request->client, request->object);
    for (const struct handle *handle = top; handle; handle = handle_next_within(handle, top))
        add_leaving(&leaving, handle);
    runtime_unlock();
    struct retake retake = note_leaving(&leaving, 1);
    if (retake.state)
        retake_start(&retake, retake.state, retake.bytes);
    runtime_on_free(request);
    if (retake.state)
        retake_finish(&retake);
    note_leaving(&leaving, -1);
    for (size_t i = 0; i < leaving.count; i++)
        reserve_balance(leaving.items[i].account);
    retrier_join(&retake.retrier);
    runtime_lock();
    while (leaving.count > 0)
        client_release(leaving.items[--leaving.count].account->client, request->fd);
    runtime_unlock();
}
