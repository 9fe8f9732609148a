/* Contexts, primary and created, and each thread's stack of them. */
#include "memory.h"

#include <string.h>

enum {
    STACK_DEPTH = 64,
    TIME_SLICE_US = 2000
};

static _Thread_local struct context *stack[STACK_DEPTH];
static _Thread_local int depth;

static void stop_context(struct context *context)
{
    while (context->objects) {
        struct header *object = context->objects;
        if (object->type == TYPE_STREAM)
            abandon_capture((struct stream *)object);
        if (object->type == TYPE_BLOCK)
            block_destroy((struct block *)object);
        else
            recycle_object(object);
    }
    free_handle(context->channel.handle);
    return_handle(context->channel_object);
    return_handle(context->compute_object);
    *context = (struct context){.header = context->header, .device = context->device};
}

/* The requests of a real context on an H100, in their order. They round up to 518 MiB. */
static result take_context_memory(struct context *context)
{
    static const struct {
        uint64_t size;
        int count;
    } requests[] = {{4325376, 1}, {GRANULE, 13}, {72116352, 1}, {GRANULE, 1}, {432537600, 1}};
    for (size_t i = 0; i < COUNT_OF(requests); i++)
        for (int n = 0; n < requests[i].count; n++) {
            struct block *block;
            TRY(block_allocate(context, context->device, requests[i].size, ATTR_PLAIN, &block));
            TRY(block_map(block));
        }
    return SUCCESS;
}

static uint32_t open_channel(const struct context *context)
{
    uint32_t group = context->channel.handle;
    uint32_t status = rm_alloc(&session, context->device->rm.device, group, CLASS_CHANNEL_GROUP, NULL);
    if (status == NV_OK)
        status = rm_alloc(&session, group, context->channel_object, CLASS_CHANNEL, NULL);
    if (status == NV_OK)
        status = rm_alloc(&session, group, context->compute_object, CLASS_COMPUTE, NULL);
    if (status == NV_OK)
        rm_control(&session, group, CONTROL_SET_TIME_SLICE, &(uint64_t){TIME_SLICE_US}, sizeof(uint64_t));
    return status;
}

static result start_context(struct context *context)
{
    static uint64_t contexts_made;
    context->id = ++contexts_made;
    context->legacy.header = (struct header){.type = TYPE_STREAM, .context = context};
    context->channel = (struct channel_name){session.client, take_handle()};
    context->channel_object = take_handle();
    context->compute_object = take_handle();
    uint32_t status = open_channel(context);
    result outcome = status == NV_OK ? take_context_memory(context) : from_status(status);
    if (outcome != SUCCESS)
        stop_context(context);
    return outcome;
}

/* All work had ended before the checkpoint, and the new channel counts its positions from 0. */
result context_resume(void *object)
{
    struct context *context = object;
    if (!context->id)
        return SUCCESS;
    context->submitted = context->blocking_tail = context->known_progress = context->legacy.tail = 0;
    memset(context->queue, 0, sizeof context->queue);
    for (struct header *owned = context->objects; owned; owned = owned->next)
        if (owned->type == TYPE_STREAM)
            ((struct stream *)owned)->tail = 0;
        else if (owned->type == TYPE_EVENT)
            ((struct event *)owned)->position = 0;
    context->channel.client = session.client;
    return from_status(open_channel(context));
}

static struct context *new_context(struct device *device)
{
    struct context *context = new_object(TYPE_CONTEXT, sizeof *context, NULL);
    if (context)
        context->device = device;
    return context;
}

static bool is_due_to_restart(const struct context *context)
{
    return is_a(TYPE_CONTEXT, context) && !context->id && context->device->primary_users;
}

result current_context(struct context **context)
{
    REQUIRE(depth, ERROR_INVALID_CONTEXT);
    *context = stack[depth - 1];
    /* A primary context that was reset but is still retained starts again when it is next used. */
    if (is_due_to_restart(*context))
        TRY(wait_for_gate());
    if (is_due_to_restart(*context))
        TRY(start_context(*context));
    return (*context)->id ? SUCCESS : ERROR_CONTEXT_IS_DESTROYED;
}

API(cuDevicePrimaryCtxRetain, struct context **context, int ordinal)
{
    ENTER_AS(WORKS);
    struct device *device = device_at(ordinal);
    REQUIRE(context, ERROR_INVALID_VALUE);
    REQUIRE(device, ERROR_INVALID_DEVICE);
    if (!device->primary || !device->primary->id)
        TRY(wait_for_gate());
    if (!device->primary)
        device->primary = new_context(device);
    REQUIRE(device->primary, ERROR_OUT_OF_MEMORY);
    if (!device->primary->id)
        TRY(start_context(device->primary));
    device->primary_users++;
    *context = device->primary;
    return SUCCESS;
}

API(cuDevicePrimaryCtxRelease_v2, int ordinal)
{
    ENTER_AS(WAITS_AS_WRITER);
    struct device *device = device_at(ordinal);
    REQUIRE(device, ERROR_INVALID_DEVICE);
    REQUIRE(device->primary_users, ERROR_INVALID_CONTEXT);
    if (--device->primary_users == 0 && device->primary->id)
        stop_context(device->primary);
    return SUCCESS;
}
VARIANT(cuDevicePrimaryCtxRelease, (int ordinal), cuDevicePrimaryCtxRelease_v2(ordinal))

API(cuDevicePrimaryCtxReset_v2, int ordinal)
{
    ENTER();
    struct device *device = device_at(ordinal);
    REQUIRE(device, ERROR_INVALID_DEVICE);
    if (device->primary && device->primary->id)
        stop_context(device->primary);
    return SUCCESS;
}
VARIANT(cuDevicePrimaryCtxReset, (int ordinal), cuDevicePrimaryCtxReset_v2(ordinal))

API(cuDevicePrimaryCtxGetState, int ordinal, unsigned *flags, int *active)
{
    ENTER_AS(WORKS);
    const struct device *device = device_at(ordinal);
    REQUIRE(flags && active, ERROR_INVALID_VALUE);
    REQUIRE(device, ERROR_INVALID_DEVICE);
    *flags = device->primary_flags;
    *active = device->primary && device->primary->id;
    return SUCCESS;
}

API(cuDevicePrimaryCtxSetFlags_v2, int ordinal, unsigned flags)
{
    ENTER();
    REQUIRE(device_at(ordinal), ERROR_INVALID_DEVICE);
    device_at(ordinal)->primary_flags = flags;
    return SUCCESS;
}

API(cuCtxCreate_v2, struct context **context, unsigned flags, int ordinal)
{
    (void)flags;
    ENTER();
    REQUIRE(context && depth < STACK_DEPTH, ERROR_INVALID_VALUE);
    REQUIRE(device_at(ordinal), ERROR_INVALID_DEVICE);
    struct context *made = new_context(device_at(ordinal));
    REQUIRE(made, ERROR_OUT_OF_MEMORY);
    result outcome = start_context(made);
    if (outcome == SUCCESS)
        *context = stack[depth++] = made;
    else
        recycle_object(made);
    return outcome;
}
VARIANT(cuCtxCreate_v3,
        (struct context * *context, const void *affinity, int count, unsigned flags, int ordinal),
        affinity &&count ? ERROR_NOT_SUPPORTED : cuCtxCreate_v2(context, flags, ordinal))
VARIANT(cuCtxCreate_v4, (struct context * *context, const void *params, unsigned flags, int ordinal),
        ((void)params, cuCtxCreate_v2(context, flags, ordinal)))

API(cuCtxDestroy_v2, struct context *context)
{
    ENTER();
    REQUIRE(context, ERROR_INVALID_VALUE);
    REQUIRE(is_a(TYPE_CONTEXT, context) && context != context->device->primary, ERROR_INVALID_CONTEXT);
    stop_context(context);
    recycle_object(context);
    if (depth && stack[depth - 1] == context)
        depth--;
    return SUCCESS;
}
VARIANT(cuCtxDestroy, (struct context * context), cuCtxDestroy_v2(context))

API(cuCtxPushCurrent_v2, struct context *context)
{
    ENTER_AS(WORKS);
    REQUIRE(context && depth < STACK_DEPTH, ERROR_INVALID_VALUE);
    REQUIRE(is_a(TYPE_CONTEXT, context), ERROR_INVALID_CONTEXT);
    stack[depth++] = context;
    return SUCCESS;
}
VARIANT(cuCtxPushCurrent, (struct context * context), cuCtxPushCurrent_v2(context))

API(cuCtxPopCurrent_v2, struct context **context)
{
    ENTER_AS(WORKS);
    REQUIRE(depth, ERROR_INVALID_CONTEXT);
    depth--;
    if (context)
        *context = stack[depth];
    return SUCCESS;
}
VARIANT(cuCtxPopCurrent, (struct context * *context), cuCtxPopCurrent_v2(context))

API(cuCtxSetCurrent, struct context *context)
{
    ENTER_AS(WORKS);
    REQUIRE(!context || is_a(TYPE_CONTEXT, context), ERROR_INVALID_CONTEXT);
    depth -= depth > 0;
    if (context)
        stack[depth++] = context;
    return SUCCESS;
}

API(cuCtxGetCurrent, struct context **context)
{
    REQUIRE(is_initialised(), ERROR_NOT_INITIALIZED);
    TRY(check_usable(WORKS));
    REQUIRE(context, ERROR_INVALID_VALUE);
    *context = depth ? stack[depth - 1] : NULL;
    return SUCCESS;
}

/* For calls in which a null context means the current one. */
static result named_or_current(struct context **context)
{
    if (!*context)
        return current_context(context);
    return is_a(TYPE_CONTEXT, *context) && (*context)->id ? SUCCESS : ERROR_CONTEXT_IS_DESTROYED;
}

API(cuCtxGetDevice_v2, int *ordinal, struct context *context)
{
    ENTER_AS(WORKS);
    TRY(named_or_current(&context));
    REQUIRE(ordinal, ERROR_INVALID_VALUE);
    *ordinal = context->device->ordinal;
    return SUCCESS;
}
VARIANT(cuCtxGetDevice, (int *ordinal), cuCtxGetDevice_v2(ordinal, NULL))

API(cuCtxGetId, struct context *context, uint64_t *id)
{
    ENTER();
    TRY(named_or_current(&context));
    REQUIRE(id, ERROR_INVALID_VALUE);
    *id = context->id;
    return SUCCESS;
}

API(cuCtxSynchronize_v2, struct context *context)
{
    ENTER_AS(CRASHES);
    TRY(named_or_current(&context));
    TRY(check_context_not_capturing(context));
    TRY(check_unsafe_call());
    TRY(wait_for_position(context, context->submitted));
    pools_after_wait(context->device);
    return SUCCESS;
}
VARIANT(cuCtxSynchronize, (void), cuCtxSynchronize_v2(NULL))
