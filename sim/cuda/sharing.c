/* IPC handles and peer access. Both are duplicates of a memory handle. */
#include "memory.h"

#define IPC_MAGIC 0x69706373U

struct ipc_handle {
    uint32_t magic, client, handle, unused;
    uint64_t block_size, offset, size, padding[3];
};
_Static_assert(sizeof(struct ipc_handle) == 64, "passed by value");

static uint32_t duplicate(const struct device *device, uint32_t client, uint32_t source, uint32_t *handle)
{
    struct rm_dup request = {session.client, device->rm.device, take_handle(), client, source, 0, 0};
    uint32_t status = rm_escape(session.fd, ESCAPE_DUP, &request, sizeof request, &request.status);
    if (status == NV_OK)
        *handle = request.handle;
    else
        return_handle(request.handle);
    return status;
}

API(cuIpcGetMemHandle, struct ipc_handle *handle, uint64_t address)
{
    ENTER();
    const struct range *range = range_find(address, 1, false);
    REQUIRE(handle && range && range->kind == RANGE_PLAIN, ERROR_INVALID_VALUE);
    struct block *block = range->block;
    struct rm_share request = {session.client, block->handle, session.client, 1, SHARE_WITH_ALL, 0, 0};
    if (!block->is_shared)
        TRY(from_status(rm_escape(session.fd, ESCAPE_SHARE, &request, sizeof request, &request.status)));
    block->is_shared = true;
    *handle = (struct ipc_handle){IPC_MAGIC,     session.client,
                                  block->handle, 0,
                                  block->size,   range->address - block->address,
                                  range->size,   {0}};
    return SUCCESS;
}

API(cuIpcOpenMemHandle_v2, uint64_t *address, struct ipc_handle handle, unsigned flags)
{
    ENTER();
    struct context *context;
    TRY(current_context(&context));
    REQUIRE(address && flags <= 1 && handle.magic == IPC_MAGIC, ERROR_INVALID_VALUE);
    REQUIRE(handle.client != session.client, ERROR_INVALID_CONTEXT);
    uint32_t own;
    REQUIRE(duplicate(context->device, handle.client, handle.handle, &own) == NV_OK, ERROR_INVALID_HANDLE);
    struct block *block;
    TRY(block_adopt(context, context->device, own, handle.block_size, &block));
    block->is_shared = true;
    TRY(block_map(block));
    *address = block->address + handle.offset;
    return range_add(
        (struct range){*address, handle.size, RANGE_IMPORTED, block->device, block, NULL, NULL, NULL});
}
VARIANT(cuIpcOpenMemHandle, (uint64_t * address, struct ipc_handle handle, unsigned flags),
        cuIpcOpenMemHandle_v2(address, handle, flags))

API(cuIpcCloseMemHandle, uint64_t address)
{
    ENTER();
    struct range *range = range_find(address, 1, false);
    REQUIRE(range && range->address == address && range->kind == RANGE_IMPORTED, ERROR_INVALID_VALUE);
    range_remove(range);
    return SUCCESS;
}

result share_with_peers(struct block *block)
{
    for (int ordinal = 0; device_at(ordinal); ordinal++) {
        uint32_t *handle = &block->peer_handles[ordinal];
        bool wanted = block->header.context->peer_devices >> ordinal & 1;
        if (wanted && !*handle) {
            TRY(from_status(duplicate(device_at(ordinal), session.client, block->handle, handle)));
        } else if (!wanted && *handle) {
            free_handle(*handle);
            *handle = 0;
        }
    }
    return SUCCESS;
}

result share_with_peers_again(struct block *block)
{
    if (!block->header.context || !block->is_the_programs)
        return SUCCESS;
    for (int ordinal = 0; device_at(ordinal); ordinal++) {
        if (block->peer_handles[ordinal])
            return_handle(block->peer_handles[ordinal]);
        block->peer_handles[ordinal] = 0;
    }
    return share_with_peers(block);
}

static bool can_reach(const struct device *device, const struct device *peer)
{
    return device != peer && !device->rm.swizz_id && !peer->rm.swizz_id;
}

API(cuDeviceCanAccessPeer, int *can, int ordinal, int peer)
{
    ENTER();
    REQUIRE(can, ERROR_INVALID_VALUE);
    REQUIRE(device_at(ordinal) && device_at(peer), ERROR_INVALID_DEVICE);
    *can = can_reach(device_at(ordinal), device_at(peer));
    return SUCCESS;
}

static result set_peer_access(struct context *peer, bool enabled)
{
    ENTER();
    struct context *context;
    TRY(current_context(&context));
    REQUIRE(is_a(TYPE_CONTEXT, peer) && peer->id, ERROR_INVALID_CONTEXT);
    REQUIRE(can_reach(context->device, peer->device), ERROR_PEER_ACCESS_UNSUPPORTED);
    REQUIRE((peer->peer_devices >> context->device->ordinal & 1) != enabled,
            enabled ? ERROR_PEER_ACCESS_ALREADY_ENABLED : ERROR_PEER_ACCESS_NOT_ENABLED);
    peer->peer_devices ^= 1U << context->device->ordinal;
    for (struct header *object = peer->objects; object; object = object->next)
        if (object->type == TYPE_BLOCK && ((struct block *)object)->is_the_programs)
            TRY(share_with_peers((struct block *)object));
    return SUCCESS;
}
VARIANT(cuCtxEnablePeerAccess, (struct context * peer, unsigned flags),
        flags ? ERROR_INVALID_VALUE : set_peer_access(peer, true))
VARIANT(cuCtxDisablePeerAccess, (struct context * peer), set_peer_access(peer, false))
