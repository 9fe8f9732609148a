#include "nvidia/rm_device.h"

#include <errno.h>
#include <stdlib.h>

#include "nvidia/rm_abi.h"
#include "nvidia/rm_ioctl.h"
#include "util/file.h"
#include "util/math.h"

enum {
    DEVICE = 0x100,
    SUBDEVICE,
    PARTITION
};

/* Returns the new object's handle, or 0. */
static uint32_t allocate(struct rm_client rm, uint32_t parent, uint32_t handle, uint32_t class_id,
                         void *params)
{
    const struct alloc_layout *layout = rm_alloc_layout(rm.fd, 0);
    unsigned char body[NVOS64_SIZEOF_MAX] = {0};
    put_u32(body, NVOS_hRoot, rm.client);
    put_u32(body, NVOS21_hObjectParent, parent);
    put_u32(body, NVOS21_hObjectNew, handle);
    put_u32(body, NVOS21_hClass, class_id);
    put_u64(body, NVOS21_pAllocParms, (uintptr_t)params);
    bool is_made = layout && rm_ioctl(rm.fd, NV_ESC_RM_ALLOC, body, layout->size) &&
                   get_u32(body, layout->status) == NV_OK;
    return is_made ? get_u32(body, NVOS21_hObjectNew) : 0;
}

/* The right to use a MIG instance is an open device node, whose number /proc gives. */
static int open_capability(uint32_t minor, uint32_t instance)
{
    static const char key[] = "DeviceFileMinor:";
    char path[96], text[256];
    str_format(path, sizeof path, "/proc/driver/nvidia/capabilities/gpu%u/mig/gi%u/access", minor, instance);
    const char *line = file_read(path, text, sizeof text) > 0 ? strstr(text, key) : NULL;
    if (!line)
        return -1;
    str_format(path, sizeof path, "/dev/nvidia-caps/nvidia-cap%lu", strtoul(line + strlen(key), NULL, 10));
    return file_open(path, O_RDONLY, 0);
}

static bool subscribe(struct rm_client rm, uint32_t minor, uint32_t instance)
{
    unsigned char params[NVC637_ALLOCATION_SIZEOF] = {0};
    int capability = open_capability(minor, instance);
    put_u64(params, NVC637_ALLOCATION_capDescriptor, (uint64_t)capability);
    put_u32(params, NVC637_ALLOCATION_swizzId, instance);
    bool is_subscribed = allocate(rm, SUBDEVICE, PARTITION, AMPERE_SMC_PARTITION_REF, params);
    file_close(capability);
    return is_subscribed;
}

static bool attach(struct rm_device *device, const struct gpu_id *gpu)
{
    struct rm_client rm = device->rm;
    uint32_t minor, instance, subdevice_id = 0;
    device->node_fd = rm_open_gpu(rm, gpu->uuid, &minor, &instance);
    if (device->node_fd < 0)
        return false;
    unsigned char params[NV0080_ALLOC_SIZEOF] = {0};
    put_u32(params, NV0080_ALLOC_deviceId, instance);
    put_u32(params, NV0080_ALLOC_hClientShare, rm.client);
    return allocate(rm, rm.client, DEVICE, NV01_DEVICE_0, params) &&
           allocate(rm, DEVICE, SUBDEVICE, NV20_SUBDEVICE_0, &subdevice_id) &&
           (!gpu->instance || subscribe(rm, minor, gpu->instance - 1));
}

void rm_device_close(struct rm_device *device)
{
    file_close(device->node_fd);
    file_close(device->rm.fd);
    device->rm.fd = device->node_fd = -1;
}

bool rm_client_open(struct rm_client *rm)
{
    *rm = (struct rm_client){.fd = file_open(CONTROL_DEVICE, O_RDWR, 0)};
    return rm->fd >= 0 && (rm->client = allocate(*rm, 0, 0, NV01_ROOT_CLIENT, NULL));
}

bool rm_device_open(struct rm_device *device, const struct gpu_id *gpu, struct error *error)
{
    device->node_fd = -1;
    if (rm_client_open(&device->rm) && attach(device, gpu))
        return true;
    if (device->rm.fd < 0)
        return fail(error, "cannot open " CONTROL_DEVICE ": %s", errno_text(errno));
    rm_device_close(device);
    errno = ENODEV;
    return fail(error, "the driver does not let this process open %s", gpu_label(gpu).text);
}

bool rm_device_allocate(const struct rm_device *device, uint32_t handle, uint64_t bytes)
{
    unsigned char params[NV_MEMORY_ALLOCATION_SIZEOF] = {0};
    put_u32(params, NV_MEMORY_ALLOCATION_owner, device->rm.client);
    put_u32(params, NV_MEMORY_ALLOCATION_flags,
            NVOS32_ALLOC_FLAGS_MAP_NOT_REQUIRED | NVOS32_ALLOC_FLAGS_PERSISTENT_VIDMEM);
    put_u32(params, NV_MEMORY_ALLOCATION_attr,
            NVOS32_ATTR_PAGE_SIZE_HUGE | NVOS32_ATTR_PHYSICALITY_ALLOW_NONCONTIGUOUS);
    put_u64(params, NV_MEMORY_ALLOCATION_size, bytes);
    return allocate(device->rm, DEVICE, handle, NV01_MEMORY_LOCAL_USER, params);
}

uint64_t rm_device_free_bytes(const struct rm_device *device)
{
    uint64_t size, free_bytes;
    return rm_gpu_memory(device->rm, DEVICE, SUBDEVICE, &size, &free_bytes) ? free_bytes : 0;
}
