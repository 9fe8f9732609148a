/* Our own calls to the driver, made through the program's descriptor and client. None needs privilege. */
#pragma once
#include "util/gpu_id.h"

struct rm_client {
    int fd;
    uint32_t client;
};

/* The driver's own number for the GPU of a device instance, and its UUID. */
bool rm_gpu_identity(struct rm_client rm, uint32_t device_instance, uint32_t *driver_id, uint8_t uuid[16]);

/* NVML numbers the GPUs that this container may open, in PCI order. -1 if unknown. */
int32_t rm_nvml_index(int fd, uint32_t gpu_id);

/* The real size and free bytes. The subdevice may be 0. */
bool rm_gpu_memory(struct rm_client rm, uint32_t device, uint32_t subdevice, uint64_t *size,
                   uint64_t *free_bytes);

struct rm_process {
    int32_t pid; /* before 570.148, in a PID namespace, it may be a thread's */
    uint64_t bytes;
};

/* The processes of the caller's PID namespace that have memory on the GPU. The caller frees the result, which
 * is NULL if the driver cannot tell. */
struct rm_process *rm_list_processes(struct rm_client rm, uint32_t subdevice, size_t *count);

/* The size behind a handle if it is video memory, or of any kind for a unified GPU; else 0. */
uint64_t rm_video_memory_size(struct rm_client rm, uint32_t handle, bool is_unified);

/* Gives memory the proposed tag unless it has one. Returns the tag that it now has, or 0. */
uint32_t rm_get_or_set_tag(struct rm_client rm, uint32_t handle, uint32_t proposal);

void rm_free(struct rm_client rm, uint32_t handle);

/* Opens the device node of the GPU with this UUID for the client. Returns the descriptor, or -1. */
int rm_open_gpu(struct rm_client rm, const uint8_t uuid[16], uint32_t *minor, uint32_t *device_instance);

bool rm_set_time_slice(struct rm_client rm, uint32_t group, uint64_t microseconds);

enum {
    RM_CHANNELS_MAX = 64
};

struct rm_channels {
    uint32_t subdevice, count, handles[RM_CHANNELS_MAX];
};

/* Disabled channels get no further time slice, and keep their work until they are enabled. They are not
 * preempted, because that delays the other contexts too. */
bool rm_disable_channels(struct rm_client rm, const struct rm_channels *channels, bool is_disabled);

enum {
    NV_MAX_DEVICES = 32
};

/* The UUID and index of each GPU that this process may open. Returns how many there are. */
size_t rm_list_gpus(struct rm_client rm, struct gpu_id ids[NV_MAX_DEVICES]);
