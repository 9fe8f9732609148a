/* Transactions on the shared tables. They take no lock, so a process that is killed or stopped at any
 * instruction leaves the state whole and delays nobody, just as a system call would.
 *
 * A body may be run several times and be abandoned at any read. It must change nothing but rows and its own
 * results, and hold no resource. Its changes to rows count only if it returns NV_OK. */
#pragma once

#include "tables.h"

enum table {
    TABLE_POOL,
    TABLE_GPU,
    TABLE_FINISHED,
    TABLE_HASH,
    TABLE_OBJECT,
    TABLE_MEMORY,
    TABLES
};

struct txn;
typedef uint32_t txn_body(struct txn *txn, void *argument);

size_t store_size(void);
uint32_t transact(txn_body *body, void *argument);
/* The transaction's own copy of a row, to read and change. A transaction has room for only a few dozen. */
void *row(struct txn *txn, enum table table, uint32_t index);
/* Reads a row without using up that room. */
void peek(struct txn *txn, enum table table, uint32_t index, void *copy);
/* Reads one row, outside any transaction. */
void read_row(enum table table, uint32_t index, void *copy);

static inline struct object *object_at(struct txn *txn, uint32_t index)
{
    return row(txn, TABLE_OBJECT, index);
}

static inline struct memory *memory_at(struct txn *txn, uint32_t index)
{
    return row(txn, TABLE_MEMORY, index);
}

static inline struct gpu *gpu_at(struct txn *txn, uint32_t gpu)
{
    return row(txn, TABLE_GPU, gpu);
}
