/* The driver's tree of objects, as far as a module depends on it. Every operation takes constant time for
 * each object. */
#include <stdlib.h>

#include "lib/runtime/private.h"

_Atomic unsigned handles_epoch;

static struct hashtable handles;
static struct handle root; /* its children are the clients */
static uint64_t last_serial;

struct handle *handle_find(uint32_t client, uint32_t handle)
{
    return hashtable_find(&handles, (uint64_t)client << 32 | handle);
}

struct handle_ref handle_ref(const struct handle *handle)
{
    return handle ? (struct handle_ref){handle->node.key, handle->serial} : (struct handle_ref){0};
}

struct handle *handle_deref(struct handle_ref ref)
{
    struct handle *handle = hashtable_find(&handles, ref.key);
    return handle && handle->serial == ref.serial ? handle : NULL;
}

struct handle *handle_first_client(void)
{
    return root.first_child;
}

struct handle *handle_device(struct handle *handle)
{
    while (handle && handle->type != OBJECT_DEVICE)
        handle = handle->parent;
    return handle;
}

const struct handle *handle_next_within(const struct handle *handle, const struct handle *top)
{
    if (handle->first_child)
        return handle->first_child;
    while (handle != top && !handle->next)
        handle = handle->parent;
    return handle == top ? NULL : handle->next;
}

static bool is_within(const struct handle *handle, const struct handle *ancestor)
{
    while (handle && handle != ancestor)
        handle = handle->parent;
    return handle != NULL;
}

struct handle *handle_add(struct rm_client rm, struct handle *parent, uint32_t number, enum object_type type)
{
    struct handle *stale = handle_find(rm.client, number);
    if (stale && is_within(parent, stale))
        return NULL;
    if (stale)
        handle_drop(stale, rm.fd);
    struct handle *handle = malloc(sizeof *handle);
    if (!handle)
        return NULL;
    parent = parent ? parent : &root;
    *handle = (struct handle){
        .serial = ++last_serial, .type = type, .parent = parent, .next = parent->first_child, .device = {0}};
    if (handle->next)
        handle->next->previous = handle;
    parent->first_child = handle;
    if (type != OBJECT_MEMORY)
        handles_epoch++;
    hashtable_insert(&handles, &handle->node, (uint64_t)rm.client << 32 | number);
    return handle;
}

static void drop_leaf(struct handle *handle, int fd)
{
    struct handle *owner = handle_device(handle);
    if (handle->release)
        handle->release(handle->data, fd);
    if (handle->type == OBJECT_SUBDEVICE && owner)
        owner->device.subdevice = 0;
    if (handle->type == OBJECT_PARTITION && owner) {
        owner->device.partition = 0;
        owner->device.gpu = NULL;
    }
    *(handle->previous ? &handle->previous->next : &handle->parent->first_child) = handle->next;
    if (handle->next)
        handle->next->previous = handle->previous;
    if (handle->type != OBJECT_MEMORY)
        handles_epoch++;
    hashtable_remove(&handles, &handle->node);
    free(handle);
}

void handle_drop(struct handle *handle, int fd)
{
    for (const struct handle *above = handle->parent; handle != above;) {
        while (handle->first_child)
            handle = handle->first_child;
        struct handle *leaf = handle;
        handle = leaf->parent;
        drop_leaf(leaf, fd); // NOLINT(clang-analyzer-unix.Malloc): it unlinks the leaf from its parent
    }
}
