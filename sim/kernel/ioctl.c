/* The driver's entry point: checks a request's size and node, and hands it to its handler. */
#include "files.h"
#include "machine.h"
#include "requests.h"

#include <errno.h>
#include <string.h>
#include <sys/ioctl.h>

enum {
    TRANSFER_MAX_SIZE = 16384,
    VERSION_QUERY = '2',
    VERSION_RELAXED = '1'
};

struct request {
    int fd, node;
    uint32_t escape, size;
    void *argument;
};

static int serve_alloc(const struct request *request, uint32_t file_id)
{
    struct alloc_layout layout = alloc_layout(driver_version(), false, 0);
    if (request->size != layout.size)
        layout = alloc_layout(driver_version(), true, machine->hardware.alloc_growth);
    if (request->size != layout.size)
        return EINVAL;
    struct rm_alloc fields;
    memcpy(&fields, request->argument, layout.size);
    struct alloc_request alloc = {
        {file_id, fields.client}, fields.parent, fields.handle, fields.class_id, to_pointer(fields.params)};
    uint32_t status = handle_alloc(&alloc);
    if (status == NV_OK)
        fields.handle = alloc.handle;
    memcpy((char *)&fields + layout.status_at, &status, sizeof status);
    memcpy(request->argument, &fields, layout.size);
    return 0;
}

static uint32_t alloc_object(uint32_t file_id, struct rm_alloc_object *request)
{
    struct alloc_request alloc = {
        {file_id, request->client}, request->parent, request->handle, request->class_id, NULL};
    uint32_t status = handle_alloc(&alloc);
    if (status == NV_OK)
        request->handle = alloc.handle;
    return status;
}

static int check_version(struct rm_version *request)
{
    const char *own = machine->hardware.driver;
    size_t compared = request->command == VERSION_RELAXED ? strcspn(own, ".") : sizeof request->text;
    bool accepted = request->command == VERSION_QUERY || strncmp(request->text, own, compared) == 0;
    request->reply = 1;
    if (!accepted || (request->command == VERSION_QUERY && driver_version() >= SERIES(530)))
        snprintf(request->text, sizeof request->text, "%s", own);
    return accepted ? 0 : EINVAL;
}

static int list_cards(struct rm_card *cards, uint32_t size)
{
    if (size % sizeof *cards || size / sizeof *cards < machine->hardware.gpu_count)
        return EINVAL;
    memset(cards, 0, size);
    for (uint32_t gpu = 0; gpu < machine->hardware.gpu_count; gpu++) {
        cards[gpu].valid = 1;
        cards[gpu].bus = card_of(gpu)->bus;
        cards[gpu].vendor = 0x10DE;
        cards[gpu].gpu_id = card_of(gpu)->gpu_id;
        cards[gpu].bar_size = 128 * GIB;
        cards[gpu].minor = gpu;
    }
    return 0;
}

/* 0 for an escape that has no fixed size, or is unknown. */
static uint32_t fixed_size(uint32_t escape)
{
    static const uint8_t sizes[] = {
        [ESCAPE_ALLOC_MEMORY] = sizeof(struct rm_alloc_memory),
        [ESCAPE_ALLOC_OBJECT] = sizeof(struct rm_alloc_object),
        [ESCAPE_FREE] = sizeof(struct rm_free),
        [ESCAPE_CONTROL] = sizeof(struct rm_control),
        [ESCAPE_DUP] = sizeof(struct rm_dup),
        [ESCAPE_SHARE] = sizeof(struct rm_share),
        [ESCAPE_HEAP] = sizeof(struct rm_heap),
        [ESCAPE_REGISTER_FD] = sizeof(int),
        [ESCAPE_VERSION] = sizeof(struct rm_version),
    };
    return escape < COUNT_OF(sizes) ? sizes[escape] : 0;
}

static int serve_fixed(const struct request *request, uint32_t file_id)
{
    union {
        struct rm_alloc_memory memory;
        struct rm_alloc_object object;
        struct rm_free free;
        struct rm_control control;
        struct rm_dup dup;
        struct rm_share share;
        struct rm_heap heap;
        struct rm_version version;
        int fd;
    } copy;
    int error = 0;
    memcpy(&copy, request->argument, request->size);
    switch (request->escape) {
    case ESCAPE_ALLOC_MEMORY:
        copy.memory.status = handle_alloc_memory(file_id, &copy.memory);
        break;
    case ESCAPE_ALLOC_OBJECT:
        copy.object.status = alloc_object(file_id, &copy.object);
        break;
    case ESCAPE_FREE:
        copy.free.status = free_object((struct caller){file_id, copy.free.client}, copy.free.handle);
        break;
    case ESCAPE_CONTROL:
        copy.control.status = handle_control(file_id, &copy.control);
        break;
    case ESCAPE_DUP:
        copy.dup.status = handle_dup(file_id, &copy.dup);
        break;
    case ESCAPE_SHARE:
        copy.share.status = handle_share(file_id, &copy.share);
        break;
    case ESCAPE_HEAP:
        copy.heap.status = handle_heap(file_id, &copy.heap);
        break;
    case ESCAPE_VERSION:
        error = check_version(&copy.version);
        break;
    default:
        error = file_link(request->fd, request->node, copy.fd);
    }
    memcpy(request->argument, &copy, request->size);
    return error;
}

static int unwrap(struct request *request)
{
    if (request->size != sizeof(struct rm_transfer))
        return EINVAL;
    if (!request->argument)
        return EFAULT;
    const struct rm_transfer *transfer = request->argument;
    request->escape = transfer->escape;
    request->size = transfer->size;
    request->argument = to_pointer(transfer->argument);
    return request->size > TRANSFER_MAX_SIZE ? EINVAL : 0;
}

static int serve(struct request *request)
{
    int error = request->escape == ESCAPE_TRANSFER ? unwrap(request) : 0;
    if (error)
        return error;
    if (!request->argument)
        return request->size ? EFAULT : EINVAL;
    bool on_control = request->node == NODE_CONTROL;
    if (request->escape != ESCAPE_REGISTER_FD && on_control == (request->escape == ESCAPE_ALLOC_MEMORY))
        return EINVAL;
    uint32_t file_id = file_id_of(request->fd);
    if (!file_id)
        return ENOMEM;
    if (request->escape == ESCAPE_ALLOC)
        return serve_alloc(request, file_id);
    if (request->escape == ESCAPE_CARD_INFO)
        return list_cards(request->argument, request->size);
    if (request->escape == ESCAPE_ATTACH_GPUS_TO_FD)
        return 0;
    return request->size && request->size == fixed_size(request->escape) ? serve_fixed(request, file_id)
                                                                         : EINVAL;
}

int gpusim_ioctl(int fd, int node, unsigned long request, void *argument)
{
    int saved = errno;
    int error = node == NODE_UVM
                    ? handle_uvm(fd, request, argument)
                    : serve(&(struct request){fd, node, _IOC_NR(request), _IOC_SIZE(request), argument});
    errno = error ? error : saved;
    return error ? -1 : 0;
}
