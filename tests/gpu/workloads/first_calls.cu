// Eight threads that make one call at the same moment, as the first after a suspend.
//
//   lanes linked|looked-up|runtime   starts the threads, each with its own stream, event and data
//   first-call NAME                  makes that call on every thread, and no other call
//   verify                           checks the data and what the call did, and prepares for the next one
#include "workload.cuh"

#include <dlfcn.h>
#include <pthread.h>
#include <thread>

namespace
{

constexpr unsigned LANES = 8;
constexpr unsigned WORDS = 1 << 20, BLOCK = 256;
constexpr size_t BYTES = WORDS * sizeof(unsigned);
// From 13.0, cuGetProcAddress gives some of these functions with other parameters than cuda.h declares.
constexpr int LOOKUP_VERSION = 12000;

enum class Route {
    LINKED,
    DLSYM,
    PROC_ADDRESS,
    RUNTIME
};
const char *const ROUTE_NAMES[] = {"linked", "dlsym", "cuGetProcAddress", "runtime"};

// Word i holds first + i * step.
struct Pattern {
    unsigned first, step;
};

// What the queries gave before the first suspend.
struct {
    CUcontext context;
    CUfunction fill;
    size_t total, device_total;
    int processors;
    char name[256];
} known;

struct Lane {
    Route route;
    std::map<std::string, void *> functions;
    CUstream stream;
    CUevent event;
    CUdeviceptr data, scratch, spare;
    Pattern in_data, in_scratch;
    void *pinned;
    bool retains_context;
    std::string error;

    bool by_runtime() const
    {
        return route == Route::RUNTIME;
    }
};

Lane lanes[LANES];
pthread_barrier_t barrier;
void (*task)(Lane &);

__global__ void fill(unsigned *words, Pattern pattern)
{
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    words[i] = pattern.first + i * pattern.step;
}

unsigned *pointer(CUdeviceptr address)
{
    return reinterpret_cast<unsigned *>(address);
}

void expect(bool holds, const std::string &what)
{
    if (!holds)
        throw std::runtime_error("wrong " + what);
}

void expect_pinned(const Lane &lane, Pattern pattern, const std::string &what)
{
    auto *words = static_cast<const unsigned *>(lane.pinned);
    for (unsigned i = 0; i < WORDS; i++)
        if (words[i] != pattern.first + i * pattern.step)
            expect(false, what + ": word " + std::to_string(i) + " is " + std::to_string(words[i]));
}

void look_up(Lane &lane, const char *name, const char *symbol)
{
    void *&function = lane.functions[name];
    if (lane.route == Route::DLSYM)
        function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), symbol);
    else
        CHECK(cuGetProcAddress(name, &function, LOOKUP_VERSION, CU_GET_PROC_ADDRESS_DEFAULT, nullptr));
    expect(function, std::string("address of ") + symbol);
}

// cuda.h turns a name into its versioned symbol, except where # quotes it at once.
#define QUOTED(symbol) #symbol
#define LOOK_UP(name) look_up(lane, #name, QUOTED(name))
#define DRIVER(name, ...)                                                                                    \
    check(lane.functions.empty() ? name(__VA_ARGS__)                                                         \
                                 : reinterpret_cast<decltype(&name)>(lane.functions.at(#name))(__VA_ARGS__), \
          #name)

// Beforehand, since a look-up might itself wake the job.
void look_up_all(Lane &lane)
{
    LOOK_UP(cuLaunchKernel);
    LOOK_UP(cuMemsetD8Async);
    LOOK_UP(cuMemcpyDtoH);
    LOOK_UP(cuMemAlloc);
    LOOK_UP(cuMemAllocHost);
    LOOK_UP(cuEventCreate);
    LOOK_UP(cuStreamCreate);
    LOOK_UP(cuDevicePrimaryCtxRelease);
    LOOK_UP(cuMemFree);
    LOOK_UP(cuCtxSynchronize);
    LOOK_UP(cuStreamSynchronize);
    LOOK_UP(cuStreamQuery);
    LOOK_UP(cuEventQuery);
    LOOK_UP(cuEventSynchronize);
    LOOK_UP(cuMemGetInfo);
    LOOK_UP(cuDeviceGetAttribute);
    LOOK_UP(cuDeviceGetName);
    LOOK_UP(cuCtxGetDevice);
    LOOK_UP(cuCtxSetCurrent);
    LOOK_UP(cuDeviceTotalMem);
    LOOK_UP(cuPointerGetAttribute);
}

#define EITHER(runtime_call, driver_call) \
    (lane.by_runtime() ? check(runtime_call, #runtime_call) : driver_call)

void fill_on_stream(Lane &lane, CUdeviceptr address, Pattern pattern)
{
    void *parameters[] = {&address, &pattern};
    if (lane.by_runtime()) {
        fill<<<WORDS / BLOCK, BLOCK, 0, lane.stream>>>(pointer(address), pattern);
        CHECK(cudaGetLastError());
    } else {
        DRIVER(cuLaunchKernel, known.fill, WORDS / BLOCK, 1, 1, BLOCK, 1, 1, 0, lane.stream, parameters,
               nullptr);
    }
}

void launch(Lane &lane)
{
    lane.in_scratch = {lane.in_scratch.first + 1, 7};
    fill_on_stream(lane, lane.scratch, lane.in_scratch);
}

void set_bytes(Lane &lane)
{
    lane.in_scratch = {0x5a5a5a5a, 0};
    EITHER(cudaMemsetAsync(pointer(lane.scratch), 0x5a, BYTES, lane.stream),
           DRIVER(cuMemsetD8Async, lane.scratch, 0x5a, BYTES, lane.stream));
}

void copy(Lane &lane)
{
    EITHER(cudaMemcpy(lane.pinned, pointer(lane.data), BYTES, cudaMemcpyDeviceToHost),
           DRIVER(cuMemcpyDtoH, lane.pinned, lane.data, BYTES));
    expect_pinned(lane, lane.in_data, "copy");
}

// What these four make replaces the lane's own, so that verify uses it. The old one is left to the exit.
void allocate(Lane &lane)
{
    lane.spare = 0;
    EITHER(cudaMalloc(reinterpret_cast<void **>(&lane.spare), BYTES), DRIVER(cuMemAlloc, &lane.spare, BYTES));
    expect(lane.spare, "address");
}

void allocate_host(Lane &lane)
{
    lane.pinned = nullptr;
    EITHER(cudaMallocHost(&lane.pinned, BYTES), DRIVER(cuMemAllocHost, &lane.pinned, BYTES));
    expect(lane.pinned, "address");
}

void create_event(Lane &lane)
{
    lane.event = nullptr;
    EITHER(cudaEventCreate(&lane.event), DRIVER(cuEventCreate, &lane.event, CU_EVENT_DEFAULT));
    expect(lane.event, "event");
}

void create_stream(Lane &lane)
{
    lane.stream = nullptr;
    EITHER(cudaStreamCreateWithFlags(&lane.stream, cudaStreamNonBlocking),
           DRIVER(cuStreamCreate, &lane.stream, CU_STREAM_NON_BLOCKING));
    expect(lane.stream, "stream");
}

// The main thread's reference keeps the context alive.
void release_context(Lane &lane)
{
    DRIVER(cuDevicePrimaryCtxRelease, 0);
    lane.retains_context = false;
}

void free_spare(Lane &lane)
{
    EITHER(cudaFree(pointer(lane.spare)), DRIVER(cuMemFree, lane.spare));
    lane.spare = 0;
}

void synchronize_context(Lane &lane)
{
    EITHER(cudaDeviceSynchronize(), DRIVER(cuCtxSynchronize));
}

void synchronize_stream(Lane &lane)
{
    EITHER(cudaStreamSynchronize(lane.stream), DRIVER(cuStreamSynchronize, lane.stream));
}

void synchronize_event(Lane &lane)
{
    EITHER(cudaEventSynchronize(lane.event), DRIVER(cuEventSynchronize, lane.event));
}

// A suspend finishes the queued work, so "not ready" is a wrong answer to these two.
void query_stream(Lane &lane)
{
    EITHER(cudaStreamQuery(lane.stream), DRIVER(cuStreamQuery, lane.stream));
}

void query_event(Lane &lane)
{
    EITHER(cudaEventQuery(lane.event), DRIVER(cuEventQuery, lane.event));
}

void memory_info(Lane &lane)
{
    size_t free = 0, total = 0;
    EITHER(cudaMemGetInfo(&free, &total), DRIVER(cuMemGetInfo, &free, &total));
    expect(total == known.total && free > 0 && free <= total,
           "memory: " + std::to_string(free) + " free of " + std::to_string(total));
}

void device_attribute(Lane &lane)
{
    int processors = 0;
    EITHER(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, 0),
           DRIVER(cuDeviceGetAttribute, &processors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 0));
    expect(processors == known.processors, "number of multiprocessors: " + std::to_string(processors));
}

void device_name(Lane &lane)
{
    cudaDeviceProp device = {};
    EITHER(cudaGetDeviceProperties(&device, 0), DRIVER(cuDeviceGetName, device.name, sizeof device.name, 0));
    expect(std::string(device.name) == known.name, std::string("name: ") + device.name);
}

void get_device(Lane &lane)
{
    int device = -1;
    EITHER(cudaGetDevice(&device), DRIVER(cuCtxGetDevice, &device));
    expect(device == 0, "device: " + std::to_string(device));
}

void set_current(Lane &lane)
{
    EITHER(cudaSetDevice(0), DRIVER(cuCtxSetCurrent, known.context));
}

void total_memory(Lane &lane)
{
    size_t total = 0;
    DRIVER(cuDeviceTotalMem, &total, 0);
    expect(total == known.device_total, "total: " + std::to_string(total));
}

void pointer_attribute(Lane &lane)
{
    cudaPointerAttributes attributes = {};
    EITHER(cudaPointerGetAttributes(&attributes, pointer(lane.data)),
           DRIVER(cuPointerGetAttribute, &attributes.devicePointer, CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
                  lane.data));
    expect(attributes.devicePointer == pointer(lane.data), "device pointer");
}

const std::map<std::string, void (*)(Lane &)> CALLS = {
    {"launch", launch},
    {"memset", set_bytes},
    {"copy", copy},
    {"allocate", allocate},
    {"allocate-host", allocate_host},
    {"create-event", create_event},
    {"create-stream", create_stream},
    {"release-context", release_context},
    {"free", free_spare},
    {"synchronize-context", synchronize_context},
    {"synchronize-stream", synchronize_stream},
    {"synchronize-event", synchronize_event},
    {"query-stream", query_stream},
    {"query-event", query_event},
    {"memory-info", memory_info},
    {"device-attribute", device_attribute},
    {"device-name", device_name},
    {"get-device", get_device},
    {"set-current", set_current},
    {"total-memory", total_memory},
    {"pointer-attribute", pointer_attribute},
};

// Leaves a kernel and an event that nobody has waited for.
void prepare(Lane &lane)
{
    CUcontext context;
    if (!lane.retains_context)
        CHECK(cuDevicePrimaryCtxRetain(&context, 0));
    lane.retains_context = true;
    if (!lane.spare)
        allocate(lane);
    lane.in_data.first++;
    fill_on_stream(lane, lane.data, lane.in_data);
    CHECK(cuEventRecord(lane.event, lane.stream));
}

void set_up(Lane &lane)
{
    if (lane.route == Route::DLSYM || lane.route == Route::PROC_ADDRESS)
        look_up_all(lane);
    set_current(lane);
    create_stream(lane);
    create_event(lane);
    allocate_host(lane);
    CHECK(cuMemAlloc(&lane.data, BYTES));
    CHECK(cuMemAlloc(&lane.scratch, BYTES));
    launch(lane);
    prepare(lane);
}

void expect_on_device(Lane &lane, CUdeviceptr address, Pattern pattern, const char *what)
{
    CHECK(cuMemcpyDtoHAsync(lane.pinned, address, BYTES, lane.stream));
    CHECK(cuEventRecord(lane.event, lane.stream));
    CHECK(cuEventSynchronize(lane.event));
    expect_pinned(lane, pattern, what);
}

void verify(Lane &lane)
{
    expect_on_device(lane, lane.data, lane.in_data, "data");
    expect_on_device(lane, lane.scratch, lane.in_scratch, "result of the last launch or memset");
    if (lane.spare) {
        Pattern pattern = {lane.in_data.first, 3};
        fill_on_stream(lane, lane.spare, pattern);
        expect_on_device(lane, lane.spare, pattern, "result of a new launch");
    }
    prepare(lane);
}

void serve(Lane *lane)
{
    for (;;) {
        pthread_barrier_wait(&barrier);
        try {
            task(*lane);
        } catch (const std::exception &error) {
            lane->error = error.what();
        }
        pthread_barrier_wait(&barrier);
    }
}

void on_every_lane(void (*action)(Lane &))
{
    task = action;
    pthread_barrier_wait(&barrier);
    pthread_barrier_wait(&barrier);
    std::string errors;
    for (Lane &lane : lanes) {
        if (!lane.error.empty())
            errors += std::string(ROUTE_NAMES[static_cast<int>(lane.route)]) + ": " + lane.error + "; ";
        lane.error.clear();
    }
    if (!errors.empty())
        throw std::runtime_error(errors);
}

// With "looked-up", half of the threads use dlsym and half cuGetProcAddress.
void start_lanes(Arguments &arguments)
{
    auto how = next<std::string>(arguments);
    expect(how == "linked" || how == "looked-up" || how == "runtime", "route: " + how);
    size_t free;
    CHECK(cuCtxGetCurrent(&known.context));
    CHECK(cudaGetFuncBySymbol(&known.fill, reinterpret_cast<const void *>(fill)));
    CHECK(cuMemGetInfo(&free, &known.total));
    CHECK(cuDeviceTotalMem(&known.device_total, 0));
    CHECK(cuDeviceGetAttribute(&known.processors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 0));
    CHECK(cuDeviceGetName(known.name, sizeof known.name, 0));
    pthread_barrier_init(&barrier, nullptr, LANES + 1);
    for (unsigned i = 0; i < LANES; i++) {
        Route looked_up = i % 2 ? Route::DLSYM : Route::PROC_ADDRESS;
        lanes[i].route = how == "linked" ? Route::LINKED : how == "runtime" ? Route::RUNTIME : looked_up;
        lanes[i].in_data = {i << 24, 2654435761};
        std::thread(serve, &lanes[i]).detach();
    }
    on_every_lane(set_up);
}

Commands commands = {
    {"lanes", start_lanes},
    {"first-call", [](Arguments &arguments) { on_every_lane(CALLS.at(next<std::string>(arguments))); }},
    {"verify", [](Arguments &) { on_every_lane(verify); }},
};

} // namespace
