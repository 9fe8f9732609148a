/* The tree of objects: files own clients, clients own devices, and so on down. An object's name is a scope
 * and a handle. The scope of a client's objects is the client's index; that of references, their file's. */
#pragma once

#include "store.h"

#include <stdbool.h>

enum {
    SCOPE_FILES = OBJECT_ROWS,
    SCOPE_CLIENTS,
    SCOPE_ACCOUNTS = 1 << 28, /* plus the client's index; the handle is the GPU */
    SCOPE_MARKS = 1 << 29,    /* plus the client's index */
};

/* Who makes a request: the open file (after REGISTER_FD, the one it is linked to) and the client named. */
struct caller {
    uint32_t file_id, client;
};

/* Functions that return an index return 0 for "none" or "no room". */
uint32_t pool_take(struct txn *txn, enum pool_name name);
void pool_return(struct txn *txn, enum pool_name name, uint32_t index);

void ring_append(struct txn *txn, enum ring ring, uint32_t *first, uint32_t index);
void ring_remove(struct txn *txn, enum ring ring, uint32_t *first, uint32_t index);

uint32_t object_find(struct txn *txn, uint32_t scope, uint32_t handle);
uint32_t object_add(struct txn *txn, enum kind kind, uint32_t parent, uint32_t scope, uint32_t handle);
/* For an object without children. */
void object_remove(struct txn *txn, uint32_t index);

/* An object of the caller's client, or the client itself. */
uint32_t resolve(struct txn *txn, struct caller caller, uint32_t handle, uint32_t *index);
/* The index of the client that an object belongs to. */
uint32_t client_of(struct txn *txn, uint32_t index);
/* Adds a child to an object of a client. A handle of 0 is replaced by one that the driver picks. */
uint32_t add_child(struct txn *txn, enum kind kind, uint32_t parent, uint32_t *handle, uint32_t *index);
struct object *account_find(struct txn *txn, uint32_t client, uint32_t gpu);
struct object *account_ensure(struct txn *txn, uint32_t client, uint32_t gpu);

/* These free an object and all beneath it, one transaction at a time. */
uint32_t free_object(struct caller caller, uint32_t handle);
void free_file(uint32_t file_id);

/* Walks a listed pool: start with *cursor = 0. For accounts and channels, `owner` receives their process. */
bool next_object(enum pool_name name, uint32_t *cursor, struct object *copy, struct identity *owner);
