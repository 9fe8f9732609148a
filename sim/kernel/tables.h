/* The rows of the driver's shared state. They refer to each other by index, and index 0 is "none". */
#pragma once

#include "../abi.h"

enum kind {
    KIND_FREE,
    KIND_FILE,    /* an open file that owns clients or references */
    KIND_ACCOUNT, /* what one client has on one GPU */
    KIND_CHANNEL, /* a channel group: one context's share of the GPU's time */
    KIND_CLIENT,
    KIND_DEVICE,
    KIND_SUBDEVICE,
    KIND_MEMORY,    /* a client's handle to memory */
    KIND_REFERENCE, /* the kernel's handle to memory: an export slot or a UVM mapping */
    KIND_MARK,
    KIND_OTHER,
};

/* Files, accounts and channels have ranges of the object table to themselves, so that they can be listed. */
enum pool_name {
    POOL_FILES,
    POOL_ACCOUNTS,
    POOL_CHANNELS,
    POOL_OBJECTS,
    POOL_MEMORY,
    POOLS
};
enum {
    LISTED_POOL_ROWS = 1 << 16,
    OBJECT_ROWS = 1 << 20,
    HASH_ROWS = 1 << 18,
    FINISHED_ROWS = 1024
};

struct pool {
    uint32_t first_free, ever_used, in_use;
};

struct identity {
    uint32_t serial, pid_namespace, pid, thread;
    uint32_t host_pid; /* as reported to callers inside a PID namespace */
};

struct links {
    uint32_t previous, next;
};

/* An object is in at most two rings: its parent's children, and one ring of peers. The peers are the
 * handles of one memory (the first owns it), the busy channels of a GPU, or a channel's waiting marks. */
enum ring {
    RING_SIBLINGS,
    RING_PEERS,
    RINGS
};

struct object {
    uint32_t kind, class_id, scope, handle, hash_next, parent, first_child, gpu;
    struct links links[RINGS];
    uint32_t shared, memory, tag; /* a copy of a handle starts with its tag; later changes are its own */
    union {
        struct {
            uint32_t node, linked_gpus, instance;
        } file;
        struct {
            struct identity owner;
            uint32_t file_id, last_handle, last_mark, monitors;
        } client;
        struct {
            uint32_t instance, devices, compute_objects, graphics_objects;
            uint64_t bytes[BUCKETS];
        } account;
        struct {
            uint64_t submitted, done, window;
            uint32_t first_mark, busy_in_window, busy_in_window_before;
            uint32_t slice_us; /* 0 until it is set */
            uint32_t is_disabled, times_disabled;
        } channel;
        struct {
            uint64_t position, time;
        } mark;
    };
};

struct memory {
    uint32_t next_free, first_handle, handles, is_video, gpu, instance;
    uint64_t size, requested;
};

struct gpu {
    uint64_t used, peak, cgroup_charge, instance_used[MAX_MIG_INSTANCES];
    uint64_t clock, slice_end, busy;
    uint64_t switch_end;      /* no work is done before this */
    uint32_t running, loaded; /* the latter's state is on the GPU */
    uint32_t finished_count, grants, freed_while_disabled;
};

/* The GPU time of a context that is gone. */
struct finished {
    struct identity owner;
    uint64_t time;
};
