/* A block is one memory handle of the driver's. A range is addresses that the program has been given. */
#pragma once

#include "cuda.h"

/* The attributes with which the real library asks for plain memory, and for VMM and pool memory. */
enum {
    ATTR_PLAIN = 0x18000000,
    ATTR_VMM = 0x38000000,
    ATTR_HOST = 0x1A000000
};
#define GRANULE (2 * MIB)

struct block {
    struct header header;
    struct device *device;
    uint32_t handle, users, peer_handles[MAX_GPUS];
    uint64_t size, address; /* the address is 0 for a block that has none of its own */
    uint64_t filled;        /* for a block that small allocations share */
    uint64_t requested;     /* with `attr`, what the driver was asked for */
    uint32_t attr;
    struct range *ranges;
    bool is_the_programs, can_export;
    bool is_shared; /* exported or imported */
};

enum range_kind {
    RANGE_PLAIN,
    RANGE_MANAGED,
    RANGE_POOLED,
    RANGE_HOST,
    RANGE_IMPORTED,
    RANGE_MAPPING,
    RANGE_RESERVED
};

struct range {
    uint64_t address, size;
    enum range_kind kind;
    struct device *device;
    struct block *block;
    struct range *previous, *next; /* in the block */
    struct memory_pool *pool;      /* if it is from a managed pool */
};

/* blocks.c */
result open_uvm(void);
void close_uvm(void);
uint64_t reserve_addresses(uint64_t size, uint64_t alignment, bool host_accessible);
void release_addresses(uint64_t address, uint64_t size);
result uvm_map(uint64_t address, uint64_t size, uint32_t handle);
void uvm_unmap(uint64_t address, uint64_t size);
void uvm_validate(uint64_t address, uint64_t size);
/* A block with one user. It owns `handle` from then on, even on failure. */
result block_adopt(struct context *context, struct device *device, uint32_t handle, uint64_t size,
                   struct block **block);
result block_allocate(struct context *context, struct device *device, uint64_t size, uint32_t attr,
                      struct block **block);
/* Gives a block addresses of its own. On failure the block is destroyed. */
result block_map(struct block *block);
void block_release(struct block *block);
void block_destroy(struct block *block);
/* Around a checkpoint: unmaps a block; allocates and maps it again. */
result block_suspend(void *object);
result block_resume(void *object);

/* The range takes over one use of its block, even on failure. */
result range_add(struct range range);
/* The range that overlaps these addresses. Reservations are a layer of their own, beneath the rest. */
struct range *range_find(uint64_t address, uint64_t size, bool reservation);
void range_remove(struct range *range);
bool has_managed_memory(void);

/* contents.c. The owner is a block, or a range that has none. */
void forget_contents(const void *owner);
/* Moves all contents to a host copy, or on failure none. */
result save_contents(void);
result load_contents(void);
void drop_saved_contents(void);

/* pool.c */
/* Frees what any of the allocation calls returned; pooled memory goes back to its pool. */
result free_address(uint64_t address, const struct stream *stream);
result pool_allocate(struct device *device, uint64_t *address, size_t size);
void pool_trim(struct device *device);
/* Every pool gives back what it can spare. */
void pools_after_wait(struct device *device);

/* managed_pool.c. The stream is NULL for a free that is not stream-ordered. */
void managed_pool_free(struct range *range, const struct stream *stream);
void managed_pools_after_wait(void);

/* sharing.c */
result share_with_peers(struct block *block);
/* After a restore, in which its duplicates went with the old client. */
result share_with_peers_again(struct block *block);
