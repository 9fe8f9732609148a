/* Start-up, handles, and what NVML says about a GPU. */
#include "nvml.h"

#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

enum {
    HANDLE_DEVICE = 0x20,
    HANDLE_SUBDEVICE = 0x30,
    HANDLE_SUBSCRIPTION = 0x40,
    HANDLES_PER_GPU = 0x100
};
#define HANDLE_BASE 0xA55A0000U

static struct session session, mig_sessions[MAX_GPUS][MAX_MIG_INSTANCES];
/* The first of each row is the GPU, and the rest are its instances. */
static struct device devices[MAX_GPUS][1 + MAX_MIG_INSTANCES];
static unsigned device_count;
static _Atomic unsigned users;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

result from_status(uint32_t status)
{
    if (status == NV_INSUFFICIENT_PERMISSIONS || status == NV_NOT_SUPPORTED)
        return status == NV_NOT_SUPPORTED ? ERROR_NOT_SUPPORTED : ERROR_NO_PERMISSION;
    return status == NV_OK ? SUCCESS : ERROR_UNKNOWN;
}

result check_device(const struct device *device, bool arguments_are_valid)
{
    REQUIRE(users, ERROR_UNINITIALIZED);
    uintptr_t offset = (uintptr_t)device - (uintptr_t)devices;
    bool is_ours = offset < sizeof devices && offset % sizeof *device == 0;
    return arguments_are_valid && is_ours && device->session ? SUCCESS : ERROR_INVALID_ARGUMENT;
}

static uint32_t instance_count(const struct device *device)
{
    return device->parent ? 0 : gpusim_hardware()->cards[device->rm.card->minor].mig_count;
}

static result attach(struct device *device, const struct session *own, const struct rm_card *card,
                     unsigned index)
{
    uint32_t base = HANDLE_BASE + index * HANDLES_PER_GPU;
    *device =
        (struct device){own,
                        {.card = card, .device = base + HANDLE_DEVICE, .subdevice = base + HANDLE_SUBDEVICE},
                        NULL,
                        index};
    return from_status(rm_attach(own, &device->rm));
}

static result attach_gpu(const struct rm_card *card)
{
    unsigned index = device_count++;
    struct device *gpu = devices[index];
    TRY(attach(gpu, &session, card, index));
    for (uint32_t i = 0; i < instance_count(gpu); i++) {
        struct session *own = &mig_sessions[index][i];
        TRY(from_status(rm_open(own, false)));
        TRY(attach(&gpu[1 + i], own, card, i));
        gpu[1 + i].parent = gpu;
        TRY(from_status(rm_subscribe(own, &gpu[1 + i].rm, HANDLE_BASE + HANDLE_SUBSCRIPTION, i + 1)));
    }
    return SUCCESS;
}

static void stop(void)
{
    for (; device_count; device_count--)
        for (int i = 0; i <= MAX_MIG_INSTANCES && devices[device_count - 1][i].session; i++) {
            struct device *device = &devices[device_count - 1][i];
            rm_free(device->session, device->rm.subdevice);
            rm_free(device->session, device->rm.device);
            rm_close_fd(device->rm.fd);
            if (i)
                rm_close(&mig_sessions[device_count - 1][i - 1]);
            device->session = NULL;
        }
    rm_close(&session);
}

static result start(void)
{
    REQUIRE(rm_open(&session, true) == NV_OK, ERROR_DRIVER_NOT_LOADED);
    result outcome =
        from_status(rm_alloc(&session, session.client, HANDLE_BASE + 0x10, CLASS_MIG_MONITOR, NULL));
    for (uint32_t gpu = 0; gpu < session.gpu_count && outcome == SUCCESS; gpu++)
        if (rm_can_open(&session.cards[gpu]))
            outcome = attach_gpu(&session.cards[gpu]);
    if (outcome != SUCCESS)
        stop();
    return outcome;
}

API(nvmlInitWithFlags, unsigned flags)
{
    (void)flags;
    pthread_mutex_lock(&lock);
    result outcome = users ? SUCCESS : start();
    users += outcome == SUCCESS;
    pthread_mutex_unlock(&lock);
    return outcome;
}

API(nvmlInit_v2, void)
{
    return nvmlInitWithFlags(0);
}

API(nvmlShutdown, void)
{
    pthread_mutex_lock(&lock);
    result outcome = users ? SUCCESS : ERROR_UNINITIALIZED;
    if (users && --users == 0)
        stop();
    pthread_mutex_unlock(&lock);
    return outcome;
}

EXPORT const char *nvmlErrorString(result error);
const char *nvmlErrorString(result error)
{
    static const char *const texts[] = {
        [SUCCESS] = "Success",
        [ERROR_UNINITIALIZED] = "Uninitialized",
        [ERROR_INVALID_ARGUMENT] = "Invalid Argument",
        [ERROR_NOT_SUPPORTED] = "Not Supported",
        [ERROR_NO_PERMISSION] = "Insufficient Permissions",
        [ERROR_NOT_FOUND] = "Not Found",
        [ERROR_INSUFFICIENT_SIZE] = "Insufficient Size",
        [ERROR_DRIVER_NOT_LOADED] = "Driver Not Loaded",
        [ERROR_FUNCTION_NOT_FOUND] = "Function Not Found",
        [ERROR_VERSION_MISMATCH] = "Argument version mismatch",
    };
    return error < COUNT_OF(texts) && texts[error] ? texts[error] : "Unknown Error";
}

static result give_text(char *out, unsigned size, const char *text)
{
    REQUIRE(out, ERROR_INVALID_ARGUMENT);
    return (unsigned)snprintf(out, size, "%s", text) < size ? SUCCESS : ERROR_INSUFFICIENT_SIZE;
}

API(nvmlSystemGetDriverVersion, char *version, unsigned size)
{
    REQUIRE(users, ERROR_UNINITIALIZED);
    return give_text(version, size, gpusim_hardware()->driver);
}

API(nvmlSystemGetCudaDriverVersion_v2, int *version)
{
    REQUIRE(users, ERROR_UNINITIALIZED);
    REQUIRE(version, ERROR_INVALID_ARGUMENT);
    *version = cuda_version(session.version);
    return SUCCESS;
}

API(nvmlDeviceGetCount_v2, unsigned *count)
{
    REQUIRE(users, ERROR_UNINITIALIZED);
    REQUIRE(count, ERROR_INVALID_ARGUMENT);
    *count = device_count;
    return SUCCESS;
}

API(nvmlDeviceGetHandleByIndex_v2, unsigned index, struct device **device)
{
    REQUIRE(users, ERROR_UNINITIALIZED);
    REQUIRE(device && index < device_count, ERROR_INVALID_ARGUMENT);
    *device = devices[index];
    return SUCCESS;
}

API(nvmlDeviceGetUUID, const struct device *device, char *uuid, unsigned size)
{
    TRY(check_device(device, true));
    struct gid_info info = {0};
    if (device->parent)
        gpusim_uuid_text(device->rm.card->minor, device->rm.swizz_id, info.data);
    else
        TRY(from_status(rm_control(device->session, device->rm.subdevice, CONTROL_GID, &info, sizeof info)));
    return give_text(uuid, size, info.data);
}

API(nvmlDeviceGetHandleByUUID, const char *uuid, struct device **device)
{
    REQUIRE(users, ERROR_UNINITIALIZED);
    REQUIRE(uuid && device, ERROR_INVALID_ARGUMENT);
    char own[UUID_TEXT_BYTES];
    for (unsigned index = 0; index < device_count; index++)
        for (uint32_t i = 0; i <= instance_count(devices[index]); i++)
            if (nvmlDeviceGetUUID(&devices[index][i], own, sizeof own) == SUCCESS && strcmp(own, uuid) == 0) {
                *device = &devices[index][i];
                return SUCCESS;
            }
    return ERROR_NOT_FOUND;
}

API(nvmlDeviceGetHandleByPciBusId_v2, const char *address, struct device **device)
{
    REQUIRE(users, ERROR_UNINITIALIZED);
    REQUIRE(address && device, ERROR_INVALID_ARGUMENT);
    for (unsigned index = 0; index < device_count; index++)
        if (rm_card_is_at(devices[index]->rm.card, address))
            return nvmlDeviceGetHandleByIndex_v2(index, device);
    return ERROR_NOT_FOUND;
}

API(nvmlDeviceGetIndex, const struct device *device, unsigned *index)
{
    TRY(check_device(device, index));
    *index = device->index;
    return SUCCESS;
}

API(nvmlDeviceGetMinorNumber, const struct device *device, unsigned *minor)
{
    TRY(check_device(device, minor));
    *minor = device->rm.card->minor;
    return SUCCESS;
}

API(nvmlDeviceGetName, const struct device *device, char *name, unsigned size)
{
    TRY(check_device(device, true));
    char whole[sizeof(struct name_info)];
    TRY(from_status(rm_name(device->session, &device->rm, whole, sizeof whole)));
    return give_text(name, size, whole);
}

struct pci {
    char legacy_address[16];
    unsigned domain, bus, slot, product_and_vendor, subsystem;
    char address[32];
};

API(nvmlDeviceGetPciInfo_v3, const struct device *device, struct pci *pci)
{
    TRY(check_device(device, pci));
    const struct rm_card *card = device->rm.card;
    *pci = (struct pci){"", card->domain, card->bus, card->slot, card->product << 16 | card->vendor, 0, ""};
    snprintf(pci->legacy_address, sizeof pci->legacy_address, "%04X:%02X:%02X.0", (uint16_t)card->domain,
             card->bus, card->slot);
    snprintf(pci->address, sizeof pci->address, "%08X:%02X:%02X.0", card->domain, card->bus, card->slot);
    return SUCCESS;
}

struct memory_v1 {
    uint64_t total, free, used;
};

struct memory_v2 {
    unsigned version;
    uint64_t total, reserved, free, used;
};
#define MEMORY_V2 (sizeof(struct memory_v2) | 2 << 24)

API(nvmlDeviceGetMemoryInfo_v2, const struct device *device, struct memory_v2 *memory)
{
    TRY(check_device(device, memory));
    REQUIRE(memory->version == MEMORY_V2, ERROR_VERSION_MISMATCH);
    REQUIRE(!gpusim_hardware()->is_unified, ERROR_NOT_SUPPORTED);
    uint64_t bytes[3];
    TRY(from_status(rm_fb_info(device->session, device->rm.subdevice,
                               (uint32_t[]){FB_HEAP_FREE, FB_TOTAL_RAM_SIZE, FB_HEAP_SIZE}, bytes)));
    *memory = (struct memory_v2){MEMORY_V2, bytes[1], bytes[1] - bytes[2], bytes[0], bytes[2] - bytes[0]};
    return SUCCESS;
}

/* The first version counts the reserve as used. */
API(nvmlDeviceGetMemoryInfo, const struct device *device, struct memory_v1 *memory)
{
    struct memory_v2 whole = {.version = MEMORY_V2};
    TRY(check_device(device, memory));
    TRY(nvmlDeviceGetMemoryInfo_v2(device, &whole));
    *memory = (struct memory_v1){whole.total, whole.free, whole.used + whole.reserved};
    return SUCCESS;
}

API(nvmlDeviceGetMigMode, const struct device *device, unsigned *current, unsigned *pending)
{
    TRY(check_device(device, current && pending));
    *current = *pending = instance_count(device) != 0;
    return SUCCESS;
}

API(nvmlDeviceGetMaxMigDeviceCount, const struct device *device, unsigned *count)
{
    TRY(check_device(device, count));
    *count = instance_count(device) ? MAX_MIG_INSTANCES : 0;
    return SUCCESS;
}

API(nvmlDeviceGetMigDeviceHandleByIndex, struct device *device, unsigned index, struct device **instance)
{
    TRY(check_device(device, instance && index < MAX_MIG_INSTANCES));
    REQUIRE(index < instance_count(device), ERROR_NOT_FOUND);
    *instance = &device[1 + index];
    return SUCCESS;
}

API(nvmlDeviceIsMigDeviceHandle, const struct device *device, unsigned *is_instance)
{
    TRY(check_device(device, is_instance));
    *is_instance = device->parent != NULL;
    return SUCCESS;
}

API(nvmlDeviceGetDeviceHandleFromMigDeviceHandle, const struct device *instance, struct device **device)
{
    TRY(check_device(instance, device));
    *device = instance->parent;
    return *device ? SUCCESS : ERROR_INVALID_ARGUMENT;
}

API(nvmlDeviceGetGpuInstanceId, const struct device *instance, unsigned *id)
{
    TRY(check_device(instance, id));
    *id = instance->rm.swizz_id;
    return instance->parent ? SUCCESS : ERROR_NOT_SUPPORTED;
}

API(nvmlDeviceGetComputeInstanceId, const struct device *instance, unsigned *id)
{
    TRY(check_device(instance, id));
    *id = 0;
    return instance->parent ? SUCCESS : ERROR_NOT_SUPPORTED;
}
