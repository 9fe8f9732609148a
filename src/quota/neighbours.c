/* Any user can write such a file. Sizes are capped and counts checked, so that a false one can do no more
 * than a program that fills the card. */
#include "quota/neighbours.h"

#include <inttypes.h>
#include <unistd.h>

#include "quota/held_file.h"
#include "quota/node_dir.h"
#include "util/array.h"
#include "util/clock.h"
#include "util/filelock.h"
#include "util/hash.h"
#include "util/math.h"

enum {
    NEIGHBOURS_MAX = 256 /* on one GPU; more contexts than this fit on no card */
};

struct neighbour {
    uint64_t quotas[HELD_LEVELS];
    uint64_t reserved, wanted, used, held, taken, lost;
};

struct short_text held_file_suffix(const struct gpu_id *gpu)
{
    struct short_text suffix;
    str_format(suffix.text, sizeof suffix.text, ".%016" PRIx64 ".held",
               hash_bytes(gpu, offsetof(struct gpu_id, index)));
    return suffix;
}

uint64_t held_quota_key(const struct ledger *ledger)
{
    uint64_t id = ledger_id(ledger);
    return hash_bytes(&id, sizeof id) >> 24 | UINT64_C(1) << 63;
}

uint64_t held_file_held(const struct held_file *file)
{
    uint64_t held = 0;
    for (uint32_t i = 0, count = min_u64(file->piece_count, HELD_PIECES); i < count; i++)
        held += piece_held_bytes(file->pieces[i]);
    return held;
}

uint64_t held_file_used(const struct held_file *file, const struct ctl_file *ctl)
{
    uint64_t used = 0;
    for (uint32_t i = 0, count = min_u64(file->user_count, HELD_USERS); i < count; i++) {
        const struct held_user *user = &file->users[i];
        uint64_t bytes = held_user_bytes(user);
        /* The kernel drops the lock before the driver frees the memory. */
        if (bytes && !(ctl && user->liveness_lock && user->node == ctl->node &&
                       !file_range_is_locked(ctl->fd, user->liveness_lock, 1)))
            used += bytes;
    }
    return used;
}

uint64_t held_file_wanted(const struct held_file *file)
{
    uint64_t growing_to = file->growing_to;
    return growing_to && clock_host_ns() < file->growing_until ? max_u64(growing_to, file->reserved)
                                                               : file->reserved;
}

struct neighbour_search {
    struct neighbours found;
    const struct gpu_id *gpu;
    const struct ctl_file *ctl;
    struct held_file *copy;
};

static bool read_copy(struct held_file *copy, int fd)
{
    const ssize_t head = offsetof(struct held_file, users);
    if (pread(fd, copy, head, 0) != head || copy->magic != HELD_MAGIC)
        return false;
    ssize_t users = (ssize_t)(min_u64(copy->user_count, HELD_USERS) * sizeof *copy->users);
    return pread(fd, copy->users, users, head) == users;
}

static bool add_neighbour(const struct node_file *file, void *context)
{
    struct neighbour_search *walk = context;
    struct held_file *copy = walk->copy = walk->copy ? walk->copy : malloc(sizeof *copy);
    struct neighbour *neighbour =
        copy && read_copy(copy, file->fd) ? ARRAY_PUSH(walk->found.items, walk->found.count) : NULL;
    if (neighbour) {
        *neighbour = (struct neighbour){
            .reserved = min_u64(copy->reserved, walk->gpu->size),
            .wanted = min_u64(held_file_wanted(copy), walk->gpu->size),
            .used = held_file_used(copy, walk->ctl),
            .held = held_file_held(copy),
            .taken = copy->taken,
            .lost = copy->lost,
        };
        memcpy(neighbour->quotas, copy->quotas, sizeof neighbour->quotas);
    }
    return walk->found.count < NEIGHBOURS_MAX;
}

struct neighbours neighbours_read(const char *node_dir, const struct gpu_id *gpu, const struct ctl_file *ctl)
{
    struct neighbour_search walk = {.gpu = gpu, .ctl = ctl};
    node_dir_walk(node_dir, held_file_suffix(gpu).text, add_neighbour, &walk);
    free(walk.copy);
    return walk.found;
}

void neighbours_free(struct neighbours *neighbours)
{
    free(neighbours->items);
    *neighbours = (struct neighbours){0};
}

static const struct neighbour *find(const struct neighbours *neighbours, uint64_t key)
{
    for (size_t i = 0; i < neighbours->count; i++)
        if (neighbours->items[i].quotas[0] == key)
            return &neighbours->items[i];
    return NULL;
}

bool neighbours_include(const struct neighbours *neighbours, const struct ledger *quota)
{
    return find(neighbours, held_quota_key(quota)) != NULL;
}

uint64_t neighbours_size_of(const struct neighbours *neighbours, const struct ledger *quota)
{
    const struct neighbour *neighbour = find(neighbours, held_quota_key(quota));
    return neighbour ? neighbour->wanted : 0;
}

static bool is_among(const struct neighbour *neighbour, const struct ledger *levels, int depth)
{
    while (depth > 0 && held_quota_key(&levels[depth - 1]) != neighbour->quotas[0])
        depth--;
    return depth > 0;
}

/* Whether it is inside the quota, with no other reservation in between that would cover it. */
static bool is_directly_inside(const struct neighbours *neighbours, const struct neighbour *inner,
                               uint64_t key)
{
    int level = 1;
    while (level < HELD_LEVELS && inner->quotas[level] && inner->quotas[level] != key)
        level++;
    bool is_inside = level < HELD_LEVELS && inner->quotas[level];
    while (is_inside && --level > 0) {
        const struct neighbour *between = find(neighbours, inner->quotas[level]);
        is_inside = !between || !between->reserved;
    }
    return is_inside;
}

uint64_t neighbours_unused_inside(const struct neighbours *neighbours, const struct ledger *levels, int level)
{
    uint64_t unused = 0, key = held_quota_key(&levels[level]);
    for (size_t i = 0; i < neighbours->count; i++) {
        const struct neighbour *inner = &neighbours->items[i];
        if (is_directly_inside(neighbours, inner, key) && !is_among(inner, levels, level))
            unused += saturating_sub(inner->wanted, inner->used);
    }
    return unused;
}

/* An enclosing quota's use includes that of the quotas inside it, and they hold their own unused parts. */
static uint64_t owed_to(const struct neighbours *neighbours, const struct neighbour *outer)
{
    uint64_t owed = saturating_sub(outer->reserved, outer->used + outer->held);
    for (size_t i = 0; owed && i < neighbours->count; i++) {
        const struct neighbour *inner = &neighbours->items[i];
        if (is_directly_inside(neighbours, inner, outer->quotas[0]))
            owed = saturating_sub(owed, saturating_sub(inner->reserved, inner->used));
    }
    return owed;
}

/* How much the card must report as free for so many bytes to be available. */
static uint64_t with_unusable(uint64_t bytes)
{
    return bytes < PIECE_UNIT ? bytes : bytes + UNUSABLE_FREE_MAX;
}

struct neighbour_totals neighbours_total(const struct neighbours *neighbours, const struct ledger *levels,
                                         int depth)
{
    struct neighbour_totals totals = {0};
    for (size_t i = 0; i < neighbours->count; i++) {
        const struct neighbour *neighbour = &neighbours->items[i];
        if (is_among(neighbour, levels, depth))
            continue;
        uint64_t owed = owed_to(neighbours, neighbour);
        totals.reserved += neighbour->wanted;
        totals.owed += owed;
        totals.recently_owed += saturating_sub(owed, neighbour->lost);
        totals.taken += neighbour->taken;
    }
    totals.reserved = with_unusable(totals.reserved);
    totals.owed = with_unusable(totals.owed);
    totals.recently_owed = with_unusable(totals.recently_owed);
    return totals;
}
