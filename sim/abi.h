/* The requests that pass between NVIDIA's user libraries and its kernel driver, as the simulator has them.
 * Deliberately shares nothing with the product's layouts, so that one mistake cannot hide in both. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define KIB UINT64_C(1024)
#define MIB (KIB * KIB)
#define GIB (KIB * MIB)
#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

/* A driver version as one number that can be compared. */
#define DRIVER(major, minor, patch) ((major)*1000000U + (minor)*1000U + (patch))
#define SERIES(major) DRIVER(major, 0, 0)

enum {
    MAX_GPUS = 32,
    MAX_MIG_INSTANCES = 7,
    UUID_BYTES = 16,
    UUID_TEXT_BYTES = 41,
    NV_IOCTL_TYPE = 'F'
};

enum escape {
    ESCAPE_ALLOC_MEMORY = 0x27,
    ESCAPE_ALLOC_OBJECT = 0x28,
    ESCAPE_FREE = 0x29,
    ESCAPE_CONTROL = 0x2A,
    ESCAPE_ALLOC = 0x2B,
    ESCAPE_DUP = 0x34,
    ESCAPE_SHARE = 0x35,
    ESCAPE_HEAP = 0x4A,
    ESCAPE_CARD_INFO = 0xC8,
    ESCAPE_REGISTER_FD = 0xC9,
    ESCAPE_VERSION = 0xD2,
    ESCAPE_TRANSFER = 0xD3,
    ESCAPE_ATTACH_GPUS_TO_FD = 0xD4,
};

enum status {
    NV_OK = 0,
    NV_INSERT_DUPLICATE_NAME = 0x19,
    NV_INSUFFICIENT_RESOURCES = 0x1A,
    NV_INSUFFICIENT_PERMISSIONS = 0x1B,
    NV_INVALID_ADDRESS = 0x1E,
    NV_INVALID_ARGUMENT = 0x1F,
    NV_INVALID_CLASS = 0x22,
    NV_INVALID_CLIENT = 0x23,
    NV_INVALID_OBJECT_HANDLE = 0x33,
    NV_INVALID_OBJECT_PARENT = 0x36,
    NV_INVALID_PARAM_STRUCT = 0x3A,
    NV_INVALID_PARAMETER = 0x3B,
    NV_NO_MEMORY = 0x51,
    NV_NOT_SUPPORTED = 0x56,
    NV_OBJECT_NOT_FOUND = 0x57,
    NV_OPERATING_SYSTEM = 0x59,
    NV_OVER_CGROUP_LIMIT = 0x8D,
};

enum rm_class {
    CLASS_ROOT = 0x0,
    CLASS_ROOT_UNPRIVILEGED = 0x1,
    CLASS_SYSTEM_MEMORY = 0x3E,
    CLASS_VIDEO_MEMORY = 0x40,
    CLASS_CLIENT = 0x41,
    CLASS_DEVICE = 0x80,
    CLASS_SUBDEVICE = 0x2080,
    CLASS_VIRTUAL_MEMORY = 0x50A0,
    CLASS_CHANNEL_GROUP = 0xA06C,
    CLASS_MIG_SUBSCRIPTION = 0xC637,
    CLASS_MIG_MONITOR = 0xC640,
    CLASS_CHANNEL = 0xC86F,
    CLASS_GRAPHICS = 0xCB97,
    CLASS_COMPUTE = 0xCBC0,
};

enum control {
    CONTROL_ATTACHED_IDS = 0x201,
    CONTROL_ID_INFO = 0x205,
    CONTROL_PCI_INFO = 0x21B,
    CONTROL_UUID = 0x275,
    CONTROL_EXPORT_OBJECT = 0x3D05,
    CONTROL_IMPORT_OBJECT = 0x3D06,
    CONTROL_EXPORT_INFO = 0x3D08,
    CONTROL_CREATE_EXPORT = 0x3D0A,
    CONTROL_EXPORT_OBJECTS = 0x3D0B,
    CONTROL_IMPORT_OBJECTS = 0x3D0C,
    CONTROL_SURFACE_INFO = 0x410110,
    CONTROL_SET_TAG = 0x410120,
    CONTROL_GET_TAG = 0x410121,
    CONTROL_NAME = 0x20800110,
    CONTROL_GID = 0x2080014A,
    CONTROL_PIDS = 0x2080018D,
    CONTROL_PID_INFO = 0x2080018E,
    CONTROL_DISABLE_CHANNELS = 0x2080110B,
    CONTROL_FB_INFO = 0x20801301,
    CONTROL_FB_INFO_V2 = 0x20801303,
    CONTROL_SAMPLES = 0x20802096,
};

#define CONTROL_SET_TIME_SLICE 0xA06C0103U /* in microseconds; too large for an enum */

struct disable_channels {
    uint8_t disables;
    uint32_t count;
    uint8_t only_scheduling, rewinds;
    uint64_t event;
    uint32_t clients[64], channels[64];
};

/* The fields that follow these in RM_ALLOC move with the form and the version: see alloc_layout(). */
struct rm_alloc {
    uint32_t client, parent, handle, class_id;
    uint64_t params;
    uint32_t tail[26];
};

struct rm_free {
    uint32_t client, parent, handle, status;
};

struct rm_control {
    uint32_t client, handle, command, flags;
    uint64_t params;
    uint32_t size, status;
};

struct rm_dup {
    uint32_t client, parent, handle, source_client, source_handle, flags, status;
};

struct rm_share {
    uint32_t client, handle, target, access;
    uint16_t type;
    uint8_t action;
    uint32_t status;
};
enum {
    SHARE_WITH_ALL = 1,
    SHARE_REVOKE = 1
};

struct rm_alloc_memory {
    uint32_t client, parent, handle, class_id, flags;
    uint64_t address, limit;
    uint32_t status, padding;
    int32_t fd;
};

struct rm_alloc_object {
    uint32_t client, parent, handle, class_id, status;
};

struct rm_heap {
    uint32_t client, parent, function, reserved[2], status;
    uint64_t total, free;
    uint8_t data[144];
};

struct rm_transfer {
    uint32_t escape, size;
    uint64_t argument;
};

struct rm_version {
    uint32_t command, reply;
    char text[64];
};

struct rm_card {
    uint8_t valid;
    uint32_t domain;
    uint8_t bus, slot, function;
    uint16_t vendor, product;
    uint32_t gpu_id;
    uint16_t interrupt;
    uint64_t registers, registers_size, bar, bar_size;
    uint32_t minor;
    char name[10];
};

struct memory_params {
    uint32_t owner, type, flags, width, height, pitch, attr, attr2, unused[8];
    uint64_t size, alignment, offset, limit, address;
    uint32_t rest[6];
};
enum {
    MEMORY_FLAG_HANDLE_PROVIDED = 0x4000,
    MEMORY_FLAG_VIRTUAL = 0x80000,
    ATTR_PAGE_SHIFT = 23,
    ATTR_LOCATION_SHIFT = 25,
    ATTR2_HUGE_SHIFT = 20,
};

struct device_params {
    uint32_t instance, rest[13];
};

struct subscription_params {
    uint64_t capability_fd;
    uint32_t swizz_id, padding;
};

struct info_entry {
    uint32_t index, data;
};

struct info_list {
    uint32_t count;
    uint64_t entries;
};

struct fb_info_v2 {
    uint32_t count;
    struct info_entry entries[128];
};

enum fb_index {
    FB_RAM_SIZE = 0x07,
    FB_TOTAL_RAM_SIZE = 0x08,
    FB_HEAP_SIZE = 0x09,
    FB_MAPPABLE_HEAP_SIZE = 0x0A,
    FB_VGPU_TAX = 0x10,
    FB_LARGEST_FREE = 0x12,
    FB_RESERVED_HEAP = 0x15,
    FB_HEAP_FREE = 0x16,
    FB_USABLE_RAM_SIZE = 0x20,
};
enum {
    SURFACE_SIZE = 7,
    SURFACE_APERTURE = 9
};

struct id_info {
    uint32_t gpu_id, flags, instance, rest[5];
};

struct pci_info {
    uint32_t gpu_id, domain;
    uint16_t bus, slot;
};

struct uuid_info {
    uint32_t gpu_id, flags;
    char data[256];
    uint32_t length;
};

struct gid_info {
    uint32_t index, flags, length;
    char data[256];
};
enum {
    UUID_FLAG_BINARY = 2
};

struct name_info {
    uint32_t flags;
    char text[128];
};

struct pid_list {
    uint32_t id_type, id, count, pids[950];
};

enum bucket {
    BYTES_PRIVATE,
    BYTES_SHARED_OWNED,
    BYTES_SHARED_DUPED,
    BUCKETS
};

struct pid_entry {
    uint32_t pid, index, result;
    uint64_t bytes[BUCKETS], protected_bytes[BUCKETS];
    uint32_t compute_instance, gpu_instance;
};

struct pid_info {
    uint32_t count;
    struct pid_entry entries[200];
};

struct samples_header {
    uint32_t type, buffer_size, count, tracker;
};

struct export_object {
    uint32_t type, device, parent, handle;
    int32_t fd;
    uint32_t flags;
};

struct import_object {
    int32_t fd;
    uint32_t type, device, parent, handle;
};

struct create_export {
    uint32_t device;
    uint16_t capacity;
    uint8_t metadata[64];
    int32_t fd;
};

struct export_objects {
    int32_t fd;
    uint32_t device;
    uint16_t capacity;
    uint8_t metadata[64];
    uint32_t handles[512];
    uint16_t count, index;
};

struct import_objects {
    int32_t fd;
    uint32_t parent, handles[128];
    uint8_t types[128];
    uint16_t count, index;
};

struct export_info {
    int32_t fd;
    uint32_t instance, gpu_instance;
    uint8_t rest[68];
};

enum uvm_request {
    UVM_MAP = 33,
    UVM_FREE = 34,
    UVM_UNMAP = 66,
    UVM_VALIDATE = 72,
    UVM_CREATE_RANGE = 73
};

struct uvm_range {
    uint64_t base, length;
    uint32_t status;
};

/* The end of a UVM_MAP request; uvm_map_size() says where that is. */
struct uvm_map_tail {
    int32_t control_fd;
    uint32_t client, handle, status;
};
enum {
    UVM_MAP_MAX_SIZE = 9264
};

_Static_assert(sizeof(struct rm_control) == 32 && sizeof(struct rm_dup) == 28, "layout");
_Static_assert(sizeof(struct rm_share) == 24 && sizeof(struct rm_alloc_memory) == 56, "layout");
_Static_assert(sizeof(struct rm_heap) == 184 && offsetof(struct rm_heap, data) == 40, "layout");
_Static_assert(sizeof(struct rm_card) == 72 && offsetof(struct rm_card, minor) == 56, "layout");
_Static_assert(sizeof(struct memory_params) == 128 && offsetof(struct memory_params, size) == 64, "layout");
_Static_assert(sizeof(struct pid_list) == 3812 && sizeof(struct pid_info) == 14408, "layout");
_Static_assert(sizeof(struct export_objects) == 2128 && sizeof(struct import_objects) == 652, "layout");
_Static_assert(sizeof(struct create_export) == 76 && sizeof(struct export_info) == 80, "layout");

static inline void *to_pointer(uint64_t address)
{
    return (void *)(uintptr_t)address;
}

static inline uint64_t round_up(uint64_t size, uint64_t unit)
{
    return (size + unit - 1) / unit * unit;
}
