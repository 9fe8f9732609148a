/* The file in the node directory through which a reservation on one GPU tells its neighbours what it holds.
 * Its own processes map it, and others read it. Private to the reservation*.c files.
 *
 * It stores facts and no sums, so that it is true at whatever moment a writer is killed. A piece or a use is
 * struck off before the driver frees it, and entered after the driver has granted it. What the card owes the
 * reservation is therefore never understated. */
#pragma once
#include "quota/hierarchy.h"

#define HELD_MAGIC UINT64_C(0x31646C6568717067) /* "gpqheld1": the last character is the version */
#define PIECE_UNIT (UINT64_C(2) << 20)

enum {
    HELD_LEVELS = 8,
    HELD_PIECES = 1024,
    HELD_USERS = LEDGER_SLOTS + 1, /* as in struct holdings */
};
static_assert(HELD_LEVELS >= (int)LEVELS_MAX, "a reservation names every quota around it");

/* A piece is one allocation: handle << 32 | size in units << 1 | is_held. An entry of 0 is empty. One that is
 * not held is being allocated or freed. */
static inline uint64_t piece_held_bytes(uint64_t piece)
{
    return piece & 1 ? ((uint32_t)piece >> 1) * PIECE_UNIT : 0;
}

/* What one slot of the quota's ledger uses. */
struct held_user {
    _Atomic uint64_t liveness_lock, node; /* see struct ctl_file */
    _Atomic uint64_t pages;               /* the low bits of ledger_gpu_version << 32 | pages */
    _Atomic uint32_t leaving_pages;       /* being freed just now */
    _Atomic uint32_t is_exiting;
};

static inline uint64_t held_user_bytes(const struct held_user *user)
{
    uint32_t pages = (uint32_t)user->pages, leaving = user->leaving_pages;
    return user->is_exiting || leaving > pages ? 0 : (pages - leaving) * LEDGER_PAGE;
}

/* Instants are clock_host_ns. */
struct held_file {
    uint64_t magic;
    uint64_t id;                  /* in the node directory */
    uint64_t quotas[HELD_LEVELS]; /* held_quota_key of its own and of those around it; then 0 */
    uint32_t client;              /* the driver's */
    _Atomic uint32_t last_handle;
    _Atomic uint64_t reserved;
    _Atomic uint64_t growing_to; /* a size that is being tried, and is not promised yet */
    _Atomic int64_t growing_until;
    _Atomic uint64_t taken;      /* every byte that was ever entered as held or used */
    _Atomic uint64_t lost;       /* missing for so long that somebody else must have it */
    _Atomic int64_t short_since; /* 0 unless more than that is missing */
    _Atomic int64_t served_at;
    _Atomic int64_t driver_needs_until;
    _Atomic uint32_t piece_count, user_count; /* one past the highest entry ever used */
    _Atomic int64_t hand_over_until; /* a process is taking back what it frees: leave it to that one */
    uint64_t unused[6];
    _Atomic uint64_t pieces[HELD_PIECES];
    struct held_user users[HELD_USERS];
};

uint64_t held_file_held(const struct held_file *file);

/* With a control file, leaves out the users that it shows to be dead. */
uint64_t held_file_used(const struct held_file *file, const struct ctl_file *ctl);

/* `reserved`, or the larger size that is being tried. */
uint64_t held_file_wanted(const struct held_file *file);

/* Names a quota in public. The ledger's ID is a secret of its processes. */
uint64_t held_quota_key(const struct ledger *ledger);

struct short_text held_file_suffix(const struct gpu_id *gpu);
