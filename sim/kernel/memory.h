/* Memory and the handles that keep it: rounding, heaps, ownership and the per-process figures. */
#pragma once

#include "objects.h"

struct memory_request {
    struct caller caller;
    uint32_t parent, handle, class_id; /* a handle of 0 is replaced */
    uint32_t attr, attr2;              /* attr is given the page size that was used */
    uint64_t size;                     /* replaced by the rounded size */
};

/* What a client sees of the GPU beneath one of its objects. */
struct heap_view {
    uint32_t gpu, instance;
    bool permitted; /* false on a MIG GPU for a client that has neither subscribed nor may monitor */
    uint64_t ram_size, size, free;
};

uint32_t memory_allocate(struct memory_request *request);
/* Makes an object one more handle of a memory. */
uint32_t memory_attach(struct txn *txn, uint32_t index, uint32_t memory);
void memory_detach(struct txn *txn, uint32_t index);
/* Gives a client a copy of a memory handle, beneath `parent`. */
uint32_t memory_import(struct txn *txn, uint32_t source, uint32_t parent, uint32_t *handle);
/* Puts a copy of a memory handle (or with 0, nothing) in a slot of a file's, in place of what was there. */
uint32_t memory_reference(struct txn *txn, uint32_t file, uint32_t slot, uint32_t source);
struct heap_view heap_view(struct txn *txn, uint32_t index);
