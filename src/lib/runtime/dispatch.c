/* Decodes a request and hands it to its handler. The runtime's own two handlers keep the handle tree. */
#include "lib/runtime/private.h"
#include "nvidia/rm_ioctl.h"

static void warn_of_newer_driver(int fd)
{
    static atomic_bool has_checked;
    unsigned release = driver_release(fd);
    if (!atomic_exchange(&has_checked, true) && release > NEWEST_KNOWN_DRIVER)
        log_msg(
            "warning: NVIDIA driver %u is newer than this gpuquota knows (%d); going by the latest layouts",
            release, NEWEST_KNOWN_DRIVER);
}

static void release_client(void *client, int fd)
{
    if (client)
        client_release(client, fd);
}

static void add_client(struct rm_client rm)
{
    clients_drop_closed(rm.fd);
    struct handle *handle = handle_add(rm, NULL, rm.client, OBJECT_CLIENT);
    if (handle) {
        handle->client = client_new(rm.fd);
        handle->release = release_client;
    }
}

static void add_engine(struct rm_client rm, uint32_t engine)
{
    struct client *client = client_find(rm);
    if (client)
        client_add_engine(client, engine);
}

static void add_object(const struct request *request, uint32_t number)
{
    /* A device's parent may be given as 0. */
    struct handle *parent =
        handle_find(request->client, request->type == OBJECT_DEVICE ? request->client : request->object);
    struct handle *owner =
        parent ? handle_device(handle_add(rm_client_of(request), parent, number, request->type)) : NULL;
    if (!owner)
        return;
    struct device *device = &owner->device;
    struct hierarchy *hierarchy = runtime_hierarchy();
    if (request->type == OBJECT_DEVICE) {
        device->instance = request->instance;
        if (hierarchy) {
            device->lookup_ledger = &hierarchy->levels[0];
            device->lookup_sequence = ledger_lookup_sequence(device->lookup_ledger, request->instance);
        }
    } else if (request->type == OBJECT_SUBDEVICE) {
        device->subdevice = number;
    } else if (request->type == OBJECT_PARTITION) {
        device->partition = request->instance + 1;
        device->gpu = NULL;
    }
}

static enum request_result forward(struct request *request)
{
    FOR_EACH_MODULE (module)
        if ((*module)->forward)
            return (*module)->forward(request);
    return request_forward(request);
}

static void on_create(struct request *request)
{
    struct error reported;
    if (request->type == OBJECT_CLIENT)
        runtime_start(request->fd, &reported);
    if (forward(request) != REQUEST_DONE)
        return;
    uint32_t number = request_handle(request, 0);
    if (request->type == OBJECT_CLIENT)
        warn_of_newer_driver(request->fd);
    runtime_lock();
    if (request->type == OBJECT_CLIENT)
        add_client((struct rm_client){request->fd, number});
    else if (request->type == OBJECT_COMPUTE_ENGINE || request->type == OBJECT_GRAPHICS_ENGINE)
        add_engine(rm_client_of(request),
                   request->type == OBJECT_COMPUTE_ENGINE ? ENGINE_COMPUTE : ENGINE_GRAPHICS);
    else
        add_object(request, number);
    runtime_unlock();
}

void runtime_on_free(struct request *request)
{
    runtime_lock();
    struct handle *handle = handle_find(request->client, request->object);
    struct handle_ref freed = handle_ref(handle);
    bool is_announced = handle && handle->type != OBJECT_MEMORY;
    runtime_unlock();
    FOR_EACH_MODULE (module)
        if (is_announced && (*module)->before_free)
            (*module)->before_free(request->client);
    if (request_forward(request) != REQUEST_DONE || !freed.serial)
        return;
    runtime_lock();
    handle = handle_deref(freed);
    if (handle)
        handle_drop(handle, request->fd);
    runtime_unlock();
}

static request_handler *handler_for(enum request_kind kind)
{
    FOR_EACH_MODULE (module)
        if ((*module)->handlers[kind])
            return (*module)->handlers[kind];
    return kind == REQUEST_CREATE ? on_create : kind == REQUEST_FREE ? runtime_on_free : NULL;
}

int runtime_dispatch(int fd, unsigned long number, void *argument)
{
    struct caller_state caller = runtime_enter();
    struct request request;
    request_decode(&request, fd, number, argument);
    request_handler *handler = handler_for(request.kind);
    if (handler)
        handler(&request);
    else
        forward(&request);
    if (request.result < 0)
        caller.error_number = request.error_number;
    runtime_leave(caller);
    return request.result;
}
