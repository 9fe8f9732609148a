// The command loop of cuda_workload, and the helpers that its parts share.
#include "workload.cuh"

#include <iostream>
#include <sstream>
#include <unistd.h>

static std::string fields;
static CUcontext primary;

static std::map<std::string, Command> &table()
{
    static std::map<std::string, Command> commands;
    return commands;
}

Commands::Commands(std::initializer_list<std::pair<const std::string, Command>> commands)
{
    table().insert(commands);
}

void answer(const char *key, double value)
{
    char text[96];
    snprintf(text, sizeof text, ", \"%s\": %.17g", key, value);
    fields += text;
}

void answer(const char *key, const std::string &value)
{
    fields += std::string(", \"") + key + "\": \"";
    for (char c : value)
        fields += c == '"' || c == '\\' || c < ' ' ? '\'' : c;
    fields += '"';
}

void check(CUresult result, const char *call)
{
    if (result == CUDA_SUCCESS)
        return;
    const char *name = nullptr;
    cuGetErrorName(result, &name);
    throw std::runtime_error((name ? name : std::to_string(result)) + " from " + call);
}

void check(cudaError_t result, const char *call)
{
    if (result == cudaSuccess)
        return;
    cudaGetLastError(); // or the next launch would be blamed for it
    throw std::runtime_error(std::string(cudaGetErrorName(result)) + " from " + call);
}

CUcontext create_context()
{
    CUcontext context;
#if CUDA_VERSION >= 13000
    CHECK(cuCtxCreate(&context, nullptr, 0, 0));
#else
    CHECK(cuCtxCreate(&context, 0, 0));
#endif
    return context;
}

void use_primary_context()
{
    CHECK(cuCtxSetCurrent(primary));
}

CUmemGenericAllocationHandle vmm_create(size_t bytes, bool exportable)
{
    CUmemAllocationProp properties = {};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    if (exportable)
        properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    CUmemGenericAllocationHandle handle;
    CHECK(cuMemCreate(&handle, bytes, &properties, 0));
    return handle;
}

CUdeviceptr vmm_reserve(size_t bytes)
{
    CUdeviceptr address;
    CHECK(cuMemAddressReserve(&address, bytes, 0, 0, 0));
    return address;
}

void vmm_map(CUdeviceptr address, size_t bytes, CUmemGenericAllocationHandle handle)
{
    CUmemAccessDesc access = {};
    access.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    access.flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    CHECK(cuMemMap(address, bytes, 0, handle, 0));
    CHECK(cuMemSetAccess(address, bytes, &access, 1));
}

static void init(Arguments &)
{
    CHECK(cuInit(0));
    CHECK(cuDevicePrimaryCtxRetain(&primary, 0));
    use_primary_context();
}

static void memory(Arguments &)
{
    size_t free, total, device_total;
    CHECK(cuMemGetInfo(&free, &total));
    CHECK(cuDeviceTotalMem(&device_total, 0));
    answer("free", free);
    answer("total", total);
    answer("device_total", device_total);
}

static Commands commands = {{"init", init}, {"memory", memory}};

static void obey(const std::string &line)
{
    std::istringstream arguments(line);
    try {
        auto command = table().find(next<std::string>(arguments));
        if (command == table().end())
            throw std::runtime_error("unknown command: " + line);
        command->second(arguments);
    } catch (const std::exception &error) {
        answer("error", error.what());
    }
}

static void send_answer()
{
    std::cout << "@{\"pid\": " << getpid() << fields << "}" << std::endl;
    fields.clear();
}

int main()
{
    send_answer();
    for (std::string line; std::getline(std::cin, line); send_answer()) {
        if (line == "return")
            return 0; // through the runtime's exit handlers
        obey(line);
    }
    _exit(0); // a background thread may still be launching
}
