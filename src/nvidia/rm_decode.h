/* Decodes a raw ioctl into a typed request. What the driver would reject (null pointers, wrong sizes) decodes
 * as REQUEST_OTHER, so that the caller gets the driver's own error. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

enum request_kind {
    REQUEST_OTHER,
    REQUEST_CREATE,          /* an object that we track, other than memory */
    REQUEST_ALLOCATE,        /* video memory */
    REQUEST_ALLOCATE_SYSTEM, /* system memory, which a GPU without any of its own uses instead */
    REQUEST_FREE,
    REQUEST_DUPLICATE,
    REQUEST_SHARE, /* lets other processes duplicate an object */
    REQUEST_EXPORT,
    REQUEST_IMPORT,
    REQUEST_MEMORY_INFO,
    REQUEST_PROCESS_LIST,
    REQUEST_PROCESS_MEMORY,
    REQUEST_PROCESS_SAMPLES,
    REQUEST_TIME_SLICE, /* sets a channel group's */
    REQUEST_UNREADABLE, /* a request that we track, in an unknown layout */
};

enum object_type {
    OBJECT_CLIENT,
    OBJECT_DEVICE,
    OBJECT_SUBDEVICE,
    OBJECT_PARTITION, /* a client's choice of MIG instance */
    OBJECT_MEMORY,
    OBJECT_COMPUTE_ENGINE,
    OBJECT_GRAPHICS_ENGINE,
    OBJECT_CHANNEL_GROUP,
    OBJECT_CHANNEL,
};

enum request_result {
    REQUEST_DONE,
    REQUEST_CARD_FULL,
    REQUEST_CGROUP_FULL,
    REQUEST_FAILED
};

struct request {
    enum request_kind kind;
    int fd;
    uint32_t client;
    uint32_t object; /* the object freed, shared or queried; or the parent of a new one */
    enum object_type type;
    uint32_t instance;              /* of a new device or partition */
    uint32_t source_client, source; /* of a duplicate */
    uint64_t bytes;                 /* rounded up as the driver is expected to */
    bool is_data;                   /* the request itself shows that this is not a context's memory */
    bool may_allocate;              /* for REQUEST_UNREADABLE */
    uint32_t time_slice_us;
    int export_fd;
    uint32_t first_slot, handle_count; /* of an export or import */

    int result, error_number; /* what ioctl is to return, and errno if that is -1 */

    /* The rest is private to this folder. */
    int ioctl_fd; /* where it is sent, even if `fd` is changed to the client's control file */
    unsigned long number;
    void *argument;
    unsigned char *body, *params;
    uint32_t command, params_size;
    bool has_odd_size;
    unsigned char *status, *handles, *size;
};

void request_decode(struct request *request, int fd, unsigned long number, void *argument);

/* Decodes only the memory query that CUDA programs make in their inner loops, at the least possible cost. */
bool request_decode_plain_query(struct request *request, int fd, unsigned long number, void *argument);

/* Passes the request to the driver. */
enum request_result request_forward(struct request *request);

bool request_succeeded(const struct request *request);

/* Answers "out of memory" without calling the driver. */
void request_refuse(struct request *request);

/* After success: the handles made, exported or imported, and the size really allocated. */
uint32_t request_handle(const struct request *request, uint32_t position);
uint64_t request_allocated(const struct request *request);
