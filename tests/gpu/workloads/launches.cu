// Launches kernels in every form, for the tests of the compute share. Each kernel folds a number into a
// tally that the host works out too, so a launch that is lost, repeated or out of order shows.
#include "workload.cuh"

#include <algorithm>
#include <chrono>
#include <future>
#include <thread>
#include <vector>

using namespace std::chrono_literals;

constexpr unsigned STEPS = 300000; // about a millisecond
constexpr double LEAD_IN = 0.5;    // uses up the credit that idle time has earned
constexpr double WINDOW = 1.0;

struct Tally {
    uint64_t value, nanoseconds;
    unsigned sink;
};

static __device__ uint64_t gpu_clock()
{
    uint64_t nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds)::"memory");
    return nanoseconds;
}

static __global__ void work(Tally *tally, unsigned number)
{
    uint64_t start = gpu_clock();
    unsigned x = number;
    for (unsigned i = 0; i < STEPS; i++)
        asm volatile("mad.lo.u32 %0, %0, %0, 12345;" : "+r"(x));
    tally->sink = x;
    tally->value = tally->value * 31 + number;
    tally->nanoseconds = gpu_clock() - start;
}

static double now()
{
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// A stream and a tally in the context that is current when it is made. It is never freed, so that tests
// can end its context under it.
struct Launcher {
    CUcontext context;
    cudaStream_t stream;
    CUfunction function;
    cudaGraphExec_t graph = nullptr;
    Tally *tally;
    uint64_t expected = 0;
    unsigned number = 1;
    void *parameters[2];

    explicit Launcher(unsigned stream_flags = cudaStreamNonBlocking)
    {
        CHECK(cudaStreamCreateWithFlags(&stream, stream_flags));
        CHECK(cuCtxGetCurrent(&context));
        CHECK(cudaGetFuncBySymbol(&function, reinterpret_cast<void *>(work)));
        CHECK(cudaMalloc(&tally, sizeof *tally));
        CHECK(cudaMemset(tally, 0, sizeof *tally));
        CHECK(cudaDeviceSynchronize());
    }

    // Call once for each kernel that will run.
    void **count_launch()
    {
        expected = expected * 31 + number;
        parameters[0] = &tally;
        parameters[1] = &number;
        return parameters;
    }

    void launch_on(cudaStream_t chosen)
    {
        number++;
        count_launch();
        work<<<1, 1, 0, chosen>>>(tally, number);
        CHECK(cudaGetLastError());
    }

    cudaGraphExec_t count_graph_launch()
    {
        void **kernel_parameters = count_launch();
        if (graph)
            return graph;
        cudaKernelNodeParams kernel = {reinterpret_cast<void *>(work), 1, 1, 0, kernel_parameters, nullptr};
        cudaGraph_t source;
        cudaGraphNode_t node;
        CHECK(cudaGraphCreate(&source, 0));
        CHECK(cudaGraphAddKernelNode(&node, source, nullptr, 0, &kernel));
        CHECK(cudaGraphInstantiateWithFlags(&graph, source, 0));
        return graph;
    }

    Tally verify()
    {
        Tally seen;
        CHECK(cuCtxSetCurrent(context));
        CHECK(cudaDeviceSynchronize());
        CHECK(cudaMemcpy(&seen, tally, sizeof seen, cudaMemcpyDeviceToHost));
        if (seen.value != expected)
            throw std::runtime_error("the kernels' result differs from the host's");
        return seen;
    }
};

// The shortest of a few runs, since a neighbour can only make one longer.
static double kernel_seconds()
{
    Launcher launcher;
    uint64_t least = UINT64_MAX;
    for (int i = 0; i < 8; i++) {
        launcher.launch_on(launcher.stream);
        least = std::min(least, launcher.verify().nanoseconds);
    }
    return least * 1e-9;
}

template <typename Function> static Function *per_thread(const char *name)
{
    void *found = nullptr;
    CHECK(cuGetProcAddress(name, &found, 12000, CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM, nullptr));
    if (!found)
        throw std::runtime_error(std::string("cuGetProcAddress does not know ") + name);
    return reinterpret_cast<Function *>(found);
}

// The linked call on the launcher's stream, or its per-thread twin on the default stream.
#define ENTRY(name) (PER_THREAD ? per_thread<decltype(name)>(#name) : name)
#define STREAM (PER_THREAD ? nullptr : launcher.stream)

template <bool PER_THREAD> static void driver_plain(Launcher &launcher)
{
    CHECK(ENTRY(cuLaunchKernel)(launcher.function, 1, 1, 1, 1, 1, 1, 0, STREAM, launcher.count_launch(),
                                nullptr));
}

template <bool PER_THREAD> static void driver_ex(Launcher &launcher)
{
    CUlaunchConfig config = {1, 1, 1, 1, 1, 1, 0, STREAM, nullptr, 0};
    CHECK(ENTRY(cuLaunchKernelEx)(&config, launcher.function, launcher.count_launch(), nullptr));
}

template <bool PER_THREAD> static void driver_cooperative(Launcher &launcher)
{
    CHECK(ENTRY(cuLaunchCooperativeKernel)(launcher.function, 1, 1, 1, 1, 1, 1, 0, STREAM,
                                           launcher.count_launch()));
}

template <bool PER_THREAD> static void driver_graph(Launcher &launcher)
{
    CHECK(ENTRY(cuGraphLaunch)(launcher.count_graph_launch(), STREAM));
}

static void runtime_plain(Launcher &launcher)
{
    launcher.launch_on(launcher.stream);
}

static void runtime_ex(Launcher &launcher)
{
    cudaLaunchConfig_t config = {1, 1, 0, launcher.stream, nullptr, 0};
    CHECK(cudaLaunchKernelExC(&config, reinterpret_cast<void *>(work), launcher.count_launch()));
}

static void runtime_cooperative(Launcher &launcher)
{
    CHECK(cudaLaunchCooperativeKernel(reinterpret_cast<void *>(work), 1, 1, launcher.count_launch(), 0,
                                      launcher.stream));
}

static void runtime_graph(Launcher &launcher)
{
    CHECK(cudaGraphLaunch(launcher.count_graph_launch(), launcher.stream));
}

static void default_stream(Launcher &launcher)
{
    launcher.launch_on(nullptr);
}

struct Form {
    void (*launch)(Launcher &);
    int streams = 1, threads = 1;
    bool second_context = false;
};

static const std::map<std::string, Form> forms = {
    {"runtime-plain", Form{runtime_plain}},
    {"runtime-ex", Form{runtime_ex}},
    {"runtime-cooperative", Form{runtime_cooperative}},
    {"runtime-graph", Form{runtime_graph}},
    {"driver-plain", Form{driver_plain<false>}},
    {"driver-ex", Form{driver_ex<false>}},
    {"driver-cooperative", Form{driver_cooperative<false>}},
    {"driver-graph", Form{driver_graph<false>}},
    {"per-thread-plain", Form{driver_plain<true>}},
    {"per-thread-ex", Form{driver_ex<true>}},
    {"per-thread-cooperative", Form{driver_cooperative<true>}},
    {"per-thread-graph", Form{driver_graph<true>}},
    {"default-stream", Form{default_stream}},
    {"streams", Form{runtime_plain, 8}},
    {"threads", Form{runtime_plain, 1, 2}},
    {"contexts", Form{runtime_plain, 1, 1, true}},
};

// Returns how many kernels ended inside the window.
static int launch_through_window(const Form &form, std::vector<Launcher> launchers, double opens)
{
    int ended = 0;
    for (size_t turn = 0; now() < opens + WINDOW; turn++) {
        Launcher &launcher = launchers[turn % launchers.size()];
        CHECK(cuCtxSetCurrent(launcher.context));
        form.launch(launcher);
        CHECK(cuCtxSynchronize());
        ended += now() > opens;
    }
    for (Launcher &launcher : launchers)
        launcher.verify();
    return ended;
}

// saturate FORM: launches as fast as it may, and answers with the part of the time that kernels ran.
static void saturate(Arguments &arguments)
{
    static const double seconds_each = kernel_seconds();
    const Form &form = forms.at(next<std::string>(arguments));
    std::vector<std::vector<Launcher>> launchers(form.threads);
    for (auto &of_thread : launchers)
        of_thread.resize(form.streams);
    if (form.second_context) {
        create_context();
        launchers[0].emplace_back();
        use_primary_context();
    }
    double opens = now() + LEAD_IN;
    std::vector<std::future<int>> threads;
    for (auto &of_thread : launchers)
        threads.push_back(std::async(std::launch::async, launch_through_window, form, of_thread, opens));
    int ended = 0;
    for (auto &thread : threads)
        ended += thread.get();
    answer("kernels", ended);
    answer("kernel_seconds", seconds_each);
    answer("percent", 100 * ended * seconds_each / WINDOW);
}

// Real work is in flight all through the capture, and its pauses give the pacing thread time to act.
static void capture_and_replay(Launcher &launcher, Launcher &side, cudaStream_t fork,
                               cudaStreamCaptureMode mode)
{
    constexpr size_t KERNELS = 3;
    cudaEvent_t event;
    CHECK(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    launcher.launch_on(launcher.stream);
    CHECK(cudaStreamBeginCapture(launcher.stream, mode));
    cudaStream_t previous = launcher.stream;
    for (cudaStream_t stream : {launcher.stream, fork, launcher.stream}) {
        if (stream != previous) {
            CHECK(cudaEventRecord(event, previous));
            CHECK(cudaStreamWaitEvent(stream, event, 0));
        }
        launcher.launch_on(stream);
        side.launch_on(side.stream);
        previous = stream;
        std::this_thread::sleep_for(3ms);
    }
    cudaGraph_t graph;
    CHECK(cudaStreamEndCapture(launcher.stream, &graph));
    size_t nodes = 0;
    CHECK(cudaGraphGetNodes(graph, nullptr, &nodes));
    if (nodes != KERNELS)
        throw std::runtime_error("the graph has " + std::to_string(nodes) + " nodes for 3 kernels");
    cudaGraphExec_t executable;
    CHECK(cudaGraphInstantiateWithFlags(&executable, graph, 0));
    CHECK(cudaGraphLaunch(executable, launcher.stream));
    CHECK(cudaStreamSynchronize(launcher.stream));
    CHECK(cudaGraphExecDestroy(executable));
    CHECK(cudaGraphDestroy(graph));
    CHECK(cudaEventDestroy(event));
}

// capture global|thread-local|relaxed
static void capture(Arguments &arguments)
{
    static const std::map<std::string, cudaStreamCaptureMode> modes = {
        {"global", cudaStreamCaptureModeGlobal},
        {"thread-local", cudaStreamCaptureModeThreadLocal},
        {"relaxed", cudaStreamCaptureModeRelaxed}};
    cudaStreamCaptureMode mode = modes.at(next<std::string>(arguments));
    // Any use of the legacy default stream breaks the capture of a blocking stream.
    Launcher blocking(cudaStreamDefault), on_thread_stream, fork, side, of_other_thread;
    on_thread_stream.stream = cudaStreamPerThread;
    double end = now() + LEAD_IN + WINDOW;
    auto other_thread = std::async(std::launch::async, [&] {
        CHECK(cuCtxSetCurrent(of_other_thread.context));
        for (; now() < end; std::this_thread::sleep_for(30ms))
            of_other_thread.launch_on(of_other_thread.stream);
    });
    int graphs = 0;
    for (; graphs < 4 || now() < end; graphs++)
        capture_and_replay(graphs % 2 ? on_thread_stream : blocking, side, fork.stream, mode);
    other_thread.get();
    for (Launcher *launcher : {&blocking, &on_thread_stream, &side, &of_other_thread})
        launcher->verify();
    answer("graphs", graphs);
}

static void leave_work_in_flight()
{
    Launcher launcher;
    for (int i = 0; i < 15; i++)
        launcher.launch_on(launcher.stream);
}

static void destroy_streams(Arguments &)
{
    Launcher launcher;
    for (double end = now() + WINDOW; now() < end; launcher.verify()) {
        cudaStream_t stream;
        CHECK(cudaStreamCreate(&stream));
        for (int i = 0; i < 3; i++)
            launcher.launch_on(stream);
        CHECK(cudaStreamDestroy(stream));
    }
}

static void destroy_contexts(Arguments &)
{
    for (int i = 0; i < 3; i++) {
        CUcontext context = create_context();
        leave_work_in_flight();
        CHECK(cuCtxDestroy(context));
    }
    use_primary_context();
}

// Leaves the process without a context.
static void reset_device(Arguments &)
{
    for (int i = 0; i < 3; i++) {
        CHECK(cudaSetDevice(0));
        CHECK(cudaFree(nullptr));
        leave_work_in_flight();
        CHECK(cudaDeviceReset());
    }
}

// Keeps the GPU busy until the program ends.
static void stay_busy(Arguments &)
{
    Launcher first;
    first.launch_on(first.stream);
    first.verify();
    std::thread([launcher = first]() mutable {
        CHECK(cuCtxSetCurrent(launcher.context));
        for (;;) {
            launcher.launch_on(launcher.stream);
            CHECK(cudaStreamSynchronize(launcher.stream));
        }
    }).detach();
}

static Commands commands = {
    {"saturate", saturate},
    {"capture", capture},
    {"destroy-streams", destroy_streams},
    {"destroy-contexts", destroy_contexts},
    {"reset-device", reset_device},
    {"stay-busy", stay_busy},
};
