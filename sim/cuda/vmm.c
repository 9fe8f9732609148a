/* Virtual memory management: memory and addresses made apart, and memory passed on as a descriptor. */
#include "memory.h"

#include <fcntl.h>

enum {
    HANDLE_TYPE_FD = 1,
    LOCATION_DEVICE = 1
};

struct properties {
    int type, handle_types, location_type, location_id;
};

static struct block *block_of(uint64_t handle)
{
    struct block *block = to_pointer(handle);
    return is_a(TYPE_BLOCK, block) && block->is_the_programs ? block : NULL;
}

API(cuMemGetAllocationGranularity, size_t *granularity, const struct properties *properties, int option)
{
    ENTER();
    REQUIRE(granularity && properties && (option == 0 || option == 1), ERROR_INVALID_VALUE);
    *granularity = GRANULE;
    return SUCCESS;
}

API(cuMemCreate, uint64_t *handle, size_t size, const struct properties *properties, uint64_t flags)
{
    ENTER();
    REQUIRE(handle && properties && !flags && size && size % GRANULE == 0, ERROR_INVALID_VALUE);
    bool on_device = properties->location_type == LOCATION_DEVICE;
    struct device *device = device_at(on_device ? properties->location_id : 0);
    REQUIRE(device, ERROR_INVALID_DEVICE);
    struct block *block;
    TRY(block_allocate(NULL, device, size, on_device ? ATTR_VMM : ATTR_HOST, &block));
    block->is_the_programs = true;
    block->can_export = properties->handle_types & HANDLE_TYPE_FD;
    *handle = (uintptr_t)block;
    return SUCCESS;
}

/* While the memory is mapped, the driver hears nothing of this. */
API(cuMemRelease, uint64_t handle)
{
    ENTER();
    struct block *block = block_of(handle);
    REQUIRE(block, ERROR_INVALID_VALUE);
    block->is_the_programs = false;
    block_release(block);
    return SUCCESS;
}

API(cuMemAddressReserve, uint64_t *address, size_t size, size_t alignment, uint64_t hint, uint64_t flags)
{
    (void)hint;
    ENTER();
    REQUIRE(address && !flags && size && size % GRANULE == 0 && !(alignment & (alignment - 1)),
            ERROR_INVALID_VALUE);
    *address =
        size <= INT64_MAX ? reserve_addresses(size, alignment > GRANULE ? alignment : GRANULE, false) : 0;
    REQUIRE(*address, ERROR_OUT_OF_MEMORY);
    return range_add((struct range){.address = *address, .size = size, .kind = RANGE_RESERVED});
}

API(cuMemAddressFree, uint64_t address, size_t size)
{
    ENTER();
    struct range *range = range_find(address, 1, true);
    REQUIRE(range && range->address == address && range->size == size && !range_find(address, size, false),
            ERROR_INVALID_VALUE);
    range_remove(range);
    release_addresses(address, size);
    return SUCCESS;
}

API(cuMemMap, uint64_t address, size_t size, size_t offset, uint64_t handle, uint64_t flags)
{
    ENTER();
    struct block *block = block_of(handle);
    const struct range *reserved = range_find(address, 1, true);
    REQUIRE(block && !flags && !offset && size && size <= block->size && (address | size) % GRANULE == 0,
            ERROR_INVALID_VALUE);
    REQUIRE(reserved && address + size <= reserved->address + reserved->size &&
                !range_find(address, size, false),
            ERROR_INVALID_VALUE);
    TRY(uvm_map(address, size, block->handle));
    block->users++;
    return range_add((struct range){address, size, RANGE_MAPPING, block->device, block, NULL, NULL, NULL});
}

static bool is_whole_mappings(uint64_t address, uint64_t size)
{
    uint64_t at = address;
    for (const struct range *range; at < address + size; at += range->size) {
        range = range_find(at, 1, false);
        if (!range || range->address != at || range->kind != RANGE_MAPPING)
            return false;
    }
    return size && at == address + size;
}

API(cuMemSetAccess, uint64_t address, size_t size, const void *descriptions, size_t count)
{
    ENTER();
    return descriptions && count && is_whole_mappings(address, size) ? SUCCESS : ERROR_INVALID_VALUE;
}

API(cuMemUnmap, uint64_t address, size_t size)
{
    ENTER();
    REQUIRE(is_whole_mappings(address, size), ERROR_INVALID_VALUE);
    for (struct range *range; (range = range_find(address, size, false));) {
        uvm_unmap(range->address, range->size);
        range_remove(range);
    }
    return SUCCESS;
}

API(cuMemExportToShareableHandle, int *fd, uint64_t handle, int type, uint64_t flags)
{
    ENTER();
    struct block *block = block_of(handle);
    REQUIRE(fd && block && block->can_export && type == HANDLE_TYPE_FD && !flags, ERROR_INVALID_VALUE);
    struct export_objects request = {.fd = gpusim_open(NODE_CONTROL, O_RDWR | O_CLOEXEC),
                                     .device = block->device->rm.device,
                                     .capacity = 1,
                                     .handles = {block->handle},
                                     .count = 1};
    uint32_t gpu_ids[MAX_GPUS] = {block->device->rm.card->gpu_id};
    uint32_t status = rm_escape(request.fd, ESCAPE_ATTACH_GPUS_TO_FD, gpu_ids, sizeof gpu_ids, NULL);
    if (status == NV_OK)
        status = rm_control(&session, session.client, CONTROL_EXPORT_OBJECTS, &request, sizeof request);
    block->is_shared |= status == NV_OK;
    if (status == NV_OK)
        *fd = request.fd;
    else
        rm_close_fd(request.fd);
    return from_status(status);
}

static result find_exporting_device(int fd, struct device **device)
{
    struct export_info info = {.fd = fd};
    REQUIRE(rm_control(&session, session.client, CONTROL_EXPORT_INFO, &info,
                       export_info_size(session.version)) == NV_OK,
            ERROR_INVALID_VALUE);
    for (int ordinal = 0; (*device = device_at(ordinal)); ordinal++)
        if ((*device)->rm.instance == info.instance)
            return SUCCESS;
    return ERROR_INVALID_DEVICE;
}

API(cuMemImportFromShareableHandle, uint64_t *handle, void *fd, int type)
{
    ENTER();
    REQUIRE(handle && type == HANDLE_TYPE_FD, ERROR_INVALID_VALUE);
    struct device *device;
    TRY(find_exporting_device((int)(intptr_t)fd, &device));
    struct import_objects request = {
        .fd = (int)(intptr_t)fd, .parent = device->rm.device, .handles = {take_handle()}, .count = 1};
    uint32_t status = rm_control(&session, session.client, CONTROL_IMPORT_OBJECTS, &request, sizeof request);
    if (status != NV_OK) {
        return_handle(request.handles[0]);
        return from_status(status);
    }
    struct info_entry entries[] = {{SURFACE_SIZE, 0}, {SURFACE_APERTURE, 0}};
    struct info_list list = {COUNT_OF(entries), (uintptr_t)entries};
    rm_control(&session, request.handles[0], CONTROL_SURFACE_INFO, &list, sizeof list);
    struct block *block;
    TRY(block_adopt(NULL, device, request.handles[0], entries[0].data * 4 * KIB, &block));
    block->is_the_programs = block->can_export = block->is_shared = true;
    *handle = (uintptr_t)block;
    return SUCCESS;
}
