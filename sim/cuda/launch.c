/* Modules, graphs and launches. No code runs: a launch only takes time. */
#include "cuda.h"

#include <string.h>

enum {
    DEFAULT_KERNEL_NS = 5000,
    NAME_BYTES = 256
};
#define KERNEL_NS_MAX (UINT64_C(3600) * 1000000000)

struct function {
    struct header header;
    struct function *next;
    char name[NAME_BYTES];
};

struct module {
    struct header header;
    struct function *functions;
};

struct launch_config {
    unsigned grid[3], block[3], shared_bytes;
    struct stream *stream;
};

/* Any image will do, and has every function that is asked for. */
API(cuModuleLoadData, struct module **module, const void *image)
{
    ENTER();
    struct context *context;
    TRY(current_context(&context));
    REQUIRE(module && image, ERROR_INVALID_VALUE);
    *module = new_object(TYPE_MODULE, sizeof **module, context);
    return *module ? SUCCESS : ERROR_OUT_OF_MEMORY;
}
VARIANT(cuModuleLoadDataEx,
        (struct module * *module, const void *image, unsigned count, void *options, void *values),
        count && !(options && values) ? ERROR_INVALID_VALUE : cuModuleLoadData(module, image))

API(cuModuleUnload, struct module *module)
{
    ENTER();
    REQUIRE(is_a(TYPE_MODULE, module), ERROR_INVALID_HANDLE);
    for (struct function *function = module->functions; function; function = function->next)
        recycle_object(function);
    recycle_object(module);
    return SUCCESS;
}

API(cuModuleGetFunction, struct function **function, struct module *module, const char *name)
{
    ENTER();
    REQUIRE(function && name, ERROR_INVALID_VALUE);
    REQUIRE(is_a(TYPE_MODULE, module), ERROR_INVALID_HANDLE);
    for (*function = module->functions; *function; *function = (*function)->next)
        if (strncmp((*function)->name, name, NAME_BYTES - 1) == 0)
            return SUCCESS;
    *function = new_object(TYPE_FUNCTION, sizeof **function, module->header.context);
    REQUIRE(*function, ERROR_OUT_OF_MEMORY);
    snprintf((*function)->name, NAME_BYTES, "%s", name);
    (*function)->next = module->functions;
    module->functions = *function;
    return SUCCESS;
}

API(cuFuncGetName, const char **name, struct function *function)
{
    ENTER();
    REQUIRE(name, ERROR_INVALID_VALUE);
    REQUIRE(is_a(TYPE_FUNCTION, function), ERROR_INVALID_HANDLE);
    *name = function->name;
    return SUCCESS;
}

static result submit(struct stream *stream, uint64_t nanoseconds)
{
    TRY(check_legacy_use(stream));
    if (stream->capture)
        return capture_launch(stream, nanoseconds);
    struct context *context = stream->header.context;
    for (uint64_t launches = UINT64_MAX; launches != context->launches;) {
        launches = context->launches;
        TRY(wait_for_position(context, context->queue[launches % QUEUE_DEPTH]));
    }
    REQUIRE(is_a(TYPE_STREAM, stream), ERROR_INVALID_HANDLE);
    uint64_t end = gpusim_submit(context->channel, nanoseconds ? nanoseconds : 1);
    REQUIRE(end, ERROR_UNKNOWN);
    context->queue[context->launches++ % QUEUE_DEPTH] = context->submitted = end;
    extend_stream(stream, end);
    return SUCCESS;
}

/* `extra` is pairs of a key and a value, up to a null key. */
static const void *first_parameter(void **parameters, void **extra)
{
    enum {
        KEY_BUFFER = 1
    };
    for (; !parameters && extra && extra[0]; extra += 2)
        if ((uintptr_t)extra[0] == KEY_BUFFER)
            return extra[1];
    return parameters ? parameters[0] : NULL;
}

static result launch(const struct launch_config *config, struct stream *stream,
                     const struct function *function, void **parameters, void **extra)
{
    ENTER();
    struct context *context;
    TRY(current_context(&context));
    TRY(find_stream(stream, &stream));
    REQUIRE(is_a(TYPE_FUNCTION, function) && function->header.context == stream->header.context,
            ERROR_INVALID_HANDLE);
    for (int axis = 0; axis < 3; axis++)
        REQUIRE(config->grid[axis] && config->block[axis], ERROR_INVALID_VALUE);
    uint64_t nanoseconds = DEFAULT_KERNEL_NS;
    if (strncmp(function->name, "spin", strlen("spin")) == 0) {
        const void *duration = first_parameter(parameters, extra);
        REQUIRE(duration, ERROR_INVALID_VALUE);
        memcpy(&nanoseconds, duration, sizeof nanoseconds);
        REQUIRE(nanoseconds <= KERNEL_NS_MAX, ERROR_INVALID_VALUE);
    }
    return submit(stream, nanoseconds);
}

#define LAUNCH_PARAMETERS                                                                                 \
    const struct function *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, \
        unsigned block_y, unsigned block_z, unsigned shared_bytes, struct stream *stream, void **parameters
#define LAUNCH(extra)                                                                                       \
    launch(                                                                                                 \
        &(struct launch_config){{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes, NULL}, \
        stream, function, parameters, extra)

STREAM_API(cuLaunchKernel, (LAUNCH_PARAMETERS, void **extra), LAUNCH(extra))
STREAM_API(cuLaunchCooperativeKernel, (LAUNCH_PARAMETERS), LAUNCH(NULL))

struct device_launch {
    const struct function *function;
    unsigned grid[3], block[3], shared_bytes;
    struct stream *stream;
    void **parameters;
};

API(cuLaunchCooperativeKernelMultiDevice, const struct device_launch *list, unsigned count, unsigned flags)
{
    REQUIRE(list && count && !flags, ERROR_INVALID_VALUE);
    for (const struct device_launch *each = list; each < list + count; each++)
        TRY(cuLaunchCooperativeKernel(each->function, each->grid[0], each->grid[1], each->grid[2],
                                      each->block[0], each->block[1], each->block[2], each->shared_bytes,
                                      each->stream, each->parameters));
    return SUCCESS;
}

API(cuLaunchKernelEx, const struct launch_config *config, const struct function *function, void **parameters,
    void **extra)
{
    REQUIRE(config, ERROR_INVALID_VALUE);
    return launch(config, config->stream, function, parameters, extra);
}

API(cuLaunchKernelEx_ptsz, const struct launch_config *config, const struct function *function,
    void **parameters, void **extra)
{
    REQUIRE(config, ERROR_INVALID_VALUE);
    return launch(config, config->stream ? config->stream : PER_THREAD_STREAM, function, parameters, extra);
}

/* NVIDIA's runtime and libraries call functions like this one, which no symbol names. */
static result private_launch(void)
{
    ENTER();
    struct stream *stream;
    TRY(find_stream(LEGACY_STREAM, &stream));
    return submit(stream, DEFAULT_KERNEL_NS);
}

API(cuGetExportTable, const void **table, const void *id)
{
    static const struct {
        size_t size;
        result (*launch)(void);
    } only = {sizeof only, private_launch};
    REQUIRE(table && id && memcmp(id, "gpusim-private-1", UUID_BYTES) == 0, ERROR_INVALID_VALUE);
    *table = &only;
    return SUCCESS;
}

API(cuGraphInstantiateWithFlags, struct graph **executable, const struct graph *graph, uint64_t flags)
{
    (void)flags;
    ENTER();
    struct context *context;
    TRY(current_context(&context));
    REQUIRE(executable && is_a(TYPE_GRAPH, graph), ERROR_INVALID_VALUE);
    *executable = new_object(TYPE_GRAPH_EXEC, sizeof **executable, context);
    REQUIRE(*executable, ERROR_OUT_OF_MEMORY);
    (*executable)->nanoseconds = graph->nanoseconds;
    return SUCCESS;
}
VARIANT(cuGraphInstantiate_v2,
        (struct graph * *executable, const struct graph *graph, void *node, char *log, size_t size),
        ((void)node, (void)log, (void)size, cuGraphInstantiateWithFlags(executable, graph, 0)))

static result destroy_graph(enum type type, struct graph *graph)
{
    ENTER();
    REQUIRE(is_a(type, graph), ERROR_INVALID_VALUE);
    recycle_object(graph);
    return SUCCESS;
}
VARIANT(cuGraphDestroy, (struct graph * graph), destroy_graph(TYPE_GRAPH, graph))
VARIANT(cuGraphExecDestroy, (struct graph * executable), destroy_graph(TYPE_GRAPH_EXEC, executable))

static result launch_graph(const struct graph *executable, struct stream *stream)
{
    ENTER();
    TRY(find_stream(stream, &stream));
    REQUIRE(is_a(TYPE_GRAPH_EXEC, executable), ERROR_INVALID_VALUE);
    TRY(check_not_capturing(stream));
    return submit(stream, executable->nanoseconds);
}
STREAM_API(cuGraphLaunch, (const struct graph *executable, struct stream *stream),
           launch_graph(executable, stream))
