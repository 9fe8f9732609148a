/* The handlers behind gpusim_ioctl(). Each returns the status for the request's own status field. */
#pragma once

#include "objects.h"

struct alloc_request {
    struct caller caller;
    uint32_t parent, handle, class_id; /* a handle of 0 is replaced */
    void *params;
};

uint32_t handle_alloc(struct alloc_request *request);
uint32_t handle_alloc_memory(uint32_t file_id, struct rm_alloc_memory *request);
uint32_t handle_heap(uint32_t file_id, struct rm_heap *request);
uint32_t handle_dup(uint32_t file_id, struct rm_dup *request);
uint32_t handle_share(uint32_t file_id, const struct rm_share *request);
uint32_t handle_control(uint32_t file_id, const struct rm_control *request);
/* Unlike the others, returns 0 or an errno. */
int handle_uvm(int fd, unsigned long request, void *argument);

/* A control whose target and parameter size have been checked. */
struct control_call {
    struct caller caller;
    uint32_t handle;
    void *params;
};
typedef uint32_t control_handler(const struct control_call *call);

control_handler control_export_object, control_import_object, control_export_info, control_create_export,
    control_export_objects, control_import_objects, control_pids, control_pid_info, control_samples,
    control_set_time_slice, control_disable_channels;

struct heap_view;
/* What the caller sees of the GPU beneath one of its devices or subdevices, after reaping. */
uint32_t view_heap(struct caller caller, uint32_t handle, struct heap_view *view);
