/* The simulated kernel driver, as the preload, the stand-in libraries and the launcher see it.
 * It runs inside the calling process, on state shared through the folder that GPUSIM_DIR names. */
#pragma once

#include "../versions.h"

#include <stdio.h>
#include <sys/stat.h>

#define EXPORT __attribute__((visibility("default")))

struct card {
    uint64_t size, heap_size; /* the heap is what remains beside the firmware's reserve */
    uint64_t mig_sizes[MAX_MIG_INSTANCES];
    uint32_t mig_count, gpu_id, instance, bus;
    uint8_t uuid[UUID_BYTES];
};

/* What never changes in a machine. Cards are in PCI order, and a card's index is its minor. */
struct hardware {
    char driver[32];
    uint32_t version, alloc_growth, gpu_count, fastest;
    uint64_t cgroup_limit; /* 0: none */
    uint32_t switch_us;    /* the cost of changing from one context to another */
    uint32_t refused_control;
    bool has_no_tags; /* as under gVisor */
    bool is_unified;  /* the GPUs have no memory of their own, and use the machine's */
    struct card cards[MAX_GPUS];
};

#define CARD_NAME "NVIDIA Simulated GPU"

/* Device nodes: a minor, or one of these. */
enum {
    NODE_NONE = -1,
    NODE_UVM = 254,
    NODE_CONTROL = 255
};

/* Makes a machine in an existing folder. Returns 0, or -1 with errno (EEXIST: it holds one already). */
EXPORT int gpusim_create(const char *folder, const struct hardware *hardware);
/* Deletes a machine's files and its folder. */
EXPORT void gpusim_destroy(const char *folder, const struct hardware *hardware);
/* NULL outside a simulated machine. The calls below gpusim_node_of() need one. */
EXPORT const struct hardware *gpusim_hardware(void);
/* The same for the machine in `folder`, in a process that has used none yet. */
EXPORT const struct hardware *gpusim_join(const char *folder);
/* The file that stands for `path`, written to `buffer` (PATH_MAX bytes); else `path` itself. */
EXPORT const char *gpusim_redirect(const char *path, char *buffer);
/* Which device node a file is, if any. */
EXPORT int gpusim_node_of(const struct stat *status);
EXPORT int gpusim_node_of_fd(int fd);

EXPORT int gpusim_open(int node, int flags);
/* Makes a descriptor that has just been opened on a node known to the driver. */
EXPORT void gpusim_opened(int fd, int node);
EXPORT int gpusim_ioctl(int fd, int node, unsigned long request, void *argument);
/* `instance` is a swizz id, or 0 for the whole card. */
EXPORT void gpusim_uuid(uint32_t gpu, uint32_t instance, uint8_t uuid[UUID_BYTES]);
EXPORT void gpusim_uuid_text(uint32_t gpu, uint32_t instance, char text[UUID_TEXT_BYTES]);

/* Work reaches a real GPU through mapped memory, not by ioctl, so it has calls of its own here.
 * A position is a count of nanoseconds of work since the channel group was made. */
struct channel_name {
    uint32_t client, handle;
};
EXPORT uint64_t gpusim_now(void);
/* Queues work, and returns the position at which it ends. */
EXPORT uint64_t gpusim_submit(struct channel_name channel, uint64_t nanoseconds);
EXPORT uint64_t gpusim_progress(struct channel_name channel);
/* A mark takes the time at which the channel is on the GPU and has reached `position`. 0: no room. */
EXPORT uint32_t gpusim_mark(struct channel_name channel, uint64_t position);
/* 0 until then. */
EXPORT uint64_t gpusim_mark_time(struct channel_name channel, uint32_t mark);
EXPORT void gpusim_unmark(struct channel_name channel, uint32_t mark);

EXPORT bool gpusim_print_state(FILE *out);
struct heap_usage {
    uint64_t used, peak, cgroup_charge;
};
EXPORT struct heap_usage gpusim_usage(uint32_t gpu);
EXPORT void gpusim_fail_next(uint32_t allocations);
EXPORT void gpusim_reset_peaks(void);
