/* The allocations that make up a reservation's held memory. The driver cannot free part of one, so there are
 * many. A process claims an entry with a compare-and-swap, calls the driver, and swaps again. Handles are not
 * reused, so one that comes back from a long stop can harm only its own piece. */
#include "quota/reservation_private.h"
#include "util/clock.h"
#include "util/math.h"

#define PIECE_USUAL_MAX (256 * MIB) /* giving one up leaves little exposed, and takes under 0.1 ms */
#define STUCK_AFTER (100 * MILLISECOND)
#define SCRUB_TIME_PER_UNIT (200 * MICROSECOND) /* ten times what an H200 takes */

enum {
    MERGED_AT_ONCE = 64
};

static uint32_t piece_count(const struct held_file *file)
{
    return min_u64(file->piece_count, HELD_PIECES);
}

static bool swap(_Atomic uint64_t *entry, uint64_t from, uint64_t to)
{
    return atomic_compare_exchange_strong(entry, &from, to);
}

static void free_piece(struct reservation *reservation, _Atomic uint64_t *entry, uint64_t changing)
{
    rm_free(reservation->device.rm, changing >> 32);
    swap(entry, changing, 0);
}

/* The smallest piece that is large enough, or else the largest. */
static bool fits_better(uint64_t size, uint64_t other, uint64_t wanted)
{
    return other < wanted ? size > other : size >= wanted && size < other;
}

static _Atomic uint64_t *best_entry(struct held_file *file, uint64_t bytes, uint64_t *best)
{
    _Atomic uint64_t *entry = NULL;
    *best = 0;
    for (uint32_t i = 0; i < piece_count(file); i++) {
        uint64_t piece = file->pieces[i];
        if (fits_better(piece_held_bytes(piece), piece_held_bytes(*best), bytes)) {
            entry = &file->pieces[i];
            *best = piece;
        }
    }
    return entry;
}

uint64_t reservation_next_piece(const struct reservation *reservation, uint64_t bytes)
{
    uint64_t piece;
    best_entry(reservation->file, bytes, &piece);
    return piece_held_bytes(piece);
}

uint64_t reservation_release(struct reservation *reservation, uint64_t bytes)
{
    uint64_t released = 0, piece;
    _Atomic uint64_t *entry;
    while (released < bytes && (entry = best_entry(reservation->file, bytes - released, &piece)))
        if (swap(entry, piece, piece - 1)) {
            free_piece(reservation, entry, piece - 1);
            released += piece_held_bytes(piece);
        }
    return released;
}

static _Atomic uint64_t *claim_entry(struct held_file *file, uint64_t changing)
{
    for (uint32_t i = 0; i < HELD_PIECES; i++)
        if (!file->pieces[i] && swap(&file->pieces[i], 0, changing)) {
            atomic_raise(&file->piece_count, i + 1);
            return &file->pieces[i];
        }
    return NULL;
}

uint64_t pieces_take(struct reservation *reservation, uint64_t bytes, bool is_urgent)
{
    struct held_file *file = reservation->file;
    uint64_t largest = max_u64(PIECE_USUAL_MAX, held_file_wanted(file) / (HELD_PIECES / 2));
    uint64_t units = (is_urgent ? bytes : min_u64(bytes, largest)) / PIECE_UNIT;
    uint32_t handle = RM_DEVICE_FIRST_HANDLE + ++file->last_handle % RM_DEVICE_HANDLES;
    uint64_t changing = (uint64_t)handle << 32 | units << 1;
    _Atomic uint64_t *entry = units ? claim_entry(file, changing) : NULL;
    if (units && !entry) {
        /* The table is full of small pieces. Some are given up, and the caller takes them back as one. */
        for (int i = 0; i < MERGED_AT_ONCE; i++)
            reservation_release(reservation, 1);
        entry = claim_entry(file, changing);
    }
    if (!entry)
        return 0;
    if (!rm_device_allocate(&reservation->device, handle, units * PIECE_UNIT)) {
        swap(entry, changing, 0);
        return 0;
    }
    file->taken += units * PIECE_UNIT;
    if (swap(entry, changing, changing + 1))
        return units * PIECE_UNIT;
    free_piece(reservation, entry, changing);
    return 0;
}

void pieces_free_stuck(struct reservation *reservation, int64_t now)
{
    struct held_file *file = reservation->file;
    uint64_t first = 0;
    for (uint32_t i = 0; i < piece_count(file); i++) {
        uint64_t piece = file->pieces[i];
        if (!piece || piece & 1)
            continue;
        if (piece != reservation->stuck_piece) {
            first = first ? first : piece;
            continue;
        }
        /* With a size of 0, so that its process, should it go on, cannot mark it as held. */
        int64_t patience = STUCK_AFTER + ((uint32_t)piece >> 1) * SCRUB_TIME_PER_UNIT;
        if (now - reservation->stuck_since > patience && swap(&file->pieces[i], piece, piece >> 32 << 32))
            free_piece(reservation, &file->pieces[i], piece >> 32 << 32);
        return;
    }
    reservation->stuck_piece = first;
    reservation->stuck_since = now;
}
