#include "nvidia/nvml.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "util/file.h"
#include "util/str.h"

enum {
    NVML_SUCCESS = 0,
    NVML_ERROR_NOT_SUPPORTED = 3,
    NVML_ERROR_FUNCTION_NOT_FOUND = 13,
};

typedef struct {
    char bus_id_legacy[16];
    unsigned domain, bus, device, device_id, subsystem_id;
    char bus_id[32];
} nvmlPciInfo_t;

typedef struct {
    unsigned version;
    unsigned long long total, reserved, free_bytes, used;
} nvmlMemory_v2_t;

typedef struct {
    unsigned gpu, memory;
} nvmlUtilization_t;

typedef struct {
    unsigned pid;
    unsigned long long bytes;
    unsigned gpu_instance, compute_instance;
} nvmlProcessInfo_v2_t;

#define NVML_FUNCTIONS(F)                                                                    \
    F(nvmlInit_v2, (void))                                                                   \
    F(nvmlSystemGetDriverVersion, (char *, unsigned))                                        \
    F(nvmlDeviceGetCount_v2, (unsigned *))                                                   \
    F(nvmlDeviceGetHandleByIndex_v2, (unsigned, void **))                                    \
    F(nvmlDeviceGetUUID, (void *, char *, unsigned))                                         \
    F(nvmlDeviceGetName, (void *, char *, unsigned))                                         \
    F(nvmlDeviceGetMinorNumber, (void *, int *))                                             \
    F(nvmlDeviceGetPciInfo_v3, (void *, nvmlPciInfo_t *))                                    \
    F(nvmlDeviceGetMemoryInfo_v2, (void *, nvmlMemory_v2_t *))                               \
    F(nvmlDeviceGetUtilizationRates, (void *, nvmlUtilization_t *))                          \
    F(nvmlDeviceGetMaxMigDeviceCount, (void *, unsigned *))                                  \
    F(nvmlDeviceGetMigDeviceHandleByIndex, (void *, unsigned, void **))                      \
    F(nvmlDeviceGetGpuInstanceId, (void *, unsigned *))                                      \
    F(nvmlDeviceGetComputeRunningProcesses_v2, (void *, unsigned *, nvmlProcessInfo_v2_t *)) \
    F(nvmlDeviceGetGraphicsRunningProcesses_v2, (void *, unsigned *, nvmlProcessInfo_v2_t *))

static struct {
#define F(name, parameters) int(*name) parameters; // NOLINT(bugprone-macro-parentheses)
    NVML_FUNCTIONS(F)
#undef F
    const char *(*nvmlErrorString)(int);
} nvml;

static int missing_function(void)
{
    return NVML_ERROR_FUNCTION_NOT_FOUND;
}

static void *symbol_or_stub(void *library, const char *name)
{
    void *symbol = dlsym(library, name);
    return symbol ? symbol : (void *)missing_function;
}

static bool load(struct error *error)
{
    void *library = dlopen("libnvidia-ml.so.1", RTLD_LAZY);
    if (!library)
        return fail(error, "no NVIDIA driver was found (%s)", dlerror());
#define F(name, parameters) nvml.name = symbol_or_stub(library, #name);
    NVML_FUNCTIONS(F)
#undef F
    nvml.nvmlErrorString = dlsym(library, "nvmlErrorString");
    return true;
}

static bool parse_available_memory(char *line, void *bytes)
{
    bool matches = str_starts_with(line, "MemAvailable:");
    if (matches)
        *(uint64_t *)bytes = strtoull(strchr(line, ':') + 1, NULL, 10) << 10;
    return matches;
}

static void describe(struct nvml_gpu *gpu)
{
    nvmlMemory_v2_t memory = {.version = sizeof memory | 2 << 24};
    nvml.nvmlDeviceGetUUID(gpu->handle, gpu->uuid, sizeof gpu->uuid);
    nvml.nvmlDeviceGetName(gpu->handle, gpu->name, sizeof gpu->name);
    int result = nvml.nvmlDeviceGetMemoryInfo_v2(gpu->handle, &memory);
    if ((gpu->is_unified = result == NVML_ERROR_NOT_SUPPORTED)) {
        gpu->id.size = unified_gpu_size();
        file_find_line("/proc/meminfo", parse_available_memory, &gpu->free_bytes);
    }
    if (result == NVML_SUCCESS) {
        gpu->id.size = memory.total - memory.reserved;
        gpu->free_bytes = memory.free_bytes;
    }
}

static void add_instances(struct nvml_gpu_list *list, const struct nvml_gpu *parent)
{
    unsigned max = 0, instance;
    nvml.nvmlDeviceGetMaxMigDeviceCount(parent->handle, &max);
    for (unsigned i = 0; i < max && list->count < NVML_GPUS_MAX; i++) {
        struct nvml_gpu gpu = *parent;
        if (nvml.nvmlDeviceGetMigDeviceHandleByIndex(parent->handle, i, &gpu.handle) != NVML_SUCCESS ||
            nvml.nvmlDeviceGetGpuInstanceId(gpu.handle, &instance) != NVML_SUCCESS)
            continue;
        gpu.id.instance = instance + 1;
        describe(&gpu);
        list->items[list->count++] = gpu;
    }
}

static void add_gpu(struct nvml_gpu_list *list, unsigned index)
{
    struct nvml_gpu *gpu = &list->items[list->count];
    nvmlPciInfo_t pci = {0};
    *gpu = (struct nvml_gpu){.id.index = (int32_t)index, .minor = -1};
    if (nvml.nvmlDeviceGetHandleByIndex_v2(index, &gpu->handle) != NVML_SUCCESS)
        return;
    describe(gpu);
    uuid_parse(gpu->uuid, gpu->id.uuid);
    nvml.nvmlDeviceGetMinorNumber(gpu->handle, &gpu->minor);
    nvml.nvmlDeviceGetPciInfo_v3(gpu->handle, &pci);
    str_copy(gpu->pci, sizeof gpu->pci, pci.bus_id);
    list->count++;
    add_instances(list, gpu);
}

bool nvml_list_gpus(struct nvml_gpu_list *list, struct error *error)
{
    static bool has_started;
    list->count = 0;
    if (!nvml.nvmlInit_v2 && !load(error))
        return false;
    unsigned count = 0;
    int status = has_started ? NVML_SUCCESS : nvml.nvmlInit_v2();
    has_started = status == NVML_SUCCESS;
    if (has_started)
        status = nvml.nvmlDeviceGetCount_v2(&count);
    if (status != NVML_SUCCESS)
        return fail(error, "NVML cannot list the GPUs: %s",
                    nvml.nvmlErrorString ? nvml.nvmlErrorString(status) : "unknown error");
    for (unsigned index = 0; index < count && list->count < NVML_GPUS_MAX; index++)
        add_gpu(list, index);
    return true;
}

const struct nvml_gpu *nvml_find_gpu(const struct nvml_gpu_list *list, const uint8_t uuid[16])
{
    uint8_t listed[16];
    for (const struct nvml_gpu *gpu = list->items; gpu < list->items + list->count; gpu++)
        if (uuid_parse(gpu->uuid + strlen("GPU-"), listed) && memcmp(uuid, listed, sizeof listed) == 0)
            return gpu;
    return NULL;
}

bool nvml_driver_version(char *version, unsigned size)
{
    return nvml.nvmlSystemGetDriverVersion(version, size) == NVML_SUCCESS;
}

uint64_t nvml_free_bytes(const struct nvml_gpu *gpu)
{
    nvmlMemory_v2_t memory = {.version = sizeof memory | 2 << 24};
    int result = nvml.nvmlDeviceGetMemoryInfo_v2(gpu->handle, &memory);
    return result == NVML_SUCCESS ? memory.free_bytes : result == NVML_ERROR_NOT_SUPPORTED ? gpu->id.size : 0;
}

int nvml_utilization(const struct nvml_gpu *gpu)
{
    nvmlUtilization_t rates;
    return nvml.nvmlDeviceGetUtilizationRates(gpu->handle, &rates) == NVML_SUCCESS ? (int)rates.gpu : -1;
}

/* The _v2 calls give the same layout in every driver. The _v3 calls have larger entries in 535.43 to 535.86,
 * and are missing from 535.98. */
bool nvml_list_processes(const struct nvml_gpu *gpu, struct nvml_process processes[NVML_PROCESSES_MAX],
                         size_t *process_count)
{
    int (*const lists[])(void *, unsigned *, nvmlProcessInfo_v2_t *) = {
        nvml.nvmlDeviceGetComputeRunningProcesses_v2, nvml.nvmlDeviceGetGraphicsRunningProcesses_v2};
    nvmlProcessInfo_v2_t listed[NVML_PROCESSES_MAX / COUNT_OF(lists)];
    size_t total = 0;
    bool is_listed = false;
    for (size_t list = 0; list < COUNT_OF(lists); list++) {
        unsigned count = COUNT_OF(listed);
        if (lists[list](gpu->handle, &count, listed) != NVML_SUCCESS)
            continue;
        is_listed |= list == 0;
        for (size_t i = 0; i < count && i < COUNT_OF(listed); i++) {
            size_t seen = 0;
            while (seen < total && processes[seen].pid != (int32_t)listed[i].pid)
                seen++;
            if (listed[i].bytes && seen == total)
                processes[total++] = (struct nvml_process){(int32_t)listed[i].pid, listed[i].bytes};
        }
    }
    *process_count = total;
    return is_listed;
}
