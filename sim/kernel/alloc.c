/* Requests that make objects: RM_ALLOC, and the older ways to allocate memory. */
#include "files.h"
#include "machine.h"
#include "memory.h"
#include "process.h"
#include "requests.h"

#include <string.h>

#define FIRST_CLIENT_HANDLE 0xC1D00000U
enum {
    LOCATION_VIDEO = 0
};

struct creation {
    const struct alloc_request *request;
    struct identity owner;
    uint32_t gpu, instance, handle;
};

static uint32_t create_client(struct txn *txn, void *argument)
{
    struct creation *creation = argument;
    creation->handle = creation->request->handle;
    if (creation->handle && object_find(txn, SCOPE_CLIENTS, creation->handle))
        return NV_INSERT_DUPLICATE_NAME;
    while (!creation->handle || object_find(txn, SCOPE_CLIENTS, creation->handle))
        creation->handle = FIRST_CLIENT_HANDLE + ++machine->last_client % OBJECT_ROWS;
    uint32_t file = file_ensure(txn, creation->request->caller.file_id, NODE_CONTROL);
    uint32_t index = file ? object_add(txn, KIND_CLIENT, file, SCOPE_CLIENTS, creation->handle) : 0;
    if (!index)
        return NV_INSUFFICIENT_RESOURCES;
    struct object *client = object_at(txn, index);
    client->class_id = CLASS_CLIENT;
    client->client.owner = creation->owner;
    client->client.file_id = creation->request->caller.file_id;
    return NV_OK;
}

/* KIND_FREE: any parent will do. */
static void classify(uint32_t class_id, enum kind *kind, enum kind *parent)
{
    static const struct {
        uint32_t class_id;
        enum kind kind, parent;
    } classes[] = {
        {CLASS_DEVICE, KIND_DEVICE, KIND_CLIENT},
        {CLASS_SUBDEVICE, KIND_SUBDEVICE, KIND_DEVICE},
        {CLASS_CHANNEL_GROUP, KIND_CHANNEL, KIND_DEVICE},
        {CLASS_MIG_SUBSCRIPTION, KIND_OTHER, KIND_SUBDEVICE},
        {CLASS_MIG_MONITOR, KIND_OTHER, KIND_CLIENT},
        {CLASS_CHANNEL, KIND_OTHER, KIND_CHANNEL},
        {CLASS_COMPUTE, KIND_OTHER, KIND_CHANNEL},
        {CLASS_GRAPHICS, KIND_OTHER, KIND_CHANNEL},
    };
    *kind = KIND_OTHER;
    *parent = KIND_FREE;
    for (size_t i = 0; i < COUNT_OF(classes); i++)
        if (classes[i].class_id == class_id) {
            *kind = classes[i].kind;
            *parent = classes[i].parent;
        }
}

static uint32_t join_account(struct txn *txn, struct object *object, const struct creation *creation)
{
    if (object->class_id == CLASS_MIG_MONITOR)
        object_at(txn, object->scope)->client.monitors++;
    if (object->kind == KIND_DEVICE) {
        object->gpu = creation->gpu;
        if (!account_ensure(txn, object->scope, object->gpu))
            return NV_INSUFFICIENT_RESOURCES;
    }
    struct object *account = account_find(txn, object->scope, object->gpu);
    if (!account)
        return NV_OK;
    account->account.devices += object->kind == KIND_DEVICE;
    account->account.compute_objects += object->class_id == CLASS_COMPUTE;
    account->account.graphics_objects += object->class_id == CLASS_GRAPHICS;
    if (object->class_id != CLASS_MIG_SUBSCRIPTION)
        return NV_OK;
    if (!card_of(object->gpu)->mig_count)
        return NV_NOT_SUPPORTED;
    if (account->account.instance || !creation->instance ||
        creation->instance > card_of(object->gpu)->mig_count)
        return NV_INVALID_ARGUMENT;
    account->account.instance = creation->instance;
    return NV_OK;
}

static uint32_t create_object(struct txn *txn, void *argument)
{
    struct creation *creation = argument;
    const struct alloc_request *request = creation->request;
    uint32_t parent, index, status = resolve(txn, request->caller, request->parent, &parent);
    if (status != NV_OK)
        return status;
    enum kind kind, parent_kind;
    classify(request->class_id, &kind, &parent_kind);
    if (parent_kind != KIND_FREE && object_at(txn, parent)->kind != parent_kind)
        return NV_INVALID_OBJECT_PARENT;
    /* A real channel takes memory that no request sizes. Here it only needs that much to be free. */
    if (kind == KIND_CHANNEL && card_of(object_at(txn, parent)->gpu)->heap_size &&
        heap_view(txn, parent).free < 2 * MIB)
        return NV_NO_MEMORY;
    creation->handle = request->handle;
    status = add_child(txn, kind, parent, &creation->handle, &index);
    if (status != NV_OK)
        return status;
    object_at(txn, index)->class_id = request->class_id;
    return join_account(txn, object_at(txn, index), creation);
}

static uint32_t choose_gpu(const struct device_params *params, uint32_t *gpu)
{
    for (*gpu = 0; *gpu < machine->hardware.gpu_count; ++*gpu)
        if (card_of(*gpu)->instance == (params ? params->instance : 0))
            return process_has_open(*gpu) ? NV_OK : NV_INSUFFICIENT_PERMISSIONS;
    return NV_INVALID_ARGUMENT;
}

static uint32_t allocate_with_params(struct alloc_request *request)
{
    struct memory_params params = {0};
    if (!request->params)
        return NV_INVALID_ARGUMENT;
    memcpy(&params, request->params, memory_params_size(driver_version()));
    struct memory_request memory = {request->caller, request->parent, request->handle, request->class_id,
                                    params.attr,     params.attr2,    params.size};
    if (request->class_id == CLASS_VIDEO_MEMORY) {
        if (params.flags & MEMORY_FLAG_VIRTUAL)
            return NV_INVALID_ARGUMENT;
        memory.attr &= ~(3U << ATTR_LOCATION_SHIFT);
    }
    uint32_t status = memory_allocate(&memory);
    if (status != NV_OK)
        return status;
    request->handle = memory.handle;
    params.attr = memory.attr;
    params.size = memory.size;
    params.limit = memory.size - 1;
    memcpy(request->params, &params, memory_params_size(driver_version()));
    return NV_OK;
}

uint32_t handle_alloc(struct alloc_request *request)
{
    struct creation creation = {.request = request};
    txn_body *create = create_object;
    uint32_t status = NV_OK;
    switch (request->class_id) {
    case CLASS_VIDEO_MEMORY:
    case CLASS_SYSTEM_MEMORY:
    case CLASS_VIRTUAL_MEMORY:
        return allocate_with_params(request);
    case CLASS_ROOT:
    case CLASS_ROOT_UNPRIVILEGED:
    case CLASS_CLIENT:
        creation.owner = own_identity();
        create = create_client;
        reap_if_cheap();
        break;
    case CLASS_DEVICE:
        status = choose_gpu(request->params, &creation.gpu);
        break;
    case CLASS_MIG_SUBSCRIPTION:
        creation.instance = request->params ? ((struct subscription_params *)request->params)->swizz_id : 0;
        break;
    default:
        status = request->class_id > UINT16_MAX ? NV_INVALID_CLASS : NV_OK;
    }
    if (status == NV_OK)
        status = transact(create, &creation);
    if (status == NV_OK)
        request->handle = creation.handle;
    return status;
}

uint32_t handle_alloc_memory(uint32_t file_id, struct rm_alloc_memory *request)
{
    struct caller caller = {file_id, request->client};
    if (request->class_id == CLASS_SYSTEM_MEMORY) {
        struct memory_request memory = {caller, request->parent,   request->handle, CLASS_SYSTEM_MEMORY, 0,
                                        0,      request->limit + 1};
        return memory_allocate(&memory);
    }
    if (request->class_id != CLASS_VIDEO_MEMORY)
        return NV_INVALID_CLASS;
    struct heap_view view;
    uint32_t status = view_heap(caller, request->parent, &view);
    if (status == NV_OK)
        request->limit = view.ram_size - 1;
    return status;
}

enum heap_function {
    HEAP_ALLOC_DEPTH_WIDTH_HEIGHT = 1,
    HEAP_ALLOC_SIZE = 2,
    HEAP_FREE = 3,
    HEAP_INFO = 5,
    HEAP_ALLOC_PITCH_HEIGHT = 6,
    HEAP_ALLOC_SIZE_RANGE = 14,
};

/* Offsets from the start of the request. */
enum {
    HEAP_HANDLE = 44,
    HEAP_FLAGS = 52,
    HEAP_LARGEST_FREE = 56
};
struct heap_layout {
    uint32_t attr, attr2, size, limit;
};

static uint32_t *word_at(struct rm_heap *request, uint32_t offset)
{
    return (uint32_t *)((char *)request + offset);
}

static uint64_t *long_at(struct rm_heap *request, uint32_t offset)
{
    return (uint64_t *)((char *)request + offset);
}

static uint32_t heap_allocate(struct caller caller, struct rm_heap *request, struct heap_layout at,
                              uint64_t size)
{
    uint32_t flags = *word_at(request, HEAP_FLAGS), attr = *word_at(request, at.attr);
    struct memory_request memory = {
        caller, request->parent, 0, CLASS_SYSTEM_MEMORY, attr, *word_at(request, at.attr2), size};
    if (flags & MEMORY_FLAG_HANDLE_PROVIDED)
        memory.handle = *word_at(request, HEAP_HANDLE);
    if (flags & MEMORY_FLAG_VIRTUAL)
        memory.class_id = CLASS_VIRTUAL_MEMORY;
    else if ((attr >> ATTR_LOCATION_SHIFT & 3) == LOCATION_VIDEO)
        memory.class_id = CLASS_VIDEO_MEMORY;
    uint32_t status = memory_allocate(&memory);
    request->total = request->free = 0;
    if (status != NV_OK)
        return status;
    *word_at(request, HEAP_HANDLE) = memory.handle;
    *word_at(request, at.attr) = memory.attr;
    *long_at(request, at.size) = memory.size;
    *long_at(request, at.limit) = memory.size - 1;
    return NV_OK;
}

static uint32_t heap_info(struct caller caller, struct rm_heap *request)
{
    struct heap_view view;
    uint32_t status = view_heap(caller, request->parent, &view);
    if (status != NV_OK || !view.permitted)
        return status != NV_OK ? status : NV_INSUFFICIENT_PERMISSIONS;
    request->total = view.size;
    request->free = *long_at(request, HEAP_LARGEST_FREE) = view.free;
    return NV_OK;
}

uint32_t handle_heap(uint32_t file_id, struct rm_heap *request)
{
    struct caller caller = {file_id, request->client};
    switch (request->function) {
    case HEAP_ALLOC_DEPTH_WIDTH_HEIGHT: /* bits per pixel at 56, width at 60, height at 64 */
        if (driver_version() >= SERIES(530))
            return NV_INVALID_ARGUMENT;
        return heap_allocate(caller, request, (struct heap_layout){68, 144, 88, 112},
                             ((uint64_t)*word_at(request, 56) * *word_at(request, 60) + 7) / 8 *
                                 *word_at(request, 64));
    case HEAP_ALLOC_SIZE:
        return heap_allocate(caller, request, (struct heap_layout){56, 144, 88, 112}, *long_at(request, 88));
    case HEAP_ALLOC_PITCH_HEIGHT: /* height at 56, pitch at 60 */
        return heap_allocate(caller, request, (struct heap_layout){64, 144, 88, 112},
                             (uint64_t)*word_at(request, 56) * *word_at(request, 60));
    case HEAP_ALLOC_SIZE_RANGE:
        return heap_allocate(caller, request, (struct heap_layout){56, 136, 80, 104}, *long_at(request, 80));
    case HEAP_FREE:
        return free_object(caller, *word_at(request, HEAP_HANDLE));
    case HEAP_INFO:
        return machine->hardware.has_no_tags ? NV_NOT_SUPPORTED : heap_info(caller, request);
    default:
        return NV_INVALID_ARGUMENT;
    }
}
