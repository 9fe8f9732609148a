/* The reservations on one GPU, as the node directory shows them at one moment. */
#pragma once
#include "quota/hierarchy.h"

/* A full card reports a little free memory that no request gets: 2 MiB on an H200. */
#define UNUSABLE_FREE_MAX (UINT64_C(8) << 20)

struct neighbours {
    size_t count;
    struct neighbour *items;
};

/* The control file, which may be NULL, shows at once which of their processes have been killed. */
struct neighbours neighbours_read(const char *node_dir, const struct gpu_id *gpu, const struct ctl_file *ctl);
void neighbours_free(struct neighbours *neighbours);

/* Sums over the reservations that are not those of the given quotas. They are for comparing with the card's
 * free memory, so the sizes include its unusable part. */
struct neighbour_totals {
    uint64_t reserved;
    uint64_t owed;          /* promised, but neither used nor held */
    uint64_t recently_owed; /* the part that is probably changing hands, rather than lost */
    uint64_t taken;         /* only rises: by as much as `owed` has fallen through their allocating */
};

struct neighbour_totals neighbours_total(const struct neighbours *neighbours, const struct ledger *levels,
                                         int depth);

/* The unused part of the reservations inside the quota at `level`, apart from those of the levels before it.
 */
uint64_t neighbours_unused_inside(const struct neighbours *neighbours, const struct ledger *levels,
                                  int level);

bool neighbours_include(const struct neighbours *neighbours, const struct ledger *quota);
uint64_t neighbours_size_of(const struct neighbours *neighbours, const struct ledger *quota); /* or 0 */
