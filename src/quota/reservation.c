/* Keeps used and held memory adding up to the reservation. */
#include <errno.h>
#include <stdlib.h>

#include "quota/paths.h"
#include "quota/reservation_private.h"
#include "quota/total.h"
#include "util/clock.h"
#include "util/hash.h"
#include "util/math.h"

/* A process takes longer than this from the start of its exit to the freeing of its GPU memory. */
#define SERVE_PERIOD (10 * MILLISECOND)
#define IDLE_SERVE_PERIOD (100 * MILLISECOND)
#define URGENT_SERVE_PERIOD (50 * MICROSECOND) /* while memory is about to become free */
#define URGENT_FOR SECOND
#define DRIVER_ROOM (16 * MIB) /* a context takes 6 MiB */
#define DRIVER_ROOM_FOR (50 * MILLISECOND)
#define HAND_OVER_TIME (100 * MILLISECOND)
#define GROWTH_TIME_MAX (5 * SECOND)

enum {
    GROWTH_ATTEMPTS = 8
};

uint64_t reservation_size(const struct reservation *reservation)
{
    return reservation->file->reserved;
}

uint64_t reservation_card_free(const struct reservation *reservation)
{
    return rm_device_free_bytes(&reservation->device);
}

uint64_t reservation_held(const struct reservation *reservation)
{
    return held_file_held(reservation->file);
}

uint64_t reservation_unused(const struct reservation *reservation)
{
    return saturating_sub(reservation->file->reserved, held_file_used(reservation->file, NULL));
}

/* ---- The copy of the ledger's figures that neighbours can read */

static void update_user(struct reservation *reservation, uint32_t index, uint32_t version, uint32_t pages)
{
    struct held_file *file = reservation->file;
    struct held_user *user = &file->users[index];
    uint64_t seen = user->pages;
    if (!pages && !(uint32_t)seen)
        return;
    struct slot_info slot = {0};
    if (index < LEDGER_SLOTS)
        ledger_slot_info(reservation->levels, index, &slot);
    if (atomic_exchange(&user->liveness_lock, slot.liveness_lock) != slot.liveness_lock)
        user->leaving_pages = user->is_exiting = 0;
    user->node = slot.node;
    atomic_raise(&file->user_count, index + 1);
    /* Another process may have read the ledger later than we did. */
    while ((uint32_t)seen != pages && (int32_t)(version - (uint32_t)(seen >> 32)) >= 0) {
        file->taken += saturating_sub(pages, (uint32_t)seen) * LEDGER_PAGE;
        if (atomic_compare_exchange_strong(&user->pages, &seen, (uint64_t)version << 32 | pages))
            break;
    }
}

static void update_users(struct reservation *reservation)
{
    struct holdings *holdings = malloc(sizeof *holdings);
    if (!holdings)
        return;
    uint32_t version = (uint32_t)ledger_gpu_version(reservation->levels, reservation->entry);
    ledger_holdings(reservation->levels, reservation->entry, holdings);
    for (uint32_t index = 0; index < ledger_slot_count(reservation->levels); index++)
        update_user(reservation, index, version, holdings_bytes(holdings->pages[index]) / LEDGER_PAGE);
    update_user(reservation, LEDGER_SLOTS, version,
                holdings_bytes(holdings->pages[LEDGER_SLOTS]) / LEDGER_PAGE);
    free(holdings);
}

/* Striking an exiting process off early lets its memory be replaced before it is freed, or the moment it is.
 */
static void notice_exits(struct reservation *reservation)
{
    struct held_file *file = reservation->file;
    for (uint32_t index = 0; index < min_u64(file->user_count, LEDGER_SLOTS); index++) {
        struct slot_info slot;
        if (!(uint32_t)file->users[index].pages)
            continue;
        ledger_slot_info(reservation->levels, index, &slot);
        bool is_exiting = process_is_exiting(&slot.process);
        /* A process that has gone is reaped first. If it is still charged, a child has its descriptors. */
        if (!is_exiting && file->users[index].is_exiting) {
            ledger_reap(reservation->levels, reservation->entry, NULL, &reservation->ctl);
            update_users(reservation);
        }
        file->users[index].is_exiting = is_exiting;
    }
}

/* ---- Balancing */

/* Reservations inside this one hold their unused parts themselves. */
static uint64_t held_elsewhere(const struct reservation *reservation)
{
    if (!ledger_has_inner_reservations(reservation->levels))
        return 0;
    struct neighbours neighbours = neighbours_read(reservation->node_dir, &reservation->gpu, NULL);
    uint64_t unused = neighbours_unused_inside(&neighbours, reservation->levels, 0);
    neighbours_free(&neighbours);
    return unused;
}

static uint64_t pending_bytes(const struct reservation *reservation)
{
    struct totals totals;
    ledger_totals(reservation->levels, reservation->entry, &totals);
    return totals.pending;
}

/* What should be held, apart from so many bytes. */
static uint64_t target(const struct reservation *reservation, uint64_t apart)
{
    uint64_t used = held_file_used(reservation->file, NULL) + apart;
    return saturating_sub(held_file_wanted(reservation->file), used) / PIECE_UNIT * PIECE_UNIT;
}

/* Memory that was lost long ago is not made up from a neighbour's hand-over. */
static uint64_t may_take(const struct reservation *reservation)
{
    if ((uint64_t)(reservation->file->hand_over_until - clock_host_ns()) <= HAND_OVER_TIME)
        return 0;
    if (!reservation->file->lost || reservation->file->short_since)
        return UINT64_MAX;
    uint64_t free_bytes = rm_device_free_bytes(&reservation->device);
    if (free_bytes < PIECE_UNIT)
        return 0;
    struct neighbours neighbours =
        neighbours_read(reservation->node_dir, &reservation->gpu, &reservation->ctl);
    uint64_t owed = neighbours_total(&neighbours, reservation->levels, 1).recently_owed;
    neighbours_free(&neighbours);
    return saturating_sub(free_bytes, owed);
}

static uint64_t driver_room(const struct reservation *reservation)
{
    int64_t until = reservation->file->driver_needs_until;
    if (until && clock_host_ns() >= until)
        reservation->file->driver_needs_until = until = 0;
    return until ? DRIVER_ROOM : 0;
}

/* A pending charge counts as used, since memory may have been given up for it. */
static uint64_t missing_bytes(const struct reservation *reservation, uint64_t elsewhere)
{
    uint64_t apart = elsewhere + pending_bytes(reservation) + driver_room(reservation);
    return saturating_sub(target(reservation, apart), reservation_held(reservation));
}

static uint64_t exiting_bytes(const struct held_file *file)
{
    uint64_t pages = 0;
    for (uint32_t index = 0; index < min_u64(file->user_count, LEDGER_SLOTS); index++)
        pages += file->users[index].is_exiting ? (uint32_t)file->users[index].pages : 0;
    return pages * LEDGER_PAGE;
}

/* Returns how much is still missing. Memory that was the job's and is lying free is taken in one piece: freed
 * pages are scrubbed first, and another program's request would come between two of ours. A request for too
 * much waits as long and then fails, so the first is for no more than exiting processes are about to free. */
static uint64_t fill(struct reservation *reservation, uint64_t elsewhere, uint64_t allowed, bool is_urgent)
{
    uint64_t expected = saturating_sub(exiting_bytes(reservation->file), UNUSABLE_FREE_MAX);
    for (;;) {
        uint64_t missing = missing_bytes(reservation, elsewhere), wanted = min_u64(missing, allowed);
        uint64_t room = driver_room(reservation), taken = 0;
        if (!room)
            taken = pieces_take(reservation, expected ? min_u64(wanted, expected) : wanted, is_urgent);
        if (!taken && wanted) {
            uint64_t usable =
                saturating_sub(rm_device_free_bytes(&reservation->device), room + UNUSABLE_FREE_MAX);
            taken = pieces_take(reservation, min_u64(wanted, usable), is_urgent);
        }
        if (!taken)
            return missing;
        allowed -= taken;
    }
}

static void note_missing(struct held_file *file, uint64_t missing)
{
    int64_t since = file->short_since;
    if (missing <= file->lost || (since && clock_host_ns() - since > URGENT_FOR)) {
        file->lost = missing;
        file->short_since = 0;
    } else if (!since) {
        file->short_since = clock_host_ns();
    }
}

static bool balance(struct reservation *reservation, uint64_t granted, uint64_t slack, uint64_t allowed)
{
    struct held_file *file = reservation->file;
    update_users(reservation);
    uint64_t elsewhere = held_elsewhere(reservation);
    uint64_t excess = saturating_sub(reservation_held(reservation), target(reservation, elsewhere + granted));
    if (excess > slack)
        reservation_release(reservation, excess);
    uint64_t missing = fill(reservation, elsewhere, allowed, !file->growing_to);
    if (!file->growing_to)
        note_missing(file, missing);
    ledger_note_reservation(reservation->levels, reservation->entry, file->reserved,
                            reservation_held(reservation) + elsewhere);
    return !missing;
}

bool reservation_balance(struct reservation *reservation, uint64_t slack)
{
    return balance(reservation, 0, slack, UINT64_MAX);
}

void reservation_trim(struct reservation *reservation, uint64_t granted)
{
    balance(reservation, granted, 0, UINT64_MAX);
}

uint64_t reservation_leave_driver_room(struct reservation *reservation)
{
    uint64_t free_bytes = rm_device_free_bytes(&reservation->device);
    if (free_bytes <
        DRIVER_ROOM + saturating_sub(reservation_unused(reservation), reservation_held(reservation)))
        reservation->file->driver_needs_until = clock_host_ns() + DRIVER_ROOM_FOR;
    return saturating_sub(DRIVER_ROOM, free_bytes);
}

void reservation_note_hand_over(struct reservation *reservation, bool is_in_progress)
{
    reservation->file->hand_over_until = is_in_progress ? clock_host_ns() + HAND_OVER_TIME : 0;
}

uint64_t reservation_retake(struct reservation *reservation, uint64_t bytes)
{
    uint64_t missing = missing_bytes(reservation, held_elsewhere(reservation));
    return pieces_take(reservation, min_u64(round_up(bytes, PIECE_UNIT), missing), true);
}

bool reservation_note_leaving(struct reservation *reservation, const struct ledger_slot *slot, int64_t bytes)
{
    update_users(reservation);
    reservation->file->users[slot->slot_index].leaving_pages += (uint32_t)(bytes / (int64_t)LEDGER_PAGE);
    return bytes < 0 || !fill(reservation, held_elsewhere(reservation), UINT64_MAX, false);
}

int64_t reservation_serve(struct reservation *reservation)
{
    struct held_file *file = reservation->file;
    int64_t now = clock_host_ns();
    reservation_answer_joiners(reservation);
    bool is_urgent = file->short_since != 0;
    /* One process does the rest for all. */
    if (is_urgent || (uint64_t)(now - file->served_at) >= SERVE_PERIOD / 2) {
        file->served_at = now;
        pieces_free_stuck(reservation, now);
        if (!is_urgent && ledger_reap_is_due(reservation->levels, reservation->entry))
            ledger_reap(reservation->levels, reservation->entry, NULL, &reservation->ctl);
        notice_exits(reservation);
        balance(reservation, 0, 0, may_take(reservation));
    }
    return file->short_since                                  ? URGENT_SERVE_PERIOD
           : reservation_unused(reservation) < file->reserved ? SERVE_PERIOD
                                                              : IDLE_SERVE_PERIOD;
}

/* ---- Resizing */

/* The innermost enclosing reservation, which this one draws on; or NULL. */
static struct reservation *open_outer(const struct reservation *reservation)
{
    struct error ignored;
    struct neighbours neighbours = neighbours_read(reservation->node_dir, &reservation->gpu, NULL);
    int level = 1;
    while (level < reservation->depth && !neighbours_include(&neighbours, &reservation->levels[level]))
        level++;
    neighbours_free(&neighbours);
    return level == reservation->depth
               ? NULL
               : reservation_open(&reservation->levels[level], reservation->depth - level, &reservation->gpu,
                                  reservation->node_dir, &ignored);
}

static bool fits_in_enclosing(struct reservation *reservation, const struct neighbours *neighbours,
                              uint64_t unused, struct error *error)
{
    uint64_t parent_limit = reservation->gpu.size;
    for (int level = reservation->depth - 1; level > 0; level--) {
        struct ledger *ledger = &reservation->levels[level];
        uint64_t limit = ledger_limit(ledger, &reservation->gpu, parent_limit);
        int entry = ledger_find_gpu(ledger, &reservation->gpu);
        struct totals totals = {0};
        parent_limit = min_u64(parent_limit, limit);
        if (limit == NO_LIMIT || ledger_option(ledger, OPTION_MODE) == MODE_WARN)
            continue;
        if (entry >= 0) {
            ledger_reap(ledger, entry, NULL, &reservation->ctl);
            ledger_totals(ledger, entry, &totals);
        }
        /* The quota's own pending charges are part of `unused`. */
        uint64_t room =
            saturating_sub(limit, totals.used + saturating_sub(totals.pending, pending_bytes(reservation)) +
                                      neighbours_unused_inside(neighbours, reservation->levels, level));
        if (unused > room) {
            errno = EDQUOT;
            return fail(error, "cannot reserve %s on %s: the quota %s around it has %s of its %s left",
                        size_text(unused).text, gpu_label(&reservation->gpu).text,
                        quota_label(ledger->path).text, size_text(room).text, size_text(limit).text);
        }
    }
    return true;
}

static bool fits_in_totals(struct reservation *reservation, uint64_t unused, struct error *error)
{
    for (int level = 0; level < reservation->depth; level++) {
        struct ledger *ledger = &reservation->levels[level];
        uint64_t total = ledger_total_limit(ledger);
        if (total == NO_LIMIT || ledger_option(ledger, OPTION_MODE) == MODE_WARN)
            continue;
        total_reap(ledger, &reservation->ctl);
        uint64_t use = total_use(reservation->levels, level, &reservation->gpu, reservation->node_dir).bytes;
        uint64_t room = saturating_sub(total, saturating_sub(use, pending_bytes(reservation)));
        if (unused > room) {
            errno = EDQUOT;
            return fail(error, "cannot reserve %s on %s: the quota %s has %s left of its %s on all GPUs",
                        size_text(unused).text, gpu_label(&reservation->gpu).text,
                        quota_label(ledger->path).text, size_text(room).text, size_text(total).text);
        }
    }
    return true;
}

/* Whether the size fits in the enclosing quotas, and what it still needs fits on the card beside what is owed
 * to others. `more` is memory that an enclosing reservation can give up. */
static bool has_room(struct reservation *reservation, uint64_t bytes, uint64_t more, struct error *error)
{
    update_users(reservation);
    uint64_t unused = saturating_sub(bytes, held_file_used(reservation->file, NULL));
    uint64_t needed = saturating_sub(unused / PIECE_UNIT * PIECE_UNIT,
                                     reservation_held(reservation) + held_elsewhere(reservation));
    uint64_t free_bytes = rm_device_free_bytes(&reservation->device) + more;
    struct neighbours neighbours =
        neighbours_read(reservation->node_dir, &reservation->gpu, &reservation->ctl);
    uint64_t owed = neighbours_total(&neighbours, reservation->levels, reservation->depth).owed;
    bool fits = fits_in_enclosing(reservation, &neighbours, unused, error) &&
                fits_in_totals(reservation, unused, error);
    neighbours_free(&neighbours);
    free_bytes = min_u64(free_bytes, rm_device_free_bytes(&reservation->device) + more);
    if (!fits || free_bytes >= owed + needed)
        return fits;
    errno = ENOSPC;
    return fail(error, "cannot reserve %s on %s: only %s is free", size_text(bytes).text,
                gpu_label(&reservation->gpu).text,
                size_text(saturating_sub(free_bytes + reservation_held(reservation), owed)).text);
}

static bool try_to_grow(struct reservation *reservation, struct reservation *outer, uint64_t bytes,
                        struct error *error)
{
    struct held_file *file = reservation->file;
    file->growing_until = clock_host_ns() + GROWTH_TIME_MAX;
    file->growing_to = bytes;
    if (outer)
        reservation_balance(outer, 0);
    bool is_whole = reservation_balance(reservation, 0), has_grown = has_room(reservation, bytes, 0, error);
    if (has_grown && !is_whole) {
        errno = ENOSPC;
        has_grown = fail(error, "cannot reserve %s on %s: the driver refuses the memory",
                         size_text(bytes).text, gpu_label(&reservation->gpu).text);
    }
    int cause = errno;
    if (has_grown)
        file->reserved = bytes;
    file->growing_to = 0;
    reservation_balance(reservation, 0);
    if (outer)
        reservation_balance(outer, 0);
    errno = cause;
    return has_grown;
}

/* Two that grow at the same time can each get in the other's way, and then try again at random moments. */
static bool grow(struct reservation *reservation, struct reservation *outer, uint64_t bytes,
                 struct error *error)
{
    for (int level = 1; level < reservation->depth; level++) {
        ledger_note_inner_reservation(&reservation->levels[level]);
        ledger_add_gpu(&reservation->levels[level], &reservation->gpu); /* where total_use looks for it */
    }
    ledger_reap(reservation->levels, reservation->entry, NULL, &reservation->ctl);
    for (int attempt = 1; has_room(reservation, bytes, outer ? reservation_held(outer) : 0, error);
         attempt++) {
        if (try_to_grow(reservation, outer, bytes, error))
            return true;
        if (attempt == GROWTH_ATTEMPTS)
            break;
        sleep_ns((int64_t)(random_u64() % (attempt * MILLISECOND)));
    }
    return false;
}

bool reservation_resize(struct reservation *reservation, uint64_t bytes, struct error *error)
{
    struct reservation *outer = open_outer(reservation);
    bool is_resized = bytes <= reservation->file->reserved || grow(reservation, outer, bytes, error);
    int cause = errno;
    if (bytes < reservation->file->reserved) {
        reservation->file->reserved = bytes;
        reservation_balance(reservation, 0);
        if (outer)
            reservation_balance(outer, 0);
    }
    if (outer)
        reservation_close(outer);
    errno = cause;
    return is_resized;
}
