/* Which reservations this process takes part in. It joins each when it first needs the GPU's memory. */
#include <stdlib.h>

#include "lib/memory/reserve.h"
#include "quota/paths.h"
#include "util/clock.h"
#include "util/math.h"

#define EXCESS_LEFT_FOR_LATER (256 * MIB) /* keeps small allocations and frees from touching the pieces */
#define RETRY_PERIOD SECOND

atomic_bool memory_may_be_reserved;

struct gpu_reservations *_Atomic all_reservations;

bool wants_reservation(const struct hierarchy *hierarchy)
{
    bool wants = false;
    for (int level = 0; hierarchy && level < hierarchy->depth; level++)
        wants |= ledger_wants_reserve(&hierarchy->levels[level]);
    return wants;
}

static struct gpu_reservations *find_state(const struct hierarchy *hierarchy, const struct gpu *gpu)
{
    struct gpu_reservations *state = all_reservations;
    while (state && (state->gpu != gpu || state->hierarchy != hierarchy))
        state = state->next;
    return state;
}

static struct reservation *open_level(struct gpu_reservations *state, int level, struct error *error)
{
    struct reservation *reservation = state->own[level], *other = NULL;
    if (reservation)
        return reservation;
    reservation = reservation_open(&state->hierarchy->levels[level], state->hierarchy->depth - level,
                                   &state->gpu->id, runtime_node_dir(), error);
    if (reservation && !atomic_compare_exchange_strong(&state->own[level], &other, reservation)) {
        reservation_close(reservation);
        return other;
    }
    memory_may_be_reserved = true;
    if (reservation)
        worker_start(&memory_module);
    return reservation;
}

/* Where `run` has not made the reservation, the first process to use the GPU does. */
static void join_level(struct gpu_reservations *state, int level, uint64_t wanted)
{
    struct ledger *ledger = &state->hierarchy->levels[level];
    struct error error;
    struct reservation *reservation = open_level(state, level, &error);
    if (reservation && (reservation_size(reservation) || reservation_resize(reservation, wanted, &error)))
        return;
    state->retry_at = clock_ns(CLOCK_MONOTONIC) + RETRY_PERIOD;
    WARN_ONCE("quota %s: %s. It goes on without the reservation, and takes it when it can",
              quota_label(ledger->path).text, error.text);
}

static void join(struct gpu_reservations *state)
{
    uint64_t limits[LEVELS_MAX], parent_limit = state->gpu->id.size;
    gpu_limits(state->hierarchy, state->gpu, limits);
    for (int level = state->hierarchy->depth - 1; level >= 0; level--) {
        struct reservation *reservation = state->own[level];
        if (reservation && !reservation_is_intact(reservation)) {
            reservation_abandon(reservation);
            state->own[level] = reservation = NULL;
        }
        uint64_t wanted = ledger_reserve(&state->hierarchy->levels[level], &state->gpu->id, parent_limit);
        if (wanted && !(reservation && reservation_size(reservation)) &&
            clock_ns(CLOCK_MONOTONIC) >= state->retry_at &&
            !ledger_has_suspension_flag(&state->hierarchy->levels[level], SUSPENSION_GAVE_UP))
            join_level(state, level, wanted);
        parent_limit = min_u64(parent_limit, limits[level]);
    }
}

struct gpu_reservations *reservations_on(struct hierarchy *hierarchy, struct gpu *gpu)
{
    struct gpu_reservations *state = find_state(hierarchy, gpu);
    if (!state && !gpu->is_unified) {
        runtime_lock();
        if (!(state = find_state(hierarchy, gpu)) && (state = calloc(1, sizeof *state))) {
            *state = (struct gpu_reservations){.next = all_reservations, .hierarchy = hierarchy, .gpu = gpu};
            all_reservations = state;
        }
        runtime_unlock();
    }
    return state;
}

struct gpu_reservations *reservations_join(struct hierarchy *hierarchy, struct gpu *gpu)
{
    struct gpu_reservations *state = reservations_on(hierarchy, gpu);
    if (state && (memory_may_be_reserved || wants_reservation(hierarchy)))
        join(state);
    return state;
}

struct reservation *reserve_join_level(struct hierarchy *hierarchy, int level, const struct gpu_id *id,
                                       struct error *error)
{
    runtime_lock();
    struct gpu *gpu = gpu_register(id);
    runtime_unlock();
    struct gpu_reservations *state = gpu ? reservations_join(hierarchy, gpu) : NULL;
    if (!state)
        fail(error, "%s has no memory of its own to reserve", gpu_label(id).text);
    return state ? open_level(state, level, error) : NULL;
}

void reservations_balance(const struct gpu_reservations *state, uint64_t slack)
{
    FOR_EACH_OWN (reservation, state)
        reservation_balance(reservation, slack);
}

void reserve_balance(const struct account *account)
{
    const struct gpu_reservations *state =
        memory_may_be_reserved ? find_state(account->client->hierarchy, account->gpu) : NULL;
    if (state)
        reservations_balance(state, EXCESS_LEFT_FOR_LATER);
}

void reserve_start(int fd)
{
    (void)fd;
    memory_may_be_reserved = memory_may_be_reserved || wants_reservation(runtime_hierarchy());
}

/* Under `run` the keeper does this too, and whichever comes first does the work. */
int64_t reserve_tick(int64_t now)
{
    (void)now;
    int64_t pause = RETRY_PERIOD;
    for (struct gpu_reservations *state = all_reservations; state; state = state->next) {
        if (state->gpu->has_been_used)
            join(state);
        FOR_EACH_OWN (reservation, state)
            if (reservation_is_intact(reservation))
                pause = min_i64(pause, reservation_serve(reservation));
    }
    return pause;
}

/* A child that never uses the GPU must not keep the memory held. */
void reserve_after_fork(void)
{
    for (const struct gpu_reservations *state = all_reservations; state; state = state->next)
        FOR_EACH_OWN (reservation, state)
            if (reservation_is_intact(reservation))
                reservation_close(reservation);
            else
                reservation_abandon(reservation);
    all_reservations = NULL;
}
