/* A block is one piece of charged memory, from the promise until the last handle to it goes. */
#pragma once
#include "lib/runtime/client.h"

struct allocation {
    unsigned references;
    struct account *account;
    struct gpu *gpu;
    enum kind kind;
    uint64_t promised, bytes;

    /* Only for memory that others can reach; see lib/memory/sharing.h. */
    uint32_t tag, proposed_tag;
    uint32_t shared_levels; /* bits; at the other levels it is charged to the account */
    bool is_imported;
};

enum admission {
    ADMITTED,
    REFUSED,
    UNCOUNTED, /* it cannot be counted, and the quota's terms let it pass */
};

/* Reserves the bytes at every level, innermost first. A refusal is recorded and reported.
 * This and the next may unlock while they wait for an exiting process. */
enum admission allocation_charge(struct allocation **block, struct account *account, struct gpu *gpu, int fd,
                                 enum kind kind, uint64_t bytes);

/* Turns the promise into a charge. False if the driver took more than was promised and that does not fit. */
bool allocation_commit(struct allocation *block, int fd, uint64_t bytes);

/* One that is not charged yet, for an import. */
struct allocation *allocation_new(struct account *account, struct gpu *gpu, enum kind kind);

/* The last reference refunds it, or takes back its promise. */
void allocation_release(struct allocation *block, int fd);

/* What runtime_cannot_count decides, as an admission. */
static inline enum admission admit_uncounted(const char *reason)
{
    return runtime_cannot_count(reason) ? REFUSED : UNCOUNTED;
}
