/* Process lists and per-process utilisation. The driver's answers are passed on as they are, repeats
 * and all. */
#include "nvml.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>

enum {
    CLASS_MPS_COMPUTE = 0x900E,
    SAMPLES_OF_PROCESSES = 2
};

/* The first version of the calls has only the first two fields. */
struct process {
    unsigned pid;
    uint64_t bytes;
    unsigned gpu_instance, compute_instance;
    uint64_t protected_bytes;
};

#define V2_SIZE offsetof(struct process, protected_bytes)

static result describe(const struct device *device, const uint32_t *pids, uint32_t count, char *out,
                       size_t stride)
{
    struct pid_info info = {.count = count};
    for (uint32_t i = 0; i < count; i++)
        info.entries[i].pid = pids[i];
    TRY(from_status(rm_control(device->session, device->rm.subdevice, CONTROL_PID_INFO, &info, sizeof info)));
    for (uint32_t i = 0; i < count; i++) {
        const struct pid_entry *entry = &info.entries[i];
        struct process process = {pids[i], entry->bytes[BYTES_PRIVATE] + entry->bytes[BYTES_SHARED_OWNED],
                                  entry->gpu_instance, entry->compute_instance, 0};
        memcpy(out + i * stride, &process, stride);
    }
    return SUCCESS;
}

static result list(const struct device *device, uint32_t class_id, unsigned *count, char *out, size_t stride)
{
    enum {
        BATCH = COUNT_OF(((struct pid_info *)NULL)->entries)
    };
    TRY(check_device(device, count));
    struct pid_list found = {.id = class_id};
    TRY(from_status(rm_control(device->session, device->rm.subdevice, CONTROL_PIDS, &found, sizeof found)));
    unsigned room = *count;
    *count = found.count;
    REQUIRE(found.count <= room, ERROR_INSUFFICIENT_SIZE);
    REQUIRE(out || !found.count, ERROR_INVALID_ARGUMENT);
    for (uint32_t done = 0; done < found.count; done += BATCH)
        TRY(describe(device, found.pids + done, found.count - done < BATCH ? found.count - done : BATCH,
                     out + done * stride, stride));
    return SUCCESS;
}

/* The _v3 calls had 8 more bytes in each entry from 535.43 to 535.86. 535.98 lacks them. */
static result list_v3(const struct device *device, uint32_t class_id, unsigned *count, char *out)
{
    uint32_t version = gpusim_hardware()->version;
    REQUIRE(version < DRIVER(535, 98, 0) || version >= DRIVER(535, 99, 0), ERROR_FUNCTION_NOT_FOUND);
    bool is_long = version >= DRIVER(535, 43, 0) && version < DRIVER(535, 98, 0);
    return list(device, class_id, count, out, is_long ? sizeof(struct process) : V2_SIZE);
}

#define LIST(name, call)                                               \
    API(name, const struct device *device, unsigned *count, void *out) \
    {                                                                  \
        return call;                                                   \
    }
#define LISTS(name, class_id)                                                              \
    LIST(name, list(device, class_id, count, out, offsetof(struct process, gpu_instance))) \
    LIST(name##_v2, list(device, class_id, count, out, V2_SIZE))                           \
    LIST(name##_v3, list_v3(device, class_id, count, out))

LISTS(nvmlDeviceGetComputeRunningProcesses, CLASS_COMPUTE)
LISTS(nvmlDeviceGetGraphicsRunningProcesses, CLASS_GRAPHICS)
LISTS(nvmlDeviceGetMPSComputeRunningProcesses, CLASS_MPS_COMPUTE)

struct utilisation {
    unsigned pid;
    uint64_t microseconds;
    unsigned compute, memory, encoder, decoder;
};

static result read_samples(const char *ring, struct samples_layout layout, struct utilisation *out,
                           unsigned *count, uint64_t after)
{
    struct timespec wall;
    clock_gettime(CLOCK_REALTIME, &wall);
    uint64_t clock_offset = (uint64_t)wall.tv_sec * 1000000000 + wall.tv_nsec - gpusim_now();
    unsigned room = out ? *count : 0;
    *count = 0;
    for (uint32_t i = 0; i < layout.count; i++) {
        const char *sample = ring + i * layout.sample_size;
        uint64_t time;
        uint32_t fields[3];
        memcpy(&time, sample, sizeof time);
        memcpy(fields, sample + SAMPLE_ENGINES_AT + ENGINE_GR * layout.engine_size, sizeof fields);
        uint32_t pid = fields[ENGINE_PID_AT / sizeof *fields];
        /* Whole milliseconds, so that a sample keeps its time from one call to the next. */
        uint64_t microseconds = (time + clock_offset) / 1000000 * 1000;
        if (pid == 0 || pid == UINT32_MAX || microseconds <= after)
            continue;
        if (*count < room)
            out[*count] = (struct utilisation){pid, microseconds, fields[0] / 100, 0, 0, 0};
        ++*count;
    }
    REQUIRE(*count, ERROR_NOT_FOUND);
    return *count <= room ? SUCCESS : ERROR_INSUFFICIENT_SIZE;
}

API(nvmlDeviceGetProcessUtilization, const struct device *device, struct utilisation *out, unsigned *count,
    uint64_t after)
{
    TRY(check_device(device, count));
    uint32_t size = samples_size(device->session->version);
    struct samples_header *header = calloc(1, size);
    REQUIRE(header, ERROR_UNKNOWN);
    *header = (struct samples_header){.type = SAMPLES_OF_PROCESSES, .buffer_size = size - sizeof *header};
    result outcome =
        from_status(rm_control(device->session, device->rm.subdevice, CONTROL_SAMPLES, header, size));
    if (outcome == SUCCESS)
        outcome =
            read_samples((char *)(header + 1), samples_layout(device->session->version), out, count, after);
    free(header);
    return outcome;
}
