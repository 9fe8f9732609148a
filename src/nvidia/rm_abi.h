/* The numbers and byte layouts of the kernel driver's protocol, private to this folder. Fields are read by
 * offset and may be unaligned. Checked against the open kernel modules, releases 515 to 595. */
#pragma once
#include <stdint.h>
#include <string.h>

enum escape {
    ESCAPE_ALLOC_OBJECT = 0x28,
    ESCAPE_FREE = 0x29,
    ESCAPE_CONTROL = 0x2A,
    ESCAPE_ALLOC = 0x2B,
    ESCAPE_DUP = 0x34,
    ESCAPE_SHARE = 0x35,
    ESCAPE_HEAP = 0x4A,
    ESCAPE_CARD_INFO = 0xC8,
    ESCAPE_VERSION = 0xD2,
    ESCAPE_WRAPPED = 0xD3,
};

enum {
    FREE_SIZE = 16,
    FREE_OBJECT = 8,
    FREE_STATUS = 12,

    CONTROL_SIZE = 32,
    CONTROL_OBJECT = 4,
    CONTROL_COMMAND = 8,
    CONTROL_FLAGS = 12,
    CONTROL_PARAMS = 16,
    CONTROL_PARAMS_SIZE = 24,
    CONTROL_STATUS = 28,

    HEAP_SIZE = 184,
    HEAP_PARENT = 4,
    HEAP_FUNCTION = 8,
    HEAP_STATUS = 20,
    HEAP_TOTAL = 24,
    HEAP_FREE = 32,
    HEAP_HANDLE = 44,
    HEAP_LARGEST_FREE = 56,
    HEAP_FUNCTION_FREE = 3,
    HEAP_FUNCTION_INFO = 5,
};

enum control {
    CONTROL_ATTACHED_IDS = 0x201,
    CONTROL_ID_INFO = 0x205,
    CONTROL_UUID_OF_ID = 0x275,
    CONTROL_SHARE_OBJECT = 0xD06,
    CONTROL_EXPORT_ONE = 0x3D05,
    CONTROL_IMPORT_ONE = 0x3D06,
    CONTROL_EXPORT_MANY = 0x3D0B,
    CONTROL_IMPORT_MANY = 0x3D0C,
    CONTROL_SURFACE_INFO = 0x410110,
    CONTROL_SET_TAG = 0x410120,
    CONTROL_GET_TAG = 0x410121,
    CONTROL_PIDS = 0x2080018D,
    CONTROL_PID_INFO = 0x2080018E,
    CONTROL_MEMORY_INFO = 0x20801301,
    CONTROL_MEMORY_INFO_INLINE = 0x20801303,
    CONTROL_SAMPLES = 0x20802096,
};

/* Entries of the memory queries, in KiB. */
enum memory_index {
    MEMORY_RAM = 0x07,
    MEMORY_TOTAL_RAM = 0x08,
    MEMORY_HEAP = 0x09,
    MEMORY_MAPPABLE_HEAP = 0x0A,
    MEMORY_VGPU_TAX = 0x10,
    MEMORY_LARGEST_FREE = 0x12,
    MEMORY_FREE = 0x16,
    MEMORY_USABLE_RAM = 0x20,
    MEMORY_PROTECTED_TOTAL = 0x33,
    MEMORY_PROTECTED_FREE = 0x34,
};

enum {
    STATUS_OK = 0,
    STATUS_NO_MEMORY = 0x51,
    STATUS_CGROUP_LIMIT = 0x8D
};

/* Every generation's compute class ends in C0, and its 3D class in 97. */
static inline int is_engine_class(uint32_t class_id, uint8_t ending)
{
    return class_id >= 0x9000 && class_id <= 0xFFFF && (uint8_t)class_id == ending;
}
enum {
    COMPUTE_CLASS_ENDING = 0xC0,
    GRAPHICS_CLASS_ENDING = 0x97
};

#define WIRE_FIELD(name, type)                                           \
    static inline type get_##name(const void *base, size_t offset)       \
    {                                                                    \
        type value;                                                      \
        memcpy(&value, (const char *)base + offset, sizeof value);       \
        return value;                                                    \
    }                                                                    \
    static inline void put_##name(void *base, size_t offset, type value) \
    {                                                                    \
        memcpy((char *)base + offset, &value, sizeof value);             \
    }
WIRE_FIELD(u16, uint16_t)
WIRE_FIELD(u32, uint32_t)
WIRE_FIELD(u64, uint64_t)

static inline unsigned char *get_pointer(const void *base, size_t offset)
{
    return (unsigned char *)(uintptr_t)get_u64(base, offset);
}
