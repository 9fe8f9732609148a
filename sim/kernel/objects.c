#include "objects.h"
#include "memory.h"
#include "scheduler.h"

#include <string.h>

#define FIRST_PICKED_HANDLE 0xCAF00000U

static uint32_t pool_start(enum pool_name name)
{
    return 1 + (name == POOL_MEMORY ? 0 : name * LISTED_POOL_ROWS);
}

static uint32_t *free_link(struct txn *txn, enum pool_name name, uint32_t index)
{
    return name == POOL_MEMORY ? &memory_at(txn, index)->next_free : &object_at(txn, index)->hash_next;
}

uint32_t pool_take(struct txn *txn, enum pool_name name)
{
    struct pool *pool = row(txn, TABLE_POOL, name);
    uint32_t index = pool->first_free;
    if (index)
        pool->first_free = *free_link(txn, name, index);
    else if (pool->ever_used < (name < POOL_OBJECTS ? LISTED_POOL_ROWS : OBJECT_ROWS - pool_start(name)))
        index = pool_start(name) + pool->ever_used++;
    pool->in_use += index != 0;
    return index;
}

void pool_return(struct txn *txn, enum pool_name name, uint32_t index)
{
    struct pool *pool = row(txn, TABLE_POOL, name);
    *free_link(txn, name, index) = pool->first_free;
    pool->first_free = index;
    pool->in_use--;
}

static enum pool_name pool_of(enum kind kind)
{
    return kind <= KIND_CHANNEL ? (enum pool_name)(POOL_FILES + kind - KIND_FILE) : POOL_OBJECTS;
}

void ring_append(struct txn *txn, enum ring ring, uint32_t *first, uint32_t index)
{
    struct links *links = &object_at(txn, index)->links[ring];
    if (!*first) {
        *first = links->previous = links->next = index;
        return;
    }
    *links = (struct links){object_at(txn, *first)->links[ring].previous, *first};
    object_at(txn, links->previous)->links[ring].next = index;
    object_at(txn, links->next)->links[ring].previous = index;
}

void ring_remove(struct txn *txn, enum ring ring, uint32_t *first, uint32_t index)
{
    struct links *links = &object_at(txn, index)->links[ring];
    object_at(txn, links->previous)->links[ring].next = links->next;
    object_at(txn, links->next)->links[ring].previous = links->previous;
    if (*first == index)
        *first = links->next == index ? 0 : links->next;
    *links = (struct links){0};
}

static uint32_t hash(uint32_t scope, uint32_t handle)
{
    return (((uint64_t)scope << 32 | handle) * UINT64_C(0x9E3779B97F4A7C15) >> 40) % HASH_ROWS;
}

uint32_t object_find(struct txn *txn, uint32_t scope, uint32_t handle)
{
    uint32_t index;
    struct object object;
    for (peek(txn, TABLE_HASH, hash(scope, handle), &index); index; index = object.hash_next) {
        peek(txn, TABLE_OBJECT, index, &object);
        if (object.scope == scope && object.handle == handle)
            break;
    }
    return index;
}

uint32_t object_add(struct txn *txn, enum kind kind, uint32_t parent, uint32_t scope, uint32_t handle)
{
    uint32_t index = pool_take(txn, pool_of(kind));
    if (!index)
        return 0;
    uint32_t *chain = row(txn, TABLE_HASH, hash(scope, handle));
    struct object *object = memset(object_at(txn, index), 0, sizeof *object);
    object->kind = kind;
    object->scope = scope;
    object->handle = handle;
    object->hash_next = *chain;
    object->parent = parent;
    *chain = index;
    if (parent) {
        object->gpu = object_at(txn, parent)->gpu;
        ring_append(txn, RING_SIBLINGS, &object_at(txn, parent)->first_child, index);
    }
    return index;
}

static void unhash(struct txn *txn, uint32_t index)
{
    const struct object *object = object_at(txn, index);
    uint32_t *link = row(txn, TABLE_HASH, hash(object->scope, object->handle));
    uint32_t before = 0;
    struct object other;
    for (uint32_t at = *link; at != index; at = other.hash_next) {
        peek(txn, TABLE_OBJECT, at, &other);
        before = at;
    }
    *(before ? &object_at(txn, before)->hash_next : link) = object->hash_next;
}

static void leave_account(struct txn *txn, const struct object *object)
{
    if (object->class_id == CLASS_MIG_MONITOR)
        object_at(txn, object->scope)->client.monitors--;
    struct object *account = account_find(txn, object->scope, object->gpu);
    if (!account)
        return;
    account->account.devices -= object->kind == KIND_DEVICE;
    account->account.compute_objects -= object->class_id == CLASS_COMPUTE;
    account->account.graphics_objects -= object->class_id == CLASS_GRAPHICS;
    if (object->class_id == CLASS_MIG_SUBSCRIPTION)
        account->account.instance = 0;
}

void object_remove(struct txn *txn, uint32_t index)
{
    struct object *object = object_at(txn, index);
    if (object->memory)
        memory_detach(txn, index);
    else if (object->kind == KIND_CHANNEL || object->kind == KIND_MARK)
        scheduler_forget(txn, index);
    else if (object->kind == KIND_DEVICE || object->kind == KIND_OTHER)
        leave_account(txn, object);
    if (object->parent)
        ring_remove(txn, RING_SIBLINGS, &object_at(txn, object->parent)->first_child, index);
    unhash(txn, index);
    pool_return(txn, pool_of(object->kind), index);
    object->kind = KIND_FREE;
}

uint32_t resolve(struct txn *txn, struct caller caller, uint32_t handle, uint32_t *index)
{
    uint32_t client = object_find(txn, SCOPE_CLIENTS, caller.client);
    if (!client || object_at(txn, client)->client.file_id != caller.file_id)
        return NV_INVALID_CLIENT;
    *index = handle == caller.client ? client : object_find(txn, client, handle);
    return *index ? NV_OK : NV_OBJECT_NOT_FOUND;
}

uint32_t client_of(struct txn *txn, uint32_t index)
{
    const struct object *object = object_at(txn, index);
    return object->kind == KIND_CLIENT ? index : object->scope % OBJECT_ROWS;
}

uint32_t add_child(struct txn *txn, enum kind kind, uint32_t parent, uint32_t *handle, uint32_t *index)
{
    uint32_t client = client_of(txn, parent);
    struct object *owner = object_at(txn, client);
    if (*handle && (*handle == owner->handle || object_find(txn, client, *handle)))
        return NV_INSERT_DUPLICATE_NAME;
    while (!*handle || object_find(txn, client, *handle))
        *handle = FIRST_PICKED_HANDLE + owner->client.last_handle++ % OBJECT_ROWS;
    *index = object_add(txn, kind, parent, client, *handle);
    return *index ? NV_OK : NV_INSUFFICIENT_RESOURCES;
}

struct object *account_find(struct txn *txn, uint32_t client, uint32_t gpu)
{
    uint32_t index = object_find(txn, SCOPE_ACCOUNTS + client, gpu);
    return index ? object_at(txn, index) : NULL;
}

struct object *account_ensure(struct txn *txn, uint32_t client, uint32_t gpu)
{
    if (!account_find(txn, client, gpu)) {
        uint32_t index = object_add(txn, KIND_ACCOUNT, client, SCOPE_ACCOUNTS + client, gpu);
        if (index)
            object_at(txn, index)->gpu = gpu;
    }
    return account_find(txn, client, gpu);
}

struct freeing {
    struct caller caller;
    uint32_t handle;
    bool done;
};

static bool remove_one_leaf(struct txn *txn, uint32_t root)
{
    uint32_t leaf = root;
    struct object object;
    for (peek(txn, TABLE_OBJECT, leaf, &object); object.first_child; peek(txn, TABLE_OBJECT, leaf, &object))
        leaf = object.first_child;
    object_remove(txn, leaf);
    return leaf == root;
}

static uint32_t free_under_object(struct txn *txn, void *argument)
{
    struct freeing *freeing = argument;
    uint32_t root, status = resolve(txn, freeing->caller, freeing->handle, &root);
    freeing->done = status != NV_OK || remove_one_leaf(txn, root);
    return status;
}

static uint32_t free_under_file(struct txn *txn, void *argument)
{
    struct freeing *freeing = argument;
    uint32_t root = object_find(txn, SCOPE_FILES, freeing->handle);
    freeing->done = !root || remove_one_leaf(txn, root);
    return NV_OK;
}

uint32_t free_object(struct caller caller, uint32_t handle)
{
    struct freeing freeing = {caller, handle, false};
    uint32_t status = NV_OK;
    while (!freeing.done)
        status = transact(free_under_object, &freeing);
    return status;
}

void free_file(uint32_t file_id)
{
    struct freeing freeing = {.handle = file_id};
    while (!freeing.done)
        transact(free_under_file, &freeing);
}

struct listing {
    enum pool_name name;
    uint32_t at;
    struct object *copy;
    struct identity *owner;
};

static uint32_t read_listed(struct txn *txn, void *argument)
{
    struct listing *listing = argument;
    struct pool pool;
    peek(txn, TABLE_POOL, listing->name, &pool);
    if (listing->at >= pool.ever_used)
        return NV_OBJECT_NOT_FOUND;
    peek(txn, TABLE_OBJECT, pool_start(listing->name) + listing->at, listing->copy);
    if (listing->owner && listing->copy->kind != KIND_FREE)
        *listing->owner = object_at(txn, listing->copy->scope % OBJECT_ROWS)->client.owner;
    return NV_OK;
}

bool next_object(enum pool_name name, uint32_t *cursor, struct object *copy, struct identity *owner)
{
    while (transact(read_listed, &(struct listing){name, (*cursor)++, copy, owner}) == NV_OK)
        if (copy->kind != KIND_FREE)
            return true;
    return false;
}
