#include "lib/runtime/handles.h"

#include <stdlib.h>
#include <string.h>

static struct hashtable objects;
static struct handle root; /* its children are the clients */
static uint64_t last_serial;
_Atomic unsigned handles_epoch;

struct handle *handle_find(uint32_t client, uint32_t handle)
{
    return hashtable_find(&objects, (uint64_t)client << 32 | handle);
}

struct handle *object_find_again(uint32_t client, uint32_t handle, uint64_t serial)
{
    struct handle *object = handle_find(client, handle);
    return object && object->serial == serial ? object : NULL;
}

struct handle *object_device(struct handle *object)
{
    while (object && object->type != OBJECT_DEVICE)
        object = object->parent;
    return object;
}

static bool is_within(const struct handle *object, const struct handle *ancestor)
{
    while (object && object != ancestor)
        object = object->parent;
    return object != NULL;
}

struct handle *handle_add(struct rm_client rm, struct handle *parent, uint32_t handle, enum object_type type)
{
    struct handle *stale = handle_find(rm.client, handle);
    if (stale && is_within(parent, stale))
        return NULL;
    if (stale)
        handle_drop(stale, rm.fd);
    struct handle *object = malloc(sizeof *object);
    if (!object)
        return NULL;
    parent = parent ? parent : &root;
    *object = (struct handle){
        .serial = ++last_serial, .type = type, .parent = parent, .next = parent->first_child, .device = {0}};
    if (object->next)
        object->next->previous = object;
    parent->first_child = object;
    if (type != OBJECT_MEMORY)
        handles_epoch++;
    hashtable_insert(&objects, &object->node, (uint64_t)rm.client << 32 | handle);
    return object;
}

void object_add_memory(struct rm_client rm, struct handle *parent, uint32_t handle, struct allocation *block)
{
    struct handle *object = handle_add(rm, parent, handle, OBJECT_MEMORY);
    /* Without an entry the block is never released: it stays charged, which is the safe side. */
    if (object)
        object->block = block;
}

static void drop_leaf(struct handle *object, int fd)
{
    struct handle *device = object_device(object);
    if (object->type == OBJECT_MEMORY)
        allocation_release(object->block, fd);
    if (object->type == OBJECT_CLIENT && object->account)
        account_release(object->account, fd);
    if (object->type == OBJECT_SUBDEVICE && device)
        device->device.subdevice = 0;
    if (object->type == OBJECT_PARTITION && device) {
        device->device.partition = 0;
        device->device.gpu = NULL;
    }
    *(object->previous ? &object->previous->next : &object->parent->first_child) = object->next;
    if (object->next)
        object->next->previous = object->previous;
    if (object->type != OBJECT_MEMORY)
        handles_epoch++;
    hashtable_remove(&objects, &object->node);
    free(object);
}

void handle_drop(struct handle *object, int fd)
{
    for (const struct handle *above = object->parent; object != above;) {
        while (object->first_child)
            object = object->first_child;
        struct handle *leaf = object;
        object = leaf->parent;
        drop_leaf(leaf, fd); // NOLINT(clang-analyzer-unix.Malloc): it unlinks the leaf from its parent
    }
}

void objects_drop_orphans(int fd)
{
    struct ctl_file ctl = ctl_file_of(fd);
    for (struct handle *client = root.first_child, *next; client; client = next) {
        next = client->next;
        if (client->account && account_is_orphaned(client->account, &ctl))
            handle_drop(client, fd);
    }
}

struct account *client_account(struct rm_client rm)
{
    struct handle *client = handle_find(rm.client, rm.client);
    if (!client || client->type != OBJECT_CLIENT)
        return NULL;
    if (client->account && account_is_ours(client->account))
        return client->account;
    if (client->account)
        account_release(client->account, rm.fd);
    return client->account = account_open(rm.fd);
}

struct gpu *object_gpu(struct rm_client rm, uint32_t handle)
{
    struct handle *device = object_device(handle_find(rm.client, handle));
    if (!device || device->device.gpu)
        return device ? device->device.gpu : NULL;

    struct handle seen = *device;
    struct inquiry inquiry;
    struct gpu_id id;
    runtime_unlock();
    bool answered = identity_find(&inquiry, rm, (uint32_t)seen.node.key, &seen.device, &id);
    runtime_lock();
    device = object_find_again(rm.client, (uint32_t)seen.node.key, seen.serial);
    struct gpu *gpu =
        answered && device && device->device.partition == id.instance ? gpu_register(&id) : NULL;
    identity_end_inquiry(&inquiry, gpu);
    if (!gpu)
        return NULL;
    if (!id.size && hierarchy_is_strict(&session.hierarchy))
        log_msg("warning: %s has no memory of its own, so the limit does not hold on it",
                gpu_label(&id).text);
    return device->device.gpu = gpu;
}

struct account *objects_find_user(const uint8_t uuid[16], struct gpu **gpu)
{
    struct account *found = NULL;
    for (const struct handle *client = root.first_child; client; client = client->next) {
        struct account *account = client->account;
        for (const struct handle *child = client->first_child; account && child; child = child->next) {
            struct gpu *used = child->type == OBJECT_DEVICE ? child->device.gpu : NULL;
            if (!used || memcmp(used->id.uuid, uuid, sizeof used->id.uuid) != 0)
                continue;
            /* A graphics client on the same GPU is second best. */
            if (!found || (account->is_seated && (!found->is_seated || found->engines & ENGINE_GRAPHICS))) {
                found = account;
                *gpu = used;
            }
        }
    }
    return found && account_is_ours(found) ? found : NULL;
}
