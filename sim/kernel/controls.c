/* RM_CONTROL: the table of commands, and those that describe a GPU or a memory. */
#include "files.h"
#include "machine.h"
#include "memory.h"
#include "requests.h"

#include <string.h>

enum {
    FB_INDEX_LIMIT = 0x40,
    APERTURE_SYSTEM = 1,
    APERTURE_VIDEO = 2
};

struct lookup {
    struct caller caller;
    uint32_t handle;
    struct object object;
    struct memory memory;
    struct heap_view view;
    const uint32_t *new_tag;
};

static uint32_t look_up(struct txn *txn, void *argument)
{
    struct lookup *lookup = argument;
    uint32_t index, status = resolve(txn, lookup->caller, lookup->handle, &index);
    if (status != NV_OK)
        return status;
    lookup->object = *object_at(txn, index);
    if (lookup->object.kind == KIND_DEVICE || lookup->object.kind == KIND_SUBDEVICE)
        lookup->view = heap_view(txn, index);
    if (lookup->object.memory && lookup->new_tag)
        object_at(txn, index)->tag = *lookup->new_tag;
    if (lookup->object.memory)
        lookup->memory = *memory_at(txn, lookup->object.memory);
    return NV_OK;
}

static struct lookup target_of(const struct control_call *call)
{
    struct lookup lookup = {.caller = call->caller, .handle = call->handle};
    transact(look_up, &lookup);
    return lookup;
}

uint32_t view_heap(struct caller caller, uint32_t handle, struct heap_view *view)
{
    struct lookup lookup = {.caller = caller, .handle = handle};
    reap_if_cheap();
    uint32_t status = transact(look_up, &lookup);
    *view = lookup.view;
    if (status == NV_OK && !view->ram_size)
        return NV_INVALID_OBJECT_PARENT;
    if (machine->hardware.is_unified)
        view->ram_size = view->size = view->free = 0;
    return status;
}

static uint32_t answer_fb_entry(const struct heap_view *view, struct info_entry *entry)
{
    switch (entry->index) {
    case FB_RAM_SIZE:
    case FB_TOTAL_RAM_SIZE:
    case FB_USABLE_RAM_SIZE:
        entry->data = view->ram_size / KIB;
        return NV_OK;
    case FB_HEAP_SIZE:
    case FB_MAPPABLE_HEAP_SIZE:
        entry->data = view->size / KIB;
        break;
    case FB_HEAP_FREE:
    case FB_LARGEST_FREE:
        entry->data = view->free / KIB;
        break;
    case FB_RESERVED_HEAP:
        entry->data = (view->ram_size - view->size) / KIB;
        break;
    default:
        entry->data = 0;
        return entry->index < FB_INDEX_LIMIT ? NV_OK : NV_INVALID_ARGUMENT;
    }
    return view->permitted ? NV_OK : NV_INSUFFICIENT_PERMISSIONS;
}

static uint32_t answer_fb_entries(const struct control_call *call, struct info_entry *entries, uint32_t count)
{
    struct fb_info_v2 answer;
    if (!entries || count == 0 || count > fb_info_v2_size(driver_version()) / sizeof *entries)
        return NV_INVALID_ARGUMENT;
    struct heap_view view;
    uint32_t status = view_heap(call->caller, call->handle, &view);
    memcpy(answer.entries, entries, count * sizeof *entries);
    for (uint32_t i = 0; i < count && status == NV_OK; i++)
        status = answer_fb_entry(&view, &answer.entries[i]);
    if (status == NV_OK)
        memcpy(entries, answer.entries, count * sizeof *entries);
    return status;
}

static uint32_t control_fb_info(const struct control_call *call)
{
    const struct info_list *list = call->params;
    return answer_fb_entries(call, to_pointer(list->entries), list->count);
}

static uint32_t control_fb_info_v2(const struct control_call *call)
{
    struct fb_info_v2 *info = call->params;
    return answer_fb_entries(call, info->entries, info->count);
}

static uint32_t control_attached_ids(const struct control_call *call)
{
    uint32_t *ids = memset(call->params, 0xFF, MAX_GPUS * sizeof *ids);
    for (uint32_t gpu = 0; gpu < machine->hardware.gpu_count; gpu++)
        ids[gpu] = card_of(gpu)->gpu_id;
    return NV_OK;
}

/* For parameters that begin with a GPU id. MAX_GPUS if there is no such GPU. */
static uint32_t named_gpu(const struct control_call *call)
{
    for (uint32_t gpu = 0; gpu < machine->hardware.gpu_count; gpu++)
        if (card_of(gpu)->gpu_id == *(uint32_t *)call->params)
            return gpu;
    return MAX_GPUS;
}

static uint32_t control_id_info(const struct control_call *call)
{
    uint32_t gpu = named_gpu(call);
    if (gpu == MAX_GPUS)
        return NV_INVALID_ARGUMENT;
    *(struct id_info *)call->params = (struct id_info){card_of(gpu)->gpu_id, 1, card_of(gpu)->instance, {0}};
    return NV_OK;
}

static uint32_t control_pci_info(const struct control_call *call)
{
    uint32_t gpu = named_gpu(call);
    if (gpu == MAX_GPUS)
        return NV_INVALID_ARGUMENT;
    *(struct pci_info *)call->params = (struct pci_info){card_of(gpu)->gpu_id, 0, card_of(gpu)->bus, 0};
    return NV_OK;
}

static uint32_t write_uuid(uint32_t gpu, uint32_t flags, char *data)
{
    if (flags & UUID_FLAG_BINARY) {
        gpusim_uuid(gpu, 0, (uint8_t *)data);
        return UUID_BYTES;
    }
    gpusim_uuid_text(gpu, 0, data);
    return UUID_TEXT_BYTES;
}

static uint32_t control_uuid(const struct control_call *call)
{
    struct uuid_info *info = call->params;
    uint32_t gpu = named_gpu(call);
    if (gpu == MAX_GPUS)
        return NV_OBJECT_NOT_FOUND;
    info->length = write_uuid(gpu, info->flags, info->data);
    return NV_OK;
}

static uint32_t control_gid(const struct control_call *call)
{
    struct gid_info *info = call->params;
    info->length = write_uuid(target_of(call).object.gpu, info->flags, info->data);
    return NV_OK;
}

static uint32_t control_name(const struct control_call *call)
{
    struct name_info *info = call->params;
    snprintf(info->text, sizeof info->text, "%s", CARD_NAME);
    return NV_OK;
}

static uint32_t control_surface_info(const struct control_call *call)
{
    const struct info_list *list = call->params;
    struct info_entry *entries = to_pointer(list->entries);
    if (!entries && list->count)
        return NV_INVALID_ARGUMENT;
    struct memory memory = target_of(call).memory;
    for (uint32_t i = 0; i < list->count; i++) {
        entries[i].data = entries[i].index == SURFACE_SIZE ? memory.size / (4 * KIB) : 0;
        if (entries[i].index == SURFACE_APERTURE)
            entries[i].data =
                memory.is_video && !machine->hardware.is_unified ? APERTURE_VIDEO : APERTURE_SYSTEM;
    }
    return NV_OK;
}

static uint32_t control_set_tag(const struct control_call *call)
{
    if (machine->hardware.has_no_tags)
        return NV_NOT_SUPPORTED;
    return transact(
        look_up, &(struct lookup){.caller = call->caller, .handle = call->handle, .new_tag = call->params});
}

static uint32_t control_get_tag(const struct control_call *call)
{
    if (machine->hardware.has_no_tags)
        return NV_NOT_SUPPORTED;
    *(uint32_t *)call->params = target_of(call).object.tag;
    return NV_OK;
}

static const struct command {
    uint32_t number;
    enum kind target;
    control_handler *handler;
    uint32_t size;
    uint32_t (*size_in)(uint32_t version);
} commands[] = {
    {CONTROL_FB_INFO_V2, KIND_SUBDEVICE, control_fb_info_v2, 0, fb_info_v2_size},
    {CONTROL_FB_INFO, KIND_SUBDEVICE, control_fb_info, sizeof(struct info_list), NULL},
    {CONTROL_GID, KIND_SUBDEVICE, control_gid, sizeof(struct gid_info), NULL},
    {CONTROL_NAME, KIND_SUBDEVICE, control_name, sizeof(struct name_info), NULL},
    {CONTROL_PIDS, KIND_SUBDEVICE, control_pids, sizeof(struct pid_list), NULL},
    {CONTROL_PID_INFO, KIND_SUBDEVICE, control_pid_info, sizeof(struct pid_info), NULL},
    {CONTROL_SAMPLES, KIND_SUBDEVICE, control_samples, 0, samples_size},
    {CONTROL_DISABLE_CHANNELS, KIND_SUBDEVICE, control_disable_channels, sizeof(struct disable_channels),
     NULL},
    {CONTROL_SET_TIME_SLICE, KIND_CHANNEL, control_set_time_slice, sizeof(uint64_t), NULL},
    {CONTROL_ATTACHED_IDS, KIND_CLIENT, control_attached_ids, MAX_GPUS * sizeof(uint32_t), NULL},
    {CONTROL_ID_INFO, KIND_CLIENT, control_id_info, sizeof(struct id_info), NULL},
    {CONTROL_PCI_INFO, KIND_CLIENT, control_pci_info, sizeof(struct pci_info), NULL},
    {CONTROL_UUID, KIND_CLIENT, control_uuid, sizeof(struct uuid_info), NULL},
    {CONTROL_EXPORT_OBJECT, KIND_CLIENT, control_export_object, sizeof(struct export_object), NULL},
    {CONTROL_IMPORT_OBJECT, KIND_CLIENT, control_import_object, sizeof(struct import_object), NULL},
    {CONTROL_EXPORT_INFO, KIND_CLIENT, control_export_info, 0, export_info_size},
    {CONTROL_CREATE_EXPORT, KIND_CLIENT, control_create_export, sizeof(struct create_export), NULL},
    {CONTROL_EXPORT_OBJECTS, KIND_CLIENT, control_export_objects, sizeof(struct export_objects), NULL},
    {CONTROL_IMPORT_OBJECTS, KIND_CLIENT, control_import_objects, sizeof(struct import_objects), NULL},
    {CONTROL_SURFACE_INFO, KIND_MEMORY, control_surface_info, sizeof(struct info_list), NULL},
    {CONTROL_SET_TAG, KIND_MEMORY, control_set_tag, sizeof(uint32_t), NULL},
    {CONTROL_GET_TAG, KIND_MEMORY, control_get_tag, sizeof(uint32_t), NULL},
};

uint32_t handle_control(uint32_t file_id, const struct rm_control *request)
{
    struct control_call call = {{file_id, request->client}, request->handle, to_pointer(request->params)};
    if (!call.params != !request->size)
        return NV_INVALID_ARGUMENT;
    struct lookup target = {.caller = call.caller, .handle = call.handle};
    uint32_t status = transact(look_up, &target);
    if (status != NV_OK)
        return status;
    for (const struct command *command = commands; command < commands + COUNT_OF(commands); command++) {
        if (command->number != request->command || command->target != target.object.kind)
            continue;
        if (command->number == machine->hardware.refused_control)
            break;
        uint32_t size = command->size_in ? command->size_in(driver_version()) : command->size;
        return request->size == size ? command->handler(&call) : NV_INVALID_PARAM_STRUCT;
    }
    return NV_NOT_SUPPORTED;
}
