// Every way in which CUDA takes video memory: "take ROUTE BYTES", and "release" to give it all back.
// A failed take keeps what it got, so that the test sees the quota at its fullest.
#include "workload.cuh"

#include <algorithm>
#include <functional>
#include <vector>

constexpr size_t PIECE = 256 * MIB;
constexpr size_t DEFAULT_STACK = 1024;
#define STREAM cudaStreamPerThread

static std::vector<std::function<void()>> undo;

__device__ int sink;

static __global__ void do_nothing()
{
}

template <int BYTES> static __global__ void use_local_memory(int stride)
{
    volatile char local[BYTES];
    for (int i = 0; i < BYTES; i += stride)
        local[i] = static_cast<char>(i);
    sink = local[stride];
}

static __global__ void use_heap()
{
    auto *block = static_cast<volatile int *>(malloc(MIB));
    sink = block != nullptr;
    free(const_cast<int *>(block));
}

static void finish_launch()
{
    CHECK(cudaGetLastError());
    CHECK(cudaDeviceSynchronize());
}

static void take_context(size_t bytes)
{
    size_t at_start, now, total;
    CHECK(cuMemGetInfo(&at_start, &total));
    now = at_start;
    for (int count = 0; count < 48 && now + bytes > at_start; count++) {
        CUcontext context = create_context();
        CHECK(cuCtxPopCurrent(&context));
        undo.push_back([=] { CHECK(cuCtxDestroy(context)); });
        CHECK(cuMemGetInfo(&now, &total));
    }
}

static void take_driver(size_t bytes)
{
    CUdeviceptr address;
    CHECK(cuMemAlloc(&address, bytes));
    undo.push_back([=] { CHECK(cuMemFree(address)); });
}

static void take_plain(size_t bytes)
{
    void *address;
    CHECK(cudaMalloc(&address, bytes));
    undo.push_back([=] { CHECK(cudaFree(address)); });
}

static void take_pitched(size_t bytes)
{
    constexpr size_t WIDTH = 513; // just past the alignment, so that half of each row is padding
    void *address;
    size_t pitch;
    CHECK(cudaMallocPitch(&address, &pitch, WIDTH, bytes / WIDTH));
    undo.push_back([=] { CHECK(cudaFree(address)); });
}

struct Mapping {
    CUdeviceptr address;
    size_t bytes;
    CUmemGenericAllocationHandle handle = 0;
    bool mapped = false, held = false;

    void wake()
    {
        handle = vmm_create(bytes, false);
        held = true;
        vmm_map(address, bytes, handle);
        mapped = true;
    }

    void release_handle()
    {
        if (held)
            CHECK(cuMemRelease(handle));
        held = false;
    }

    void sleep()
    {
        if (mapped)
            CHECK(cuMemUnmap(address, bytes));
        mapped = false;
        release_handle();
    }
};

static std::vector<Mapping> mappings;

static void take_vmm(size_t bytes)
{
    mappings.push_back({vmm_reserve(bytes), bytes});
    undo.push_back([] {
        mappings.back().sleep();
        CHECK(cuMemAddressFree(mappings.back().address, mappings.back().bytes));
        mappings.pop_back();
    });
    mappings.back().wake();
}

static void take_vmm_released(size_t bytes)
{
    take_vmm(bytes);
    mappings.back().release_handle();
}

static void take_vmm_woken(size_t bytes)
{
    take_vmm(bytes);
    mappings.back().sleep();
    mappings.back().wake();
}

static void free_to_pool(void *address, cudaMemPool_t pool)
{
    CHECK(cudaFreeAsync(address, STREAM));
    CHECK(cudaStreamSynchronize(STREAM));
    CHECK(cudaMemPoolTrimTo(pool, 0));
}

static void take_async(size_t bytes)
{
    cudaMemPool_t pool;
    void *address;
    CHECK(cudaDeviceGetDefaultMemPool(&pool, 0));
    CHECK(cudaMallocAsync(&address, bytes, STREAM));
    undo.push_back([=] { free_to_pool(address, pool); });
}

static void take_pool(size_t bytes)
{
    cudaMemPoolProps properties = {};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location.type = cudaMemLocationTypeDevice;
    cudaMemPool_t pool;
    CHECK(cudaMemPoolCreate(&pool, &properties));
    undo.push_back([=] { CHECK(cudaMemPoolDestroy(pool)); });
    void *address;
    CHECK(cudaMallocFromPoolAsync(&address, bytes, pool, STREAM));
    undo.push_back([=] { free_to_pool(address, pool); });
}

static void take_graph(size_t bytes)
{
    cudaGraph_t graph;
    CHECK(cudaGraphCreate(&graph, 0));
    undo.push_back([=] {
        CHECK(cudaGraphDestroy(graph));
        CHECK(cudaDeviceGraphMemTrim(0));
    });
    cudaMemAllocNodeParams allocation = {};
    allocation.poolProps.allocType = cudaMemAllocationTypePinned;
    allocation.poolProps.location.type = cudaMemLocationTypeDevice;
    allocation.bytesize = bytes;
    cudaGraphNode_t node;
    CHECK(cudaGraphAddMemAllocNode(&node, graph, nullptr, 0, &allocation));
    cudaGraphExec_t executable;
    CHECK(cudaGraphInstantiateWithFlags(&executable, graph, 0));
    undo.push_back([=] { CHECK(cudaGraphExecDestroy(executable)); });
    CHECK(cudaGraphLaunch(executable, STREAM));
    CHECK(cudaStreamSynchronize(STREAM));
    undo.push_back([address = allocation.dptr] {
        CHECK(cudaFreeAsync(address, STREAM));
        CHECK(cudaStreamSynchronize(STREAM));
    });
}

constexpr size_t ARRAY_WIDTH = 8192;

static void take_array(size_t bytes)
{
    cudaChannelFormatDesc format = cudaCreateChannelDesc<float>();
    cudaArray_t array;
    CHECK(cudaMallocArray(&array, &format, ARRAY_WIDTH, bytes / sizeof(float) / ARRAY_WIDTH));
    undo.push_back([=] { CHECK(cudaFreeArray(array)); });
}

static void take_mipmap(size_t bytes)
{
    cudaChannelFormatDesc format = cudaCreateChannelDesc<float>();
    cudaExtent extent = make_cudaExtent(ARRAY_WIDTH, bytes / sizeof(float) / ARRAY_WIDTH, 0);
    cudaMipmappedArray_t array;
    CHECK(cudaMallocMipmappedArray(&array, &format, extent, 4));
    undo.push_back([=] { CHECK(cudaFreeMipmappedArray(array)); });
}

static void take_module(size_t bytes)
{
    std::string source = ".version 7.0\n.target sm_75\n.address_size 64\n"
                         ".visible .global .align 8 .b8 block[" +
                         std::to_string(bytes) + "];\n.visible .entry nothing() { ret; }\n";
    CUmodule module;
    CHECK(cuModuleLoadData(&module, source.c_str()));
    undo.push_back([=] { CHECK(cuModuleUnload(module)); });
    CUdeviceptr address;
    CHECK(cuModuleGetGlobal(&address, &bytes, module, "block")); // loading is lazy
}

// Local memory is set aside for every thread that the GPU can hold at once.
static size_t stack_that_takes(size_t bytes)
{
    int processors, threads;
    CHECK(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, 0));
    CHECK(cudaDeviceGetAttribute(&threads, cudaDevAttrMaxThreadsPerMultiProcessor, 0));
    return (DEFAULT_STACK + bytes / processors / threads) / 16 * 16;
}

static void restore_stack()
{
    CHECK(cudaDeviceSetLimit(cudaLimitStackSize, DEFAULT_STACK));
}

static void take_stack(size_t bytes)
{
    undo.push_back(restore_stack);
    CHECK(cudaDeviceSetLimit(cudaLimitStackSize, stack_that_takes(bytes)));
    do_nothing<<<1, 1>>>();
    finish_launch();
}

template <int BYTES> static void launch_with_local_memory(size_t wanted)
{
    if constexpr (BYTES < 256 * 1024) {
        if (wanted > BYTES)
            return launch_with_local_memory<BYTES * 2>(wanted);
    }
    use_local_memory<BYTES><<<1, 1>>>(BYTES / 4);
}

static void take_local(size_t bytes)
{
    undo.push_back(restore_stack);
    launch_with_local_memory<2048>(stack_that_takes(bytes));
    finish_launch();
}

static void take_heap(size_t bytes)
{
    undo.push_back([] { // a heap that has been used keeps its size for as long as its context lives
        CHECK(cudaDeviceReset());
        CHECK(cudaSetDevice(0));
        CHECK(cudaFree(nullptr));
    });
    CHECK(cudaDeviceSetLimit(cudaLimitMallocHeapSize, bytes));
    use_heap<<<1, 1>>>();
    finish_launch();
    int allocated;
    CHECK(cudaMemcpyFromSymbol(&allocated, sink, sizeof allocated));
    if (!allocated)
        throw std::runtime_error("malloc in a kernel gave null");
}

// Never touched, so it takes no room on the card: filling a card with managed memory can hang it.
static void take_managed(size_t bytes)
{
    CUdeviceptr address;
    CHECK(cuMemAllocManaged(&address, bytes, CU_MEM_ATTACH_GLOBAL));
    undo.push_back([=] { CHECK(cuMemFree(address)); });
}

static void take_managed_by_runtime(size_t bytes)
{
    void *address;
    CHECK(cudaMallocManaged(&address, bytes));
    undo.push_back([=] { CHECK(cudaFree(address)); });
}

// Only the end of the context gives this memory back.
static void take_managed_in_context(size_t bytes)
{
    CUcontext context = create_context();
    undo.push_back([=] { CHECK(cuCtxDestroy(context)); });
    CUdeviceptr address;
    CUresult allocated = cuMemAllocManaged(&address, bytes, CU_MEM_ATTACH_GLOBAL);
    CHECK(cuCtxPopCurrent(&context));
    check(allocated, "cuMemAllocManaged");
}

struct Route {
    void (*take)(size_t bytes);
    size_t piece;
};

constexpr size_t WHOLE = SIZE_MAX;

static const std::map<std::string, Route> routes = {
    {"contexts", {take_context, WHOLE}},
    {"driver", {take_driver, 32 * MIB}},
    {"plain", {take_plain, PIECE}},
    {"one-piece", {take_plain, WHOLE}},
    {"odd-sized", {take_plain, 4 * MIB + 4097}},
    {"pitched", {take_pitched, 32 * MIB}},
    {"vmm", {take_vmm, PIECE}},
    {"vmm-released", {take_vmm_released, PIECE}},
    {"vmm-woken", {take_vmm_woken, PIECE}},
    {"async", {take_async, PIECE}},
    {"pool", {take_pool, PIECE}},
    {"graph", {take_graph, PIECE}},
    {"array", {take_array, PIECE}},
    {"mipmap", {take_mipmap, PIECE}},
    {"module-globals", {take_module, PIECE}},
    {"stack", {take_stack, WHOLE}},
    {"local-memory", {take_local, WHOLE}},
    {"device-heap", {take_heap, WHOLE}},
    {"managed-driver", {take_managed, PIECE}},
    {"managed-runtime", {take_managed_by_runtime, PIECE}},
    {"managed-context", {take_managed_in_context, WHOLE}},
};

static void take(Arguments &arguments)
{
    auto name = next<std::string>(arguments);
    auto route = routes.find(name);
    if (route == routes.end())
        throw std::runtime_error("unknown route: " + name);
    for (auto left = next<size_t>(arguments); left > 0;) {
        size_t piece = std::min(left, route->second.piece);
        route->second.take(piece);
        left -= piece;
    }
    CHECK(cuCtxSynchronize());
}

static void release(Arguments &)
{
    while (!undo.empty()) {
        auto step = std::move(undo.back());
        undo.pop_back();
        step();
    }
}

// Shows that the context still works.
static void launch(Arguments &)
{
    do_nothing<<<1, 1>>>();
    finish_launch();
}

static void sleep_all(Arguments &)
{
    for (Mapping &mapping : mappings)
        mapping.sleep();
}

static void wake_all(Arguments &)
{
    for (Mapping &mapping : mappings)
        if (!mapping.mapped)
            mapping.wake();
}

static Commands commands = {
    {"take", take}, {"release", release}, {"launch", launch}, {"sleep", sleep_all}, {"wake", wake_all},
};
