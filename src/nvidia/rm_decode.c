#include "nvidia/rm_decode.h"

#include <errno.h>
#include <sys/ioctl.h>

#include "nvidia/rm_abi.h"
#include "nvidia/rm_ioctl.h"
#include "util/file.h"
#include "util/math.h"
#include "util/str.h"

static const struct alloc_layout alloc_layouts[] = {
    {48, 535, UINT32_MAX, .status = 40, .flags = 36, .params_size = 32}, /* NVOS64 */
    {40, 525, 534, .status = 36, .flags = 32},
    {40, 515, 524, .status = 32},
    {32, 535, UINT32_MAX, .status = 28, .params_size = 24}, /* NVOS21 */
    {32, 515, 534, .status = 24},
};

static const struct heap_layout {
    uint32_t function;
    uint8_t attr, attr2, size;
} heap_layouts[] = {
    {NVOS32_FUNCTION_ALLOC_SIZE, .attr = 56, .attr2 = 144, .size = 88},
    {NVOS32_FUNCTION_ALLOC_SIZE_RANGE, .attr = 56, .attr2 = 136, .size = 80},
    {NVOS32_FUNCTION_ALLOC_TILED_PITCH_HEIGHT, .attr = 64, .attr2 = 144, .size = 88},
    {NVOS32_FUNCTION_ALLOC_DEPTH_WIDTH_HEIGHT, .attr = 68, .attr2 = 144, .size = 88},
};

static uint64_t rounded_size(enum request_kind kind, uint64_t bytes, uint32_t attr, uint32_t attr2)
{
    static const uint64_t huge_pages[] = {2 * MIB, 2 * MIB, 512 * MIB, 256 * GIB};
    uint64_t default_page = kind == REQUEST_ALLOCATE_SYSTEM ? 4 * KIB : bytes >= 2 * MIB ? 2 * MIB : 64 * KIB;
    const uint64_t pages[] = {default_page, 4 * KIB, 64 * KIB,
                              huge_pages[NVOS32_ATTR2_PAGE_SIZE_HUGE(attr2)]};
    return round_up(bytes, pages[NVOS32_ATTR_PAGE_SIZE(attr)]);
}

/* Set when a known release accepts a struct size that our tables do not list for it. */
static atomic_bool saw_unknown_layout;

static bool release_is_known(int fd)
{
    unsigned release = driver_release(fd);
    return release >= OLDEST_KNOWN_DRIVER && release <= NEWEST_KNOWN_DRIVER && !saw_unknown_layout;
}

/* A known release rejects a struct of unknown size. Any other release may accept it. */
static void decode_unknown_size(struct request *request, bool may_allocate)
{
    request->has_odd_size = true;
    if (!release_is_known(request->fd)) {
        request->kind = REQUEST_UNREADABLE;
        request->may_allocate = may_allocate;
    }
}

static void decode_creation(struct request *request, uint32_t class_id)
{
    request->kind = REQUEST_CREATE;
    if (class_id == NV01_ROOT || class_id == NV01_ROOT_NON_PRIV || class_id == NV01_ROOT_CLIENT) {
        request->type = OBJECT_CLIENT;
    } else if (class_id == NV01_DEVICE_0) {
        request->type = OBJECT_DEVICE;
        request->instance = request->params ? get_u32(request->params, NV0080_ALLOC_deviceId) : 0;
    } else if (class_id == NV20_SUBDEVICE_0) {
        request->type = OBJECT_SUBDEVICE;
    } else if (class_id == AMPERE_SMC_PARTITION_REF && request->params) {
        request->type = OBJECT_PARTITION;
        request->instance = get_u32(request->params, NVC637_ALLOCATION_swizzId);
    } else if (class_is_in_family(class_id, CLASS_FAMILY_COMPUTE)) {
        request->type = OBJECT_COMPUTE_ENGINE;
    } else if (class_is_in_family(class_id, CLASS_FAMILY_3D)) {
        request->type = OBJECT_GRAPHICS_ENGINE;
    } else if (class_id == KEPLER_CHANNEL_GROUP_A) {
        request->type = OBJECT_CHANNEL_GROUP;
    } else if (class_is_in_family(class_id, CLASS_FAMILY_CHANNEL)) {
        request->type = OBJECT_CHANNEL;
    } else {
        request->kind = REQUEST_OTHER;
    }
}

const struct alloc_layout *rm_alloc_layout(int fd, uint32_t size)
{
    unsigned release = driver_release(fd);
    if (!release &&
        (!size || size == alloc_layouts[0].size)) /* this size has the same layout in every release */
        return &alloc_layouts[0];
    for (const struct alloc_layout *layout = alloc_layouts; layout < alloc_layouts + COUNT_OF(alloc_layouts);
         layout++)
        if ((!size || layout->size == size) && release >= layout->first_release &&
            release <= layout->last_release)
            return layout;
    return NULL;
}

static void decode_memory(struct request *request, const struct alloc_layout *layout, enum request_kind kind)
{
    const unsigned char *body = request->body;
    uint32_t stated_size = layout->params_size ? get_u32(body, layout->params_size) : 0;
    if ((layout->flags && get_u32(body, layout->flags) & NVOS64_FLAGS_FINN_SERIALIZED) ||
        (stated_size && stated_size != NV_MEMORY_ALLOCATION_SIZEOF &&
         driver_release(request->fd) > NEWEST_KNOWN_DRIVER)) {
        request->may_allocate = kind == REQUEST_ALLOCATE;
        request->kind = request->may_allocate ? REQUEST_UNREADABLE : REQUEST_OTHER;
        return;
    }
    uint32_t attr = get_u32(request->params, NV_MEMORY_ALLOCATION_attr);
    request->kind = kind;
    request->size = request->params + NV_MEMORY_ALLOCATION_size;
    request->bytes = rounded_size(request->kind, get_u64(request->size, 0), attr,
                                  get_u32(request->params, NV_MEMORY_ALLOCATION_attr2));
    /* libcuda sets this for pools, graphs and VMM, and never for a context's own memory. */
    request->is_data = NVOS32_ATTR_COHERENCY(attr) & NVOS32_ATTR_COHERENCY_CACHED;
}

static void decode_alloc(struct request *request, uint32_t size)
{
    unsigned char *body = request->body;
    const struct alloc_layout *layout = size ? rm_alloc_layout(request->fd, size) : NULL;
    if (!layout) {
        decode_unknown_size(request, size >= NVOS21_pAllocParms &&
                                         get_u32(body, NVOS21_hClass) == NV01_MEMORY_LOCAL_USER);
        return;
    }
    request->object = get_u32(body, NVOS21_hObjectParent);
    request->handles = body + NVOS21_hObjectNew;
    request->params = get_pointer(body, NVOS21_pAllocParms);
    request->status = body + layout->status;
    uint32_t class_id = get_u32(body, NVOS21_hClass);
    if (class_id != NV01_MEMORY_LOCAL_USER && class_id != NV01_MEMORY_SYSTEM)
        decode_creation(request, class_id);
    else if (request->params)
        decode_memory(request, layout,
                      class_id == NV01_MEMORY_SYSTEM ? REQUEST_ALLOCATE_SYSTEM : REQUEST_ALLOCATE);
}

static uint64_t heap_request_size(const unsigned char *body, const struct heap_layout *layout)
{
    if (layout->function == NVOS32_FUNCTION_ALLOC_TILED_PITCH_HEIGHT)
        return (uint64_t)get_u32(body, NVOS32_Tiled_height) * get_u32(body, NVOS32_Tiled_pitch);
    if (layout->function == NVOS32_FUNCTION_ALLOC_DEPTH_WIDTH_HEIGHT) { /* rows are padded to 32 bytes */
        uint32_t row_bits = get_u32(body, NVOS32_Depth_depth) * get_u32(body, NVOS32_Depth_width);
        return get_u32(body, NVOS32_Depth_height) * round_up((row_bits + 7) / 8, 32);
    }
    return get_u64(body, layout->size);
}

static void decode_heap(struct request *request)
{
    unsigned char *body = request->body;
    uint32_t function = get_u32(body, NVOS32_function);
    request->status = body + NVOS32_status;
    request->object = get_u32(body, function == NVOS32_FUNCTION_FREE ? NVOS32_hMemory : NVOS32_hObjectParent);
    if (function == NVOS32_FUNCTION_FREE)
        request->kind = REQUEST_FREE;
    else if (function == NVOS32_FUNCTION_INFO)
        request->kind = REQUEST_MEMORY_INFO;
    for (const struct heap_layout *layout = heap_layouts; layout < heap_layouts + COUNT_OF(heap_layouts);
         layout++) {
        uint32_t attr = get_u32(body, layout->attr);
        if (layout->function != function || get_u32(body, NVOS32_flags) & NVOS32_ALLOC_FLAGS_VIRTUAL)
            continue;
        request->kind = NVOS32_ATTR_LOCATION(attr) == NVOS32_ATTR_LOCATION_VIDMEM ? REQUEST_ALLOCATE
                                                                                  : REQUEST_ALLOCATE_SYSTEM;
        request->handles = body + NVOS32_hMemory;
        request->size = body + layout->size;
        request->bytes =
            rounded_size(request->kind, heap_request_size(body, layout), attr, get_u32(body, layout->attr2));
        request->is_data = true; /* only the graphics drivers allocate by this call */
    }
}

/* The offsets are into the parameters; -1 means that the control has no such field. */
static const struct transfer_layout {
    uint32_t command, size;
    enum request_kind kind;
    int16_t fd, parent, handles, count, first_slot;
    uint32_t count_max;
} transfer_layouts[] = {
    {NV0000_CTRL_CMD_OS_UNIX_EXPORT_OBJECT_TO_FD, 24, REQUEST_EXPORT, 16, 8, 12, -1, -1, 1},
    {NV0000_CTRL_CMD_OS_UNIX_EXPORT_OBJECTS_TO_FD, 2128, REQUEST_EXPORT, 0, 4, 76, 2124, 2126, 512},
    {NV0000_CTRL_CMD_OS_UNIX_IMPORT_OBJECT_FROM_FD, 20, REQUEST_IMPORT, 0, 12, 16, -1, -1, 1},
    {NV0000_CTRL_CMD_OS_UNIX_IMPORT_OBJECTS_FROM_FD, 652, REQUEST_IMPORT, 0, 4, 8, 648, 650, 128},
};

static void decode_transfer(struct request *request)
{
    unsigned char *params = request->params;
    for (const struct transfer_layout *layout = transfer_layouts;
         layout < transfer_layouts + COUNT_OF(transfer_layouts); layout++) {
        if (layout->command != request->command)
            continue;
        if (layout->size != request->params_size) {
            decode_unknown_size(request, false);
            return;
        }
        request->kind = layout->kind;
        request->export_fd = (int)get_u32(params, layout->fd);
        request->object = get_u32(params, layout->parent);
        request->handles = params + layout->handles;
        request->handle_count =
            layout->count < 0 ? 1 : min_u64(get_u16(params, layout->count), layout->count_max);
        request->first_slot = layout->first_slot < 0 ? 0 : get_u16(params, layout->first_slot);
    }
}

static void decode_control(struct request *request)
{
    unsigned char *body = request->body;
    request->object = get_u32(body, NVOS54_hObject);
    request->command = get_u32(body, NVOS54_cmd);
    request->params = get_pointer(body, NVOS54_params);
    request->params_size = get_u32(body, NVOS54_paramsSize);
    request->status = body + NVOS54_status;
    if (!request->params || request->params_size < sizeof(uint32_t) ||
        get_u32(body, NVOS54_flags) & NVOS54_FLAGS_FINN_SERIALIZED)
        return;
    switch (request->command) {
    case NV2080_CTRL_CMD_FB_GET_INFO:
    case NV2080_CTRL_CMD_FB_GET_INFO_V2:
        request->kind = REQUEST_MEMORY_INFO;
        break;
    case NV2080_CTRL_CMD_GPU_GET_PIDS:
        request->kind = REQUEST_PROCESS_LIST;
        break;
    case NV2080_CTRL_CMD_GPU_GET_PID_INFO:
        request->kind = REQUEST_PROCESS_MEMORY;
        break;
    case NV2080_CTRL_CMD_PERF_GET_GPUMON_PERFMON_UTIL_SAMPLES_V2:
        request->kind = REQUEST_PROCESS_SAMPLES;
        break;
    case NVA06C_CTRL_CMD_SET_TIMESLICE:
        if (request->params_size == TIMESLICE_SIZEOF) {
            request->kind = REQUEST_TIME_SLICE;
            request->time_slice_us = min_u64(get_u64(request->params, TIMESLICE_timesliceUs), UINT32_MAX);
        }
        break;
    case NV0000_CTRL_CMD_CLIENT_SHARE_OBJECT:
        request->kind = REQUEST_SHARE;
        request->object = get_u32(request->params, SHARE_OBJECT_hObject);
        break;
    default:
        decode_transfer(request);
    }
}

static void decode_alloc_object(struct request *request)
{
    request->object = get_u32(request->body, NVOS21_hObjectParent);
    request->handles = request->body + NVOS21_hObjectNew;
    request->status = request->body + NVOS05_status;
    decode_creation(request, get_u32(request->body, NVOS21_hClass));
}

static void decode_alloc_memory(struct request *request)
{
    if (get_u32(request->body, NVOS21_hClass) != NV01_MEMORY_SYSTEM)
        return;
    request->kind = REQUEST_ALLOCATE_SYSTEM;
    request->object = get_u32(request->body, NVOS21_hObjectParent);
    request->handles = request->body + NVOS21_hObjectNew;
    request->status = request->body + NVOS02_status;
    request->bytes = rounded_size(request->kind, get_u64(request->body, NVOS02_limit) + 1, 0, 0);
    request->is_data = true;
}

static void decode_free(struct request *request)
{
    request->kind = REQUEST_FREE;
    request->object = get_u32(request->body, NVOS00_hObjectOld);
    request->status = request->body + NVOS00_status;
}

static void decode_duplicate(struct request *request)
{
    request->kind = REQUEST_DUPLICATE;
    request->object = get_u32(request->body, NVOS55_hParent);
    request->handles = request->body + NVOS55_hObject;
    request->source_client = get_u32(request->body, NVOS55_hClientSrc);
    request->source = get_u32(request->body, NVOS55_hObjectSrc);
    request->status = request->body + NVOS55_status;
}

static void decode_share(struct request *request)
{
    request->kind = REQUEST_SHARE;
    request->object = get_u32(request->body, NVOS57_hObject);
    request->status = request->body + NVOS57_status;
}

static const struct {
    uint32_t escape, size;
    void (*decode)(struct request *request);
} fixed_layouts[] = {
    {NV_ESC_RM_CONTROL, NVOS54_SIZEOF, decode_control},
    {NV_ESC_RM_FREE, NVOS00_SIZEOF, decode_free},
    {NV_ESC_RM_VID_HEAP_CONTROL, NVOS32_SIZEOF, decode_heap},
    {NV_ESC_RM_DUP_OBJECT, NVOS55_SIZEOF, decode_duplicate},
    {NV_ESC_RM_SHARE, NVOS57_SIZEOF, decode_share},
    {NV_ESC_RM_ALLOC_OBJECT, NVOS05_SIZEOF, decode_alloc_object},
    {NV_ESC_RM_ALLOC_MEMORY, NVOS02_SIZEOF, decode_alloc_memory},
};

static void decode_escape(struct request *request, uint32_t escape, uint32_t size)
{
    if (escape == NV_ESC_RM_ALLOC) {
        decode_alloc(request, size);
        return;
    }
    for (size_t i = 0; i < COUNT_OF(fixed_layouts); i++) {
        if (fixed_layouts[i].escape != escape)
            continue;
        if (fixed_layouts[i].size == size)
            fixed_layouts[i].decode(request);
        else if (escape != NV_ESC_RM_ALLOC_MEMORY)
            decode_unknown_size(request, escape == NV_ESC_RM_VID_HEAP_CONTROL);
        return;
    }
}

/* Only the status is of interest. Two of the structs grew in the course of release 550. */
static void decode_uvm(struct request *request)
{
    static const struct {
        uint32_t number;
        uint16_t old_status, status;
    } layouts[] = {
        {UVM_REGISTER_GPU_VASPACE, 28, 28},           {UVM_REGISTER_CHANNEL, 48, 48},
        {UVM_MAP_EXTERNAL_ALLOCATION, 1196, 9260},    {UVM_REGISTER_GPU, 36, 36},
        {UVM_MAP_DYNAMIC_PARALLELISM_REGION, 32, 32}, {UVM_ALLOC_SEMAPHORE_POOL, 1176, 9240},
    };
    for (size_t i = 0; i < COUNT_OF(layouts); i++) {
        if (layouts[i].number != request->number || file_identity(request->fd) != path_identity(UVM_DEVICE))
            continue;
        unsigned release = driver_release(-1);
        if (release && release <= NEWEST_KNOWN_DRIVER &&
            (release != 550 || layouts[i].status == layouts[i].old_status))
            request->status = request->body + (release < 550 ? layouts[i].old_status : layouts[i].status);
    }
}

void request_decode(struct request *request, int fd, unsigned long number, void *argument)
{
    static const struct request blank = {.handle_count = 1};
    *request = blank;
    request->fd = request->ioctl_fd = fd;
    request->number = number;
    request->body = request->argument = argument;
    uint32_t escape = _IOC_NR(number), size = _IOC_SIZE(number);
    if (number < UVM_REQUESTS && argument)
        decode_uvm(request);
    if (_IOC_TYPE(number) != DRIVER_IOCTL_TYPE || !argument)
        return;
    if (escape == NV_ESC_IOCTL_XFER_CMD && size == XFER_SIZEOF) {
        escape = get_u32(argument, XFER_cmd);
        size = get_u32(argument, XFER_size);
        request->body = get_pointer(argument, XFER_ptr);
        if (!request->body || size > NV_ABSOLUTE_MAX_IOCTL_SIZE)
            return;
    }
    decode_escape(request, escape, size);
    if (request->status)
        request->client = get_u32(request->body, NVOS_hRoot);
}

bool request_decode_plain_query(struct request *request, int fd, unsigned long number, void *argument)
{
    if ((uint32_t)number !=
            _IOC(_IOC_READ | _IOC_WRITE, DRIVER_IOCTL_TYPE, NV_ESC_RM_CONTROL, NVOS54_SIZEOF) ||
        !argument || get_u32(argument, NVOS54_cmd) != NV2080_CTRL_CMD_FB_GET_INFO_V2)
        return false;
    request->kind = REQUEST_OTHER;
    request->has_odd_size = false;
    request->fd = request->ioctl_fd = fd;
    request->number = number;
    request->body = request->argument = argument;
    request->client = get_u32(argument, NVOS_hRoot);
    decode_control(request);
    return request->kind == REQUEST_MEMORY_INFO;
}

enum request_result request_forward(struct request *request)
{
    request->result = next_ioctl(request->ioctl_fd, request->number, request->argument);
    if (request->result < 0) {
        request->error_number = errno;
        return REQUEST_FAILED;
    }
    switch (request->status ? get_u32(request->status, 0) : NV_OK) {
    case NV_OK:
        if (request->has_odd_size)
            saw_unknown_layout = true;
        return REQUEST_DONE;
    case NV_ERR_NO_MEMORY:
        return REQUEST_CARD_FULL;
    case STATUS_CGROUP_LIMIT:
        return REQUEST_CGROUP_FULL;
    default:
        return REQUEST_FAILED;
    }
}

bool request_succeeded(const struct request *request)
{
    return request->result >= 0 && get_u32(request->status, 0) == NV_OK;
}

void request_refuse(struct request *request)
{
    if (request->status)
        put_u32(request->status, 0, NV_ERR_NO_MEMORY);
    request->result = request->status ? 0 : -1;
    request->error_number = ENOMEM;
}

uint32_t request_handle(const struct request *request, uint32_t position)
{
    return get_u32(request->handles, sizeof(uint32_t) * position);
}

uint64_t request_allocated(const struct request *request)
{
    return request->size ? get_u64(request->size, 0) : request->bytes;
}
