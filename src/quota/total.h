/* What counts against a quota's limit on all GPUs together (ledger_total_limit).
 *
 * Each GPU has counters of its own, so no one compare-and-swap covers them. A process therefore charges its
 * GPU first and adds all GPUs up afterwards, and takes the charge back if the sum is too high. Of the charges
 * that stand, the last has seen all the others. A reservation does the same with its published size. */
#pragma once
#include "quota/hierarchy.h"

struct total_use {
    uint64_t bytes;
    uint64_t pending; /* the part that may yet be taken back */
    bool is_damaged;
};

/* For a request on this GPU from levels[0], at the enclosing level. It includes the unused part of the
 * reservations in that quota, except those that the request can draw on. Without a node directory it leaves
 * reservations out, and reads no file. */
struct total_use total_use(const struct ledger *levels, int level, const struct gpu_id *gpu,
                           const char *node_dir);

/* Reaps on every GPU of the quota. */
void total_reap(struct ledger *ledger, const struct ctl_file *ctl);

/* ledger_exiting_bytes for all GPUs. */
uint64_t total_exiting_bytes(const struct ledger *ledger, const struct ledger_slot *own);

/* For queries. The second reaps the levels that have a total, where that is due. The third gives what the
 * totals leave for this GPU, or NO_LIMIT. */
bool hierarchy_has_total(const struct hierarchy *hierarchy);
void hierarchy_reap_totals(struct hierarchy *hierarchy, const struct ctl_file *ctl);
uint64_t hierarchy_total_room(const struct hierarchy *hierarchy, const struct gpu_id *gpu,
                              const char *node_dir);
