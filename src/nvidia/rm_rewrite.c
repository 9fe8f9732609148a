#include "nvidia/rm_rewrite.h"

#include "nvidia/rm_abi.h"
#include "nvidia/rm_ioctl.h"
#include "util/math.h"
#include "util/proc.h"
#include "util/str.h"

static uint32_t rewritten_entry(uint32_t index, uint32_t real, uint64_t total, uint64_t free_bytes,
                                uint64_t held)
{
    switch (index) {
    case NV2080_CTRL_FB_INFO_INDEX_RAM_SIZE:
    case NV2080_CTRL_FB_INFO_INDEX_TOTAL_RAM_SIZE:
    case NV2080_CTRL_FB_INFO_INDEX_USABLE_RAM_SIZE:
    case NV2080_CTRL_FB_INFO_INDEX_HEAP_SIZE:
    case NV2080_CTRL_FB_INFO_INDEX_MAPPABLE_HEAP_SIZE:
    case NV2080_CTRL_FB_INFO_INDEX_PROTECTED_MEM_SIZE_TOTAL_KB:
        return min_u64(real, total / KIB);
    case NV2080_CTRL_FB_INFO_INDEX_HEAP_FREE:
    case NV2080_CTRL_FB_INFO_INDEX_LARGEST_FREE_REGION_SIZE_KB:
    case NV2080_CTRL_FB_INFO_INDEX_PROTECTED_MEM_SIZE_FREE_KB:
        return min_u64(real + held / KIB, min_u64(free_bytes / KIB, UINT32_MAX));
    case NV2080_CTRL_FB_INFO_INDEX_FB_TAX_SIZE_KB: /* callers add it to the total */
        return 0;
    default:
        return real;
    }
}

static void cap_field(unsigned char *body, size_t offset, uint64_t max)
{
    put_u64(body, offset, min_u64(get_u64(body, offset), max));
}

uint64_t rm_rewrite_memory(const struct request *request, uint64_t total, uint64_t free_bytes, uint64_t held)
{
    if (!request->command) {
        cap_field(request->body, NVOS32_total, total);
        put_u64(request->body, NVOS32_free, get_u64(request->body, NVOS32_free) + held);
        cap_field(request->body, NVOS32_free, free_bytes);
        cap_field(request->body, NVOS32_Info_size, free_bytes);
        return get_u64(request->body, NVOS32_free);
    }
    uint32_t count = get_u32(request->params, FB_GET_INFO_fbInfoListSize);
    unsigned char *entries = NULL;
    if (request->command == NV2080_CTRL_CMD_FB_GET_INFO_V2) {
        entries = request->params + FB_GET_INFO_V2_fbInfoList;
        count = min_u64(count, (request->params_size - FB_GET_INFO_V2_fbInfoList) / FB_INFO_SIZEOF);
    } else if (request->params_size == FB_GET_INFO_SIZEOF) {
        entries = get_pointer(request->params, FB_GET_INFO_fbInfoList);
    }
    uint64_t shown_free = 0;
    for (; entries && count > 0; count--, entries += FB_INFO_SIZEOF) {
        uint32_t index = get_u32(entries, FB_INFO_index);
        uint32_t data = rewritten_entry(index, get_u32(entries, FB_INFO_data), total, free_bytes, held);
        put_u32(entries, FB_INFO_data, data);
        if (index == NV2080_CTRL_FB_INFO_INDEX_HEAP_FREE)
            shown_free = data * KIB;
    }
    return shown_free;
}

static const struct listed_process *find(const struct listed_process *processes, size_t count, uint32_t pid)
{
    for (size_t i = 0; i < count; i++)
        if ((uint32_t)processes[i].pid == pid)
            return &processes[i];
    return NULL;
}

/* For a class that we do not track, such as MPS's, keeps those of the driver's PIDs that are in the quota. */
static uint32_t filter_list(const struct request *request, const struct listed_process *processes,
                            size_t count)
{
    unsigned char *params = request->params;
    uint32_t listed = min_u64(get_u32(params, GET_PIDS_pidTblCount), NV2080_CTRL_GPU_GET_PIDS_MAX_COUNT),
             kept = 0;
    if (driver_release(request->fd) < 545 && !process_namespace_is_the_hosts())
        return 0; /* these may be host PIDs, which could equal PIDs of our namespace */
    for (size_t i = 0; i < count; i++)
        for (uint32_t j = kept; j < listed; j++)
            if (get_u32(params, GET_PIDS_pidTbl + 4 * j) == (uint32_t)processes[i].pid) {
                put_u32(params, GET_PIDS_pidTbl + 4 * j, get_u32(params, GET_PIDS_pidTbl + 4 * kept));
                put_u32(params, GET_PIDS_pidTbl + 4 * kept++, processes[i].pid);
                break;
            }
    return kept;
}

static void rewrite_pids(const struct request *request, const struct listed_process *processes, size_t count)
{
    unsigned char *params = request->params;
    uint32_t class_id = get_u32(params, GET_PIDS_idType) == NV2080_CTRL_GPU_GET_PIDS_ID_TYPE_CLASS
                            ? get_u32(params, GET_PIDS_id)
                            : 0,
             listed = 0;
    bool any = class_id == NV20_SUBDEVICE_0, compute = class_is_in_family(class_id, CLASS_FAMILY_COMPUTE),
         graphics = class_is_in_family(class_id, CLASS_FAMILY_3D);
    if (!any && !compute && !graphics)
        listed = filter_list(request, processes, count);
    for (size_t i = 0; i < count && listed < NV2080_CTRL_GPU_GET_PIDS_MAX_COUNT; i++)
        if (any || (compute && processes[i].computes) || (graphics && processes[i].draws))
            put_u32(params, GET_PIDS_pidTbl + 4 * listed++, processes[i].pid);
    put_u32(params, GET_PIDS_pidTblCount, listed);
    memset(params + GET_PIDS_pidTbl + 4 * listed, 0, 4 * (NV2080_CTRL_GPU_GET_PIDS_MAX_COUNT - listed));
}

static void rewrite_pid_info(const struct request *request, const struct listed_process *processes,
                             size_t count)
{
    uint32_t asked = min_u64(get_u32(request->params, GET_PID_INFO_pidInfoListCount),
                             NV2080_CTRL_GPU_GET_PID_INFO_MAX_COUNT);
    for (uint32_t i = 0; i < asked; i++) {
        unsigned char *entry = request->params + GET_PID_INFO_pidInfoList + i * PID_INFO_SIZEOF;
        const struct listed_process *process = find(processes, count, get_u32(entry, PID_INFO_pid));
        memset(entry + PID_INFO_memPrivate, 0, PID_INFO_smcSubscription - PID_INFO_memPrivate);
        put_u64(entry, PID_INFO_memPrivate, process ? process->bytes : 0);
        if (process)
            put_u32(entry, PID_INFO_result, NV_OK);
    }
}

static const struct sample_layout {
    uint32_t size, samples, sample_size, engines, engine_size;
} sample_layouts[] = {
    {55888, 72, 776, 6, 128}, {50704, 72, 704, 6, 116}, {34000, 72, 472, 4, 116}, {47216, 100, 472, 4, 116}};

/* Writes what the driver does for an idle engine: no load, its scale unchanged, and no process. */
static void blank_engine(unsigned char *engine, size_t size)
{
    put_u32(engine, ENGINE_UTIL_util, 0);
    put_u64(engine, ENGINE_UTIL_procId, UINT64_MAX);
    memset(engine + ENGINE_UTIL_subProcessName, 0, size - ENGINE_UTIL_subProcessName);
}

static void rewrite_samples(const struct request *request, const struct sample_layout *layout,
                            const struct listed_process *processes, size_t count)
{
    /* Older releases give host PIDs, and newer ones mark those that they could not translate. */
    bool on_host = process_namespace_is_the_hosts(), marks = layout->engine_size > ENGINE_UTIL_pOsPidInfo;
    for (uint32_t i = 0; i < layout->samples * layout->engines; i++) {
        unsigned char *engine = request->params + UTIL_SAMPLES_samples +
                                i / layout->engines * layout->sample_size + UTIL_SAMPLE_fb +
                                i % layout->engines * layout->engine_size;
        bool is_local = on_host || (marks && !get_u64(engine, ENGINE_UTIL_pOsPidInfo));
        uint32_t pid = get_u32(engine, ENGINE_UTIL_procId);
        if (pid && (!is_local || !find(processes, count, pid)))
            blank_engine(engine, layout->engine_size);
    }
}

void rm_rewrite_processes(const struct request *request, const struct listed_process *processes, size_t count)
{
    if (request->kind == REQUEST_PROCESS_LIST && request->params_size == GET_PIDS_SIZEOF)
        rewrite_pids(request, processes, count);
    if (request->kind == REQUEST_PROCESS_MEMORY && request->params_size == GET_PID_INFO_SIZEOF)
        rewrite_pid_info(request, processes, count);
    for (size_t i = 0; request->kind == REQUEST_PROCESS_SAMPLES && i < COUNT_OF(sample_layouts); i++)
        if (request->params_size == sample_layouts[i].size)
            rewrite_samples(request, &sample_layouts[i], processes, count);
}
