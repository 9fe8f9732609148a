#include "nvidia/rm_rewrite.h"

#include "nvidia/rm_abi.h"
#include "nvidia/rm_ioctl.h"
#include "util/math.h"
#include "util/proc.h"
#include "util/str.h"

enum {
    PIDS_SIZE = 3812,
    PIDS_BY_CLASS = 0,
    PIDS_ANY_USER = 0x2080,
    PIDS_COUNT = 8,
    PIDS_LIST = 12,
    PIDS_MOST = 950,

    PID_INFO_SIZE = 14408,
    PID_INFO_ENTRIES = 8,
    PID_INFO_ENTRY_SIZE = 72,
    PID_INFO_MOST = 200,
    PID_INFO_RESULT = 8,
    PID_INFO_BYTES = 16, /* six figures; the first is private memory */

    SAMPLES_START = 16,
    SAMPLE_ENGINES = 8,
    ENGINE_PID = 8,
    ENGINE_UNTRANSLATED = 120,
};

static uint32_t rewritten_entry(uint32_t index, uint32_t real, uint64_t total, uint64_t free_bytes)
{
    switch (index) {
    case MEMORY_RAM:
    case MEMORY_TOTAL_RAM:
    case MEMORY_USABLE_RAM:
    case MEMORY_HEAP:
    case MEMORY_MAPPABLE_HEAP:
    case MEMORY_PROTECTED_TOTAL:
        return min_u64(real, total / KIB);
    case MEMORY_FREE:
    case MEMORY_LARGEST_FREE:
    case MEMORY_PROTECTED_FREE:
        return min_u64(real, free_bytes / KIB);
    case MEMORY_VGPU_TAX: /* callers add it to the total */
        return 0;
    default:
        return real;
    }
}

static void lower(unsigned char *body, size_t offset, uint64_t most)
{
    put_u64(body, offset, min_u64(get_u64(body, offset), most));
}

void rm_rewrite_memory(const struct request *request, uint64_t total, uint64_t free_bytes)
{
    if (!request->command) {
        lower(request->body, HEAP_TOTAL, total);
        lower(request->body, HEAP_FREE, free_bytes);
        lower(request->body, HEAP_LARGEST_FREE, free_bytes);
        return;
    }
    uint32_t count = get_u32(request->params, 0);
    unsigned char *entries = NULL;
    if (request->command == CONTROL_MEMORY_INFO_INLINE) {
        entries = request->params + 4;
        count = min_u64(count, (request->params_size - 4) / 8);
    } else if (request->params_size == 16) {
        entries = get_pointer(request->params, 8);
    }
    for (; entries && count > 0; count--, entries += 8)
        put_u32(entries, 4, rewritten_entry(get_u32(entries, 0), get_u32(entries, 4), total, free_bytes));
}

static const struct listed_process *find(const struct listed_process *processes, size_t count, uint32_t pid)
{
    for (size_t i = 0; i < count; i++)
        if ((uint32_t)processes[i].pid == pid)
            return &processes[i];
    return NULL;
}

/* For classes that we do not follow, such as MPS's, the driver's list stands, less the neighbours. */
static uint32_t filter_list(const struct request *request, const struct listed_process *processes,
                            size_t count)
{
    unsigned char *params = request->params;
    uint32_t listed = min_u64(get_u32(params, PIDS_COUNT), PIDS_MOST), kept = 0;
    if (driver_release(request->fd) < 545 && !process_namespace_is_the_hosts())
        return 0; /* these may be host PIDs, which could pass for ours */
    for (size_t i = 0; i < count; i++)
        for (uint32_t j = kept; j < listed; j++)
            if (get_u32(params, PIDS_LIST + 4 * j) == (uint32_t)processes[i].pid) {
                put_u32(params, PIDS_LIST + 4 * j, get_u32(params, PIDS_LIST + 4 * kept));
                put_u32(params, PIDS_LIST + 4 * kept++, processes[i].pid);
                break;
            }
    return kept;
}

static void answer_list(const struct request *request, const struct listed_process *processes, size_t count)
{
    unsigned char *params = request->params;
    uint32_t class_id = get_u32(params, 0) == PIDS_BY_CLASS ? get_u32(params, 4) : 0, listed = 0;
    bool any = class_id == PIDS_ANY_USER, compute = is_engine_class(class_id, COMPUTE_CLASS_ENDING),
         graphics = is_engine_class(class_id, GRAPHICS_CLASS_ENDING);
    if (!any && !compute && !graphics)
        listed = filter_list(request, processes, count);
    for (size_t i = 0; i < count && listed < PIDS_MOST; i++)
        if (any || (compute && processes[i].computes) || (graphics && processes[i].draws))
            put_u32(params, PIDS_LIST + 4 * listed++, processes[i].pid);
    put_u32(params, PIDS_COUNT, listed);
    memset(params + PIDS_LIST + 4 * listed, 0, 4 * (PIDS_MOST - listed));
}

static void answer_bytes(const struct request *request, const struct listed_process *processes, size_t count)
{
    uint32_t asked = min_u64(get_u32(request->params, 0), PID_INFO_MOST);
    for (uint32_t i = 0; i < asked; i++) {
        unsigned char *entry = request->params + PID_INFO_ENTRIES + i * PID_INFO_ENTRY_SIZE;
        const struct listed_process *process = find(processes, count, get_u32(entry, 0));
        memset(entry + PID_INFO_BYTES, 0, 6 * sizeof(uint64_t));
        put_u64(entry, PID_INFO_BYTES, process ? process->bytes : 0);
        if (process)
            put_u32(entry, PID_INFO_RESULT, STATUS_OK);
    }
}

static const struct sample_form {
    uint32_t size, samples, sample_size, engines, engine_size;
} sample_forms[] = {
    {55888, 72, 776, 6, 128}, {50704, 72, 704, 6, 116}, {34000, 72, 472, 4, 116}, {47216, 100, 472, 4, 116}};

/* As the driver writes an idle engine: no load, its scale unchanged, and no process. */
static void blank_engine(unsigned char *engine, size_t size)
{
    put_u32(engine, 0, 0);
    put_u64(engine, ENGINE_PID, UINT64_MAX);
    memset(engine + ENGINE_PID + 8, 0, size - ENGINE_PID - 8);
}

static void answer_samples(const struct request *request, const struct sample_form *form,
                           const struct listed_process *processes, size_t count)
{
    /* Older releases give host PIDs, and newer ones mark those that they could not translate. */
    bool on_host = process_namespace_is_the_hosts(), marks = form->engine_size > ENGINE_UNTRANSLATED;
    for (uint32_t i = 0; i < form->samples * form->engines; i++) {
        unsigned char *engine = request->params + SAMPLES_START + i / form->engines * form->sample_size +
                                SAMPLE_ENGINES + i % form->engines * form->engine_size;
        bool is_local = on_host || (marks && !get_u64(engine, ENGINE_UNTRANSLATED));
        uint32_t pid = get_u32(engine, ENGINE_PID);
        if (pid && (!is_local || !find(processes, count, pid)))
            blank_engine(engine, form->engine_size);
    }
}

void rm_rewrite_processes(const struct request *request, const struct listed_process *processes, size_t count)
{
    if (request->kind == REQUEST_PROCESS_LIST && request->params_size == PIDS_SIZE)
        answer_list(request, processes, count);
    if (request->kind == REQUEST_PROCESS_MEMORY && request->params_size == PID_INFO_SIZE)
        answer_bytes(request, processes, count);
    for (size_t i = 0; request->kind == REQUEST_PROCESS_SAMPLES && i < COUNT_OF(sample_forms); i++)
        if (request->params_size == sample_forms[i].size)
            answer_samples(request, &sample_forms[i], processes, count);
}
