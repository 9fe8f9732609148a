/* A driver client of our own on one GPU. It needs no privilege and no CUDA context, and the driver lists its
 * memory under no process. Any process that has the two descriptors can use it; it ends with their last copy.
 */
#pragma once
#include "nvidia/rm_control.h"
#include "util/error.h"

/* Handles from here up are free for memory. */
#define RM_DEVICE_FIRST_HANDLE UINT32_C(0x10000)
#define RM_DEVICE_HANDLES UINT32_C(0x40000000)

struct rm_device {
    struct rm_client rm;
    int node_fd; /* /dev/nvidiaN, which keeps the GPU initialised */
};

/* A client without a GPU. The caller closes its descriptor, also after a failure. */
bool rm_client_open(struct rm_client *rm);

/* The GPU may be a MIG instance. */
bool rm_device_open(struct rm_device *device, const struct gpu_id *gpu, struct error *error);

void rm_device_close(struct rm_device *device);

/* The size is a multiple of 2 MiB. */
bool rm_device_allocate(const struct rm_device *device, uint32_t handle, uint64_t bytes);

/* 0 if it cannot be found out. */
uint64_t rm_device_free_bytes(const struct rm_device *device);
