/* Every way to come by a second handle: duplicates, export descriptors and UVM mappings. */
#include "files.h"
#include "machine.h"
#include "memory.h"
#include "process.h"
#include "requests.h"

#include <errno.h>
#include <string.h>

enum {
    EXPORT_TYPE_RM = 1,
    IMPORTED_VIDEO = 1,
    IMPORTED_SYSTEM = 2,
    UVM_SLOT_SHIFT = 16
};

struct duplication {
    struct caller caller;
    const struct rm_dup *request;
    struct identity process;
    uint32_t handle;
};

static uint32_t duplicate(struct txn *txn, void *argument)
{
    struct duplication *dup = argument;
    uint32_t parent, status = resolve(txn, dup->caller, dup->request->parent, &parent);
    if (status != NV_OK)
        return status;
    uint32_t client_index = object_find(txn, SCOPE_CLIENTS, dup->request->source_client);
    uint32_t source_index = client_index ? object_find(txn, client_index, dup->request->source_handle) : 0;
    if (!source_index)
        return client_index ? NV_OBJECT_NOT_FOUND : NV_INVALID_CLIENT;
    const struct object *client = object_at(txn, client_index), *source = object_at(txn, source_index);
    if (!source->memory)
        return NV_INVALID_ARGUMENT;
    bool own = client_index == client_of(txn, parent) || same_process(&client->client.owner, &dup->process);
    if (!own && !source->shared && !client->shared)
        return NV_INSUFFICIENT_PERMISSIONS;
    dup->handle = dup->request->handle;
    return memory_import(txn, source_index, parent, &dup->handle);
}

uint32_t handle_dup(uint32_t file_id, struct rm_dup *request)
{
    struct duplication dup = {{file_id, request->client}, request, own_identity(), 0};
    reap_if_cheap();
    uint32_t status = transact(duplicate, &dup);
    if (status == NV_OK)
        request->handle = dup.handle;
    return status;
}

struct sharing {
    struct caller caller;
    const struct rm_share *request;
};

static uint32_t share(struct txn *txn, void *argument)
{
    const struct sharing *sharing = argument;
    uint32_t index, status = resolve(txn, sharing->caller, sharing->request->handle, &index);
    if (status == NV_OK)
        object_at(txn, index)->shared = sharing->request->type && !(sharing->request->action & SHARE_REVOKE);
    return status;
}

uint32_t handle_share(uint32_t file_id, const struct rm_share *request)
{
    return transact(share, &(struct sharing){{file_id, request->client}, request});
}

/* One object's way between a client and a slot of a file. */
struct passage {
    struct caller caller;
    uint32_t file_id, node, slot;
    uint32_t parent, handle; /* going in, the parent is a device, or 0 if none need be named */
    uint32_t new_handle, is_video;
};

static uint32_t put_in_slot(struct txn *txn, void *argument)
{
    const struct passage *passage = argument;
    uint32_t file = file_ensure(txn, passage->file_id, (int)passage->node), index, status;
    if (!file)
        return NV_INSUFFICIENT_RESOURCES;
    if (passage->parent) {
        if ((status = resolve(txn, passage->caller, passage->parent, &index)) != NV_OK)
            return status;
        struct heap_view view = heap_view(txn, index);
        object_at(txn, file)->gpu = view.gpu;
        object_at(txn, file)->file.instance = view.instance;
        object_at(txn, file)->shared = true;
    }
    if (!passage->handle)
        return memory_reference(txn, file, passage->slot, 0);
    if ((status = resolve(txn, passage->caller, passage->handle, &index)) != NV_OK)
        return status;
    uint32_t memory = object_at(txn, index)->memory;
    return memory ? memory_reference(txn, file, passage->slot, index) : NV_INVALID_ARGUMENT;
}

static uint32_t take_from_slot(struct txn *txn, void *argument)
{
    struct passage *passage = argument;
    uint32_t parent, status = resolve(txn, passage->caller, passage->parent, &parent);
    if (status != NV_OK)
        return status;
    uint32_t file = object_find(txn, SCOPE_FILES, passage->file_id);
    uint32_t reference = file ? object_find(txn, file, passage->slot) : 0;
    if (!reference)
        return NV_INVALID_PARAMETER;
    uint32_t memory = object_at(txn, reference)->memory;
    passage->new_handle = passage->handle;
    passage->is_video = memory_at(txn, memory)->is_video;
    return memory_import(txn, reference, parent, &passage->new_handle);
}

static struct passage passage_through(const struct control_call *call, int fd, uint32_t parent,
                                      uint32_t handle)
{
    return (struct passage){call->caller, control_file_id(fd), NODE_CONTROL, 0, parent, handle, 0, 0};
}

static uint32_t travel(txn_body *way, struct passage *passage)
{
    return passage->file_id ? transact(way, passage) : NV_INVALID_PARAMETER;
}

struct export_lookup {
    uint32_t file_id;
    struct object file;
};

static uint32_t find_export(struct txn *txn, void *argument)
{
    struct export_lookup *lookup = argument;
    uint32_t index = object_find(txn, SCOPE_FILES, lookup->file_id);
    if (!index || !object_at(txn, index)->shared)
        return NV_INVALID_PARAMETER;
    lookup->file = *object_at(txn, index);
    return NV_OK;
}

/* These two need a descriptor that has not been used for an export before. */
static uint32_t start_export(struct passage *passage)
{
    reap_if_stale();
    if (!passage->parent ||
        transact(find_export, &(struct export_lookup){.file_id = passage->file_id}) == NV_OK)
        return NV_INVALID_PARAMETER;
    return travel(put_in_slot, passage);
}

uint32_t control_export_object(const struct control_call *call)
{
    const struct export_object *params = call->params;
    struct passage passage = passage_through(call, params->fd, params->device, params->handle);
    return params->type == EXPORT_TYPE_RM ? start_export(&passage) : NV_INVALID_PARAMETER;
}

uint32_t control_create_export(const struct control_call *call)
{
    const struct create_export *params = call->params;
    struct passage passage = passage_through(call, params->fd, params->device, 0);
    return start_export(&passage);
}

uint32_t control_export_objects(const struct control_call *call)
{
    const struct export_objects *params = call->params;
    struct passage passage = passage_through(call, params->fd, params->device, 0);
    uint32_t status =
        params->count <= COUNT_OF(params->handles) && params->device ? NV_OK : NV_INVALID_ARGUMENT;
    reap_if_stale();
    for (uint32_t i = 0; i < params->count && status == NV_OK; i++) {
        passage.slot = params->index + i;
        passage.handle = params->handles[i];
        status = travel(put_in_slot, &passage);
    }
    return status;
}

uint32_t control_import_object(const struct control_call *call)
{
    struct import_object *params = call->params;
    struct passage passage = passage_through(call, params->fd, params->parent, params->handle);
    uint32_t status =
        params->type == EXPORT_TYPE_RM ? travel(take_from_slot, &passage) : NV_INVALID_PARAMETER;
    if (status == NV_OK)
        params->handle = passage.new_handle;
    return status;
}

uint32_t control_import_objects(const struct control_call *call)
{
    struct import_objects *params = call->params;
    struct passage passage = passage_through(call, params->fd, params->parent, 0);
    if (params->count > COUNT_OF(params->handles))
        return NV_INVALID_ARGUMENT;
    for (uint32_t i = 0; i < params->count; i++) {
        passage.slot = params->index + i;
        passage.handle = params->handles[i];
        uint32_t status = travel(take_from_slot, &passage);
        if (status != NV_OK) {
            while (i--)
                free_object(call->caller, params->handles[i]);
            return status;
        }
        params->handles[i] = passage.new_handle;
        params->types[i] = passage.is_video ? IMPORTED_VIDEO : IMPORTED_SYSTEM;
    }
    return NV_OK;
}

uint32_t control_export_info(const struct control_call *call)
{
    struct export_info *params = call->params;
    struct export_lookup lookup = {.file_id = control_file_id(params->fd)};
    uint32_t status = transact(find_export, &lookup);
    if (status != NV_OK)
        return status;
    params->instance = card_of(lookup.file.gpu)->instance;
    if (driver_version() >= SERIES(545))
        params->gpu_instance = lookup.file.file.instance ? lookup.file.file.instance : UINT32_MAX;
    return NV_OK;
}

/* A UVM range is known by its base alone, and holds one mapping. */
int handle_uvm(int fd, unsigned long request, void *argument)
{
    if (request != UVM_MAP && request != UVM_FREE && request != UVM_UNMAP && request != UVM_VALIDATE &&
        request != UVM_CREATE_RANGE)
        return ENOSYS;
    if (!argument)
        return EFAULT;
    uint64_t base;
    memcpy(&base, argument, sizeof base);
    struct passage passage = {.file_id = file_id_of(fd), .node = NODE_UVM, .slot = base >> UVM_SLOT_SHIFT};
    uint32_t status = NV_OK, status_at = offsetof(struct uvm_range, status);
    if (request == UVM_MAP) {
        struct uvm_map_tail tail;
        memcpy(&tail, (char *)argument + uvm_map_size(driver_version()) - sizeof tail, sizeof tail);
        passage.caller = (struct caller){control_file_id(tail.control_fd), tail.client};
        passage.handle = tail.handle;
        status_at = uvm_map_size(driver_version()) - sizeof status;
    } else if (request == UVM_FREE) {
        status_at = uvm_free_status_at(driver_version());
    } else if (request == UVM_UNMAP) {
        status_at += UUID_BYTES;
    }
    if (request != UVM_VALIDATE && request != UVM_CREATE_RANGE)
        status = travel(put_in_slot, &passage);
    memcpy((char *)argument + status_at, &status, sizeof status);
    return 0;
}
