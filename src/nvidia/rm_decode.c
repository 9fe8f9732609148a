#include "nvidia/rm_decode.h"

#include <errno.h>
#include <sys/ioctl.h>

#include "nvidia/rm_abi.h"
#include "nvidia/rm_ioctl.h"
#include "util/math.h"
#include "util/str.h"

enum {
    ALLOC_PARENT = 4,
    ALLOC_HANDLE = 8,
    ALLOC_CLASS = 12,
    ALLOC_PARAMS = 16,
    ALLOC_FLAG_SERIALISED = 0x1,
    CONTROL_FLAG_SERIALISED = 0x4,

    CLASS_VIDEO_MEMORY = 0x40,
    CLASS_DEVICE = 0x80,
    CLASS_SUBDEVICE = 0x2080,
    CLASS_PARTITION = 0xC637,
    PARTITION_INSTANCE = 8,

    MEMORY_PARAMS_SIZE = 128,
    MEMORY_ATTR = 24,
    MEMORY_ATTR2 = 28,
    MEMORY_SIZE = 64,
    MEMORY_FLAG_VIRTUAL = 0x80000,
    ATTR_CACHED = 1 << 29,

    WRAPPED_SIZE = 16,
    WRAPPED_LARGEST = 16384,
};

/* An offset of 0 means that the form has no such field. */
static const struct alloc_form {
    uint32_t size;
    unsigned first_release, last_release;
    uint8_t status, flags, params_size;
} alloc_forms[] = {
    {48, 535, UINT32_MAX, 40, 36, 32}, {32, 535, UINT32_MAX, 28, 0, 24}, {32, 515, 534, 24, 0, 0},
    {40, 525, 534, 36, 32, 0},         {40, 515, 524, 32, 0, 0},
};

static const struct heap_form {
    uint32_t function;
    uint8_t attr, attr2, size;
} heap_forms[] = {{2, 56, 144, 88}, {14, 56, 136, 80}, {6, 64, 144, 88}, {1, 68, 144, 88}};

static uint64_t rounded_size(uint64_t bytes, uint32_t attr, uint32_t attr2)
{
    static const uint64_t huge_pages[] = {2 * MIB, 2 * MIB, 512 * MIB, 256 * GIB};
    const uint64_t pages[] = {bytes >= 2 * MIB ? 2 * MIB : 64 * KIB, 4 * KIB, 64 * KIB,
                              huge_pages[attr2 >> 20 & 3]};
    return round_up(bytes, pages[attr >> 23 & 3]);
}

/* Set if a release that we thought we knew has accepted a size that is not its own. */
static atomic_bool release_has_surprised;

static bool release_is_known(int fd)
{
    unsigned release = driver_release(fd);
    return release >= OLDEST_KNOWN_DRIVER && release <= NEWEST_KNOWN_DRIVER && !release_has_surprised;
}

/* A known release rejects a size that is not its own. Any other may have given it a meaning. */
static void decode_odd_size(struct request *request, bool may_allocate)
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
    if (class_id == 0x0 || class_id == 0x1 || class_id == 0x41) {
        request->type = OBJECT_CLIENT;
    } else if (class_id == CLASS_DEVICE) {
        request->type = OBJECT_DEVICE;
        request->instance = request->params ? get_u32(request->params, 0) : 0;
    } else if (class_id == CLASS_SUBDEVICE) {
        request->type = OBJECT_SUBDEVICE;
    } else if (class_id == CLASS_PARTITION && request->params) {
        request->type = OBJECT_PARTITION;
        request->instance = get_u32(request->params, PARTITION_INSTANCE);
    } else if (is_engine_class(class_id, COMPUTE_CLASS_ENDING)) {
        request->type = OBJECT_COMPUTE_ENGINE;
    } else if (is_engine_class(class_id, GRAPHICS_CLASS_ENDING)) {
        request->type = OBJECT_GRAPHICS_ENGINE;
    } else {
        request->kind = REQUEST_OTHER;
    }
}

static const struct alloc_form *find_alloc_form(int fd, uint32_t size)
{
    unsigned release = driver_release(fd);
    if (!release && size == alloc_forms[0].size) /* the one size that has only ever had one layout */
        return &alloc_forms[0];
    for (const struct alloc_form *form = alloc_forms; form < alloc_forms + COUNT_OF(alloc_forms); form++)
        if (form->size == size && release >= form->first_release && release <= form->last_release)
            return form;
    return NULL;
}

static void decode_video_memory(struct request *request, const struct alloc_form *form)
{
    const unsigned char *body = request->body;
    uint32_t stated_size = form->params_size ? get_u32(body, form->params_size) : 0;
    if ((form->flags && get_u32(body, form->flags) & ALLOC_FLAG_SERIALISED) ||
        (stated_size && stated_size != MEMORY_PARAMS_SIZE &&
         driver_release(request->fd) > NEWEST_KNOWN_DRIVER)) {
        request->kind = REQUEST_UNREADABLE;
        request->may_allocate = true;
        return;
    }
    uint32_t attr = get_u32(request->params, MEMORY_ATTR);
    request->kind = REQUEST_ALLOCATE;
    request->size = request->params + MEMORY_SIZE;
    request->bytes = rounded_size(get_u64(request->size, 0), attr, get_u32(request->params, MEMORY_ATTR2));
    request->is_data =
        attr & ATTR_CACHED; /* CUDA asks so for pools, graphs and VMM, and for nothing of its own */
}

static void decode_alloc(struct request *request, uint32_t size)
{
    unsigned char *body = request->body;
    const struct alloc_form *form = find_alloc_form(request->fd, size);
    if (!form) {
        decode_odd_size(request, size >= ALLOC_PARAMS && get_u32(body, ALLOC_CLASS) == CLASS_VIDEO_MEMORY);
        return;
    }
    request->object = get_u32(body, ALLOC_PARENT);
    request->handles = body + ALLOC_HANDLE;
    request->params = get_pointer(body, ALLOC_PARAMS);
    request->status = body + form->status;
    uint32_t class_id = get_u32(body, ALLOC_CLASS);
    if (class_id != CLASS_VIDEO_MEMORY)
        decode_creation(request, class_id);
    else if (request->params)
        decode_video_memory(request, form);
}

static uint64_t heap_request_size(const unsigned char *body, const struct heap_form *form)
{
    if (form->function == 6) /* height, pitch */
        return (uint64_t)get_u32(body, 56) * get_u32(body, 60);
    if (form->function == 1) /* depth in bits, width, height; rows are padded to 32 bytes */
        return get_u32(body, 64) * round_up((uint32_t)(get_u32(body, 56) * get_u32(body, 60) + 7) / 8, 32);
    return get_u64(body, form->size);
}

static void decode_heap(struct request *request)
{
    unsigned char *body = request->body;
    uint32_t function = get_u32(body, HEAP_FUNCTION);
    request->status = body + HEAP_STATUS;
    request->object = get_u32(body, function == HEAP_FUNCTION_FREE ? HEAP_HANDLE : HEAP_PARENT);
    if (function == HEAP_FUNCTION_FREE)
        request->kind = REQUEST_FREE;
    else if (function == HEAP_FUNCTION_INFO)
        request->kind = REQUEST_MEMORY_INFO;
    for (const struct heap_form *form = heap_forms; form < heap_forms + COUNT_OF(heap_forms); form++) {
        uint32_t attr = get_u32(body, form->attr), location = attr >> 25 & 3;
        if (form->function != function || get_u32(body, 52) & MEMORY_FLAG_VIRTUAL || location != 0)
            continue;
        request->kind = REQUEST_ALLOCATE;
        request->handles = body + HEAP_HANDLE;
        request->size = body + form->size;
        request->bytes = rounded_size(heap_request_size(body, form), attr, get_u32(body, form->attr2));
        request->is_data = true; /* the graphics drivers' way */
    }
}

/* The offsets are into the parameters; one of -1 means that the control has no such field. */
static const struct transfer_form {
    uint32_t command, size;
    enum request_kind kind;
    int16_t fd, parent, handles, count, first_slot;
    uint32_t most;
} transfer_forms[] = {
    {CONTROL_EXPORT_ONE, 24, REQUEST_EXPORT, 16, 8, 12, -1, -1, 1},
    {CONTROL_EXPORT_MANY, 2128, REQUEST_EXPORT, 0, 4, 76, 2124, 2126, 512},
    {CONTROL_IMPORT_ONE, 20, REQUEST_IMPORT, 0, 12, 16, -1, -1, 1},
    {CONTROL_IMPORT_MANY, 652, REQUEST_IMPORT, 0, 4, 8, 648, 650, 128},
};

static void decode_transfer(struct request *request)
{
    unsigned char *params = request->params;
    for (const struct transfer_form *form = transfer_forms; form < transfer_forms + COUNT_OF(transfer_forms);
         form++) {
        if (form->command != request->command)
            continue;
        if (form->size != request->params_size) {
            decode_odd_size(request, false);
            return;
        }
        request->kind = form->kind;
        request->export_fd = (int)get_u32(params, form->fd);
        request->object = get_u32(params, form->parent);
        request->handles = params + form->handles;
        request->handle_count = form->count < 0 ? 1 : min_u64(get_u16(params, form->count), form->most);
        request->first_slot = form->first_slot < 0 ? 0 : get_u16(params, form->first_slot);
    }
}

static void decode_control(struct request *request)
{
    unsigned char *body = request->body;
    request->object = get_u32(body, CONTROL_OBJECT);
    request->command = get_u32(body, CONTROL_COMMAND);
    request->params = get_pointer(body, CONTROL_PARAMS);
    request->params_size = get_u32(body, CONTROL_PARAMS_SIZE);
    request->status = body + CONTROL_STATUS;
    if (!request->params || request->params_size < 4 ||
        get_u32(body, CONTROL_FLAGS) & CONTROL_FLAG_SERIALISED)
        return;
    switch (request->command) {
    case CONTROL_MEMORY_INFO:
    case CONTROL_MEMORY_INFO_INLINE:
        request->kind = REQUEST_MEMORY_INFO;
        break;
    case CONTROL_PIDS:
        request->kind = REQUEST_PROCESS_LIST;
        break;
    case CONTROL_PID_INFO:
        request->kind = REQUEST_PROCESS_MEMORY;
        break;
    case CONTROL_SAMPLES:
        request->kind = REQUEST_PROCESS_SAMPLES;
        break;
    case CONTROL_SHARE_OBJECT:
        request->kind = REQUEST_SHARE;
        request->object = get_u32(request->params, 0);
        break;
    default:
        decode_transfer(request);
    }
}

static void decode_alloc_object(struct request *request)
{
    request->object = get_u32(request->body, ALLOC_PARENT);
    request->handles = request->body + ALLOC_HANDLE;
    request->status = request->body + 16;
    decode_creation(request, get_u32(request->body, ALLOC_CLASS));
}

static void decode_free(struct request *request)
{
    request->kind = REQUEST_FREE;
    request->object = get_u32(request->body, FREE_OBJECT);
    request->status = request->body + FREE_STATUS;
}

static void decode_duplicate(struct request *request)
{
    request->kind = REQUEST_DUPLICATE;
    request->object = get_u32(request->body, 4);
    request->handles = request->body + 8;
    request->source_client = get_u32(request->body, 12);
    request->source = get_u32(request->body, 16);
    request->status = request->body + 24;
}

static void decode_share(struct request *request)
{
    request->kind = REQUEST_SHARE;
    request->object = get_u32(request->body, 4);
    request->status = request->body + 20;
}

static const struct {
    uint32_t escape, size;
    void (*decode)(struct request *request);
} fixed_forms[] = {
    {ESCAPE_CONTROL, CONTROL_SIZE, decode_control},
    {ESCAPE_FREE, FREE_SIZE, decode_free},
    {ESCAPE_HEAP, HEAP_SIZE, decode_heap},
    {ESCAPE_DUP, 28, decode_duplicate},
    {ESCAPE_SHARE, 24, decode_share},
    {ESCAPE_ALLOC_OBJECT, 20, decode_alloc_object},
};

static void decode_escape(struct request *request, uint32_t escape, uint32_t size)
{
    if (escape == ESCAPE_ALLOC) {
        decode_alloc(request, size);
        return;
    }
    for (size_t i = 0; i < COUNT_OF(fixed_forms); i++) {
        if (fixed_forms[i].escape != escape)
            continue;
        if (fixed_forms[i].size == size)
            fixed_forms[i].decode(request);
        else
            decode_odd_size(request, escape == ESCAPE_HEAP);
        return;
    }
}

void request_decode(struct request *request, int fd, unsigned long number, void *argument)
{
    static const struct request blank = {.handle_count = 1};
    *request = blank;
    request->fd = fd;
    request->number = number;
    request->body = request->argument = argument;
    uint32_t escape = _IOC_NR(number), size = _IOC_SIZE(number);
    if (_IOC_TYPE(number) != DRIVER_IOCTL_TYPE || !argument)
        return;
    if (escape == ESCAPE_WRAPPED && size == WRAPPED_SIZE) {
        escape = get_u32(argument, 0);
        size = get_u32(argument, 4);
        request->body = get_pointer(argument, 8);
        if (!request->body || size > WRAPPED_LARGEST)
            return;
    }
    decode_escape(request, escape, size);
    if (request->status)
        request->client = get_u32(request->body, 0);
}

bool request_decode_plain_query(struct request *request, int fd, unsigned long number, void *argument)
{
    if ((uint32_t)number != _IOC(_IOC_READ | _IOC_WRITE, DRIVER_IOCTL_TYPE, ESCAPE_CONTROL, CONTROL_SIZE) ||
        !argument || get_u32(argument, CONTROL_COMMAND) != CONTROL_MEMORY_INFO_INLINE)
        return false;
    request->kind = REQUEST_OTHER;
    request->has_odd_size = false;
    request->fd = fd;
    request->number = number;
    request->body = request->argument = argument;
    request->client = get_u32(argument, 0);
    decode_control(request);
    return request->kind == REQUEST_MEMORY_INFO;
}

enum request_result request_forward(struct request *request)
{
    request->result = next_ioctl(request->fd, request->number, request->argument);
    if (request->result < 0) {
        request->error_number = errno;
        return REQUEST_FAILED;
    }
    switch (request->status ? get_u32(request->status, 0) : STATUS_OK) {
    case STATUS_OK:
        if (request->has_odd_size)
            release_has_surprised = true;
        return REQUEST_DONE;
    case STATUS_NO_MEMORY:
        return REQUEST_CARD_FULL;
    case STATUS_CGROUP_LIMIT:
        return REQUEST_CGROUP_FULL;
    default:
        return REQUEST_FAILED;
    }
}

bool request_succeeded(const struct request *request)
{
    return request->result >= 0 && get_u32(request->status, 0) == STATUS_OK;
}

void request_refuse(struct request *request)
{
    if (request->status)
        put_u32(request->status, 0, STATUS_NO_MEMORY);
    request->result = request->status ? 0 : -1;
    request->error_number = ENOMEM;
}

uint32_t request_handle(const struct request *request, uint32_t position)
{
    return get_u32(request->handles, sizeof(uint32_t) * position);
}

uint64_t request_allocated(const struct request *request)
{
    return get_u64(request->size, 0);
}
