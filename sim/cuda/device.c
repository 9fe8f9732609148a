/* Start-up, and which GPUs the process sees in which order. */
#include "cuda.h"

#include "memory.h"

#include <ctype.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

struct session session;
static struct device devices[MAX_GPUS];
static int device_count;
static _Atomic enum {
    NOT_STARTED,
    READY,
    FORKED
} state;

bool is_initialised(void)
{
    return state == READY;
}

result from_status(uint32_t status)
{
    if (status == NV_NO_MEMORY || status == NV_OVER_CGROUP_LIMIT || status == NV_INSUFFICIENT_RESOURCES)
        return ERROR_OUT_OF_MEMORY;
    if (status == NV_OPERATING_SYSTEM)
        return ERROR_OPERATING_SYSTEM;
    return status == NV_OK ? SUCCESS : ERROR_UNKNOWN;
}

struct device *device_at(int ordinal)
{
    return ordinal >= 0 && ordinal < device_count ? &devices[ordinal] : NULL;
}

result query_memory(const struct device *device, uint64_t *free_bytes, uint64_t *total)
{
    const struct hardware *hardware = gpusim_hardware();
    uint32_t minor = device->rm.card->minor;
    uint64_t bytes[3];
    TRY(from_status(rm_fb_info(&session, device->rm.subdevice,
                               (uint32_t[]){FB_HEAP_FREE, FB_HEAP_SIZE, FB_VGPU_TAX}, bytes)));
    *free_bytes = bytes[0];
    *total = bytes[1];
    if (hardware->is_unified) { /* the kernel driver's figures are 0 */
        *total = hardware->cards[minor].size;
        *free_bytes = hardware->cards[minor].heap_size - gpusim_usage(minor).used;
    }
    /* The kernel's answer ignores the cgroup's limit, and libcuda applies it. */
    if (hardware->cgroup_limit && !hardware->is_unified && !device->rm.swizz_id) {
        uint64_t left = hardware->cgroup_limit - gpusim_usage(minor).cgroup_charge;
        *total = *total < hardware->cgroup_limit ? *total : hardware->cgroup_limit;
        *free_bytes = *free_bytes < left ? *free_bytes : left;
    }
    return SUCCESS;
}

struct choice {
    const struct rm_card *card;
    uint32_t swizz_id;
};

/* A GPU that is split stands for its first instance. */
static int list_in_order(struct choice *choices)
{
    const struct hardware *hardware = gpusim_hardware();
    const char *order = getenv("CUDA_DEVICE_ORDER");
    bool by_speed = !order || strcmp(order, "PCI_BUS_ID") != 0;
    int count = 0;
    for (uint32_t i = 0; i < session.gpu_count; i++) {
        uint32_t gpu = by_speed && i <= hardware->fastest ? (i ? i - 1 : hardware->fastest) : i;
        if (rm_can_open(&session.cards[gpu]))
            choices[count++] = (struct choice){&session.cards[gpu], hardware->cards[gpu].mig_count != 0};
    }
    return count;
}

static bool choose(const char *name, size_t length, const struct choice *all, int count,
                   struct choice *choice)
{
    if (isdigit((unsigned char)*name)) {
        unsigned long index = strtoul(name, NULL, 10);
        if (index < (unsigned long)count)
            *choice = all[index];
        return index < (unsigned long)count;
    }
    int matches = 0;
    for (int i = 0; i < count && length > strlen("GPU-"); i++)
        for (uint32_t instance = 0; instance <= gpusim_hardware()->cards[all[i].card->minor].mig_count;
             instance++) {
            char uuid[UUID_TEXT_BYTES];
            gpusim_uuid_text(all[i].card->minor, instance, uuid);
            if (strncmp(uuid, name, length) == 0) {
                *choice = (struct choice){all[i].card, instance ? instance : all[i].swizz_id};
                matches++;
            }
        }
    return matches == 1;
}

/* The list ends at the first name that means nothing. Naming a GPU twice is an error (-1). */
static int list_visible(struct choice *visible)
{
    const char *names = getenv("CUDA_VISIBLE_DEVICES");
    struct choice all[MAX_GPUS], next;
    int total = list_in_order(names ? all : visible), count = 0;
    if (!names)
        return total;
    for (size_t length;; names += length + (names[length] == ',')) {
        names += strspn(names, " ");
        length = strcspn(names, ",");
        if (!choose(names, length, all, total, &next))
            return count;
        for (int i = 0; i < count; i++)
            if (visible[i].card == next.card)
                return next.swizz_id ? count : -1;
        visible[count++] = next;
    }
}

static result attach_device(struct choice choice)
{
    struct device *device = &devices[device_count];
    *device = (struct device){.rm.card = choice.card, .ordinal = device_count++};
    device->rm.device = take_handle();
    device->rm.subdevice = take_handle();
    TRY(from_status(rm_attach(&session, &device->rm)));
    if (choice.swizz_id)
        TRY(from_status(rm_subscribe(&session, &device->rm, take_handle(), choice.swizz_id)));
    TRY(from_status(rm_uuid(&session, &device->rm, device->uuid)));
    uint64_t free_bytes;
    return query_memory(device, &free_bytes, &device->total);
}

static result attach_devices(void)
{
    struct choice visible[MAX_GPUS];
    int count = list_visible(visible);
    REQUIRE(count > 0, count ? ERROR_INVALID_DEVICE : ERROR_NO_DEVICE);
    for (int i = 0; i < count; i++)
        TRY(attach_device(visible[i]));
    return open_uvm();
}

void close_driver(void)
{
    if (session.client)
        rm_close(&session);
    for (struct device *device = devices; device < devices + device_count; device++) {
        rm_close_fd(device->rm.fd);
        device->rm.fd = -1;
    }
    close_uvm();
}

result reopen_driver(void)
{
    struct session opened; /* other threads may be reading the list of cards */
    TRY(from_status(rm_open(&opened, false)));
    session.fd = opened.fd;
    session.client = opened.client;
    for (struct device *device = devices; device < devices + device_count; device++)
        TRY(from_status(rm_attach(&session, &device->rm)));
    return open_uvm();
}

/* As with the real library, a child cannot use CUDA if its parent had started it. */
static void disable_after_fork(void)
{
    state = FORKED;
}

API(cuInit, unsigned flags)
{
    REQUIRE(flags == 0, ERROR_INVALID_VALUE);
    REQUIRE(state != FORKED, ERROR_NOT_INITIALIZED);
    HOLD_LIBRARY(WAITS_AS_WRITER);
    if (state == READY)
        return SUCCESS;
    REQUIRE(gpusim_hardware(), ERROR_NO_DEVICE);
    TRY(from_status(rm_open(&session, false)));
    result outcome = attach_devices();
    if (outcome != SUCCESS) {
        rm_close(&session);
        while (device_count)
            rm_close_fd(devices[--device_count].rm.fd);
        return outcome;
    }
    pthread_atfork(NULL, NULL, disable_after_fork);
    state = READY;
    return SUCCESS;
}

API(cuDriverGetVersion, int *version)
{
    REQUIRE(version, ERROR_INVALID_VALUE);
    *version = cuda_version(gpusim_hardware() ? gpusim_hardware()->version : SERIES(580));
    return SUCCESS;
}

API(cuDeviceGetCount, int *count)
{
    ENTER_AS(WORKS);
    REQUIRE(count, ERROR_INVALID_VALUE);
    *count = device_count;
    return SUCCESS;
}

#define ENTER_DEVICE(how, output)         \
    ENTER_AS(how);                        \
    REQUIRE(output, ERROR_INVALID_VALUE); \
    REQUIRE(device_at(ordinal), ERROR_INVALID_DEVICE)

API(cuDeviceGet, int *device, int ordinal)
{
    ENTER_DEVICE(WORKS, device);
    *device = ordinal;
    return SUCCESS;
}

API(cuDeviceGetName, char *name, int size, int ordinal)
{
    ENTER_DEVICE(FAILS, name && size > 0);
    return from_status(rm_name(&session, &devices[ordinal].rm, name, size));
}

API(cuDeviceGetUuid, uint8_t *uuid, int ordinal)
{
    ENTER_DEVICE(WORKS, uuid);
    memcpy(uuid, devices[ordinal].uuid, UUID_BYTES);
    return SUCCESS;
}

/* Unlike the first version, this names the MIG instance. */
API(cuDeviceGetUuid_v2, uint8_t *uuid, int ordinal)
{
    ENTER_DEVICE(WORKS, uuid);
    gpusim_uuid(devices[ordinal].rm.card->minor, devices[ordinal].rm.swizz_id, uuid);
    return SUCCESS;
}

API(cuDeviceGetPCIBusId, char *address, int size, int ordinal)
{
    ENTER_DEVICE(WORKS, address && size > 0);
    const struct rm_card *card = devices[ordinal].rm.card;
    snprintf(address, size, "%04X:%02X:%02X.0", card->domain, card->bus, card->slot);
    return SUCCESS;
}

API(cuDeviceGetByPCIBusId, int *device, const char *address)
{
    ENTER();
    REQUIRE(device && address, ERROR_INVALID_VALUE);
    for (*device = 0; *device < device_count; ++*device)
        if (rm_card_is_at(devices[*device].rm.card, address))
            return SUCCESS;
    return ERROR_INVALID_DEVICE;
}

/* The total is the one seen at start-up, as in the real library. */
API(cuDeviceTotalMem_v2, size_t *total, int ordinal)
{
    ENTER_DEVICE(WORKS, total);
    *total = devices[ordinal].total;
    return SUCCESS;
}

API(cuDeviceGetAttribute, int *value, int attribute, int ordinal)
{
    enum {
        THREADS_PER_BLOCK = 1,
        WARP_SIZE = 10,
        MULTIPROCESSORS = 16,
        PCI_BUS = 33,
        THREADS_PER_MULTIPROCESSOR = 39,
        UNIFIED_ADDRESSING = 41,
        CAPABILITY_MAJOR = 75,
        MANAGED_MEMORY = 83,
        COOPERATIVE_LAUNCH = 95,
        VMM = 102,
        EXPORT_TO_FD = 103,
        POOLS = 115,
        ATTRIBUTES = 150
    };
    static const int values[ATTRIBUTES] = {
        [THREADS_PER_BLOCK] = 1024,
        [WARP_SIZE] = 32,
        [MULTIPROCESSORS] = 132,
        [THREADS_PER_MULTIPROCESSOR] = 2048,
        [UNIFIED_ADDRESSING] = 1,
        [CAPABILITY_MAJOR] = 9,
        [MANAGED_MEMORY] = 1,
        [COOPERATIVE_LAUNCH] = 1,
        [VMM] = 1,
        [EXPORT_TO_FD] = 1,
        [POOLS] = 1,
    };
    ENTER_DEVICE(FAILS, value && attribute > 0 && attribute < ATTRIBUTES);
    *value = attribute == PCI_BUS ? devices[ordinal].rm.card->bus : values[attribute];
    return SUCCESS;
}
