/* The ABI of NVIDIA's resource manager (RM), private to this folder and checked against the open kernel
 * modules. Constants have NVIDIA's names. A field's byte offset is named STRUCT_field after NVIDIA's struct,
 * and the struct's size STRUCT_SIZEOF. Fields may be unaligned. */
#pragma once
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* The ioctl numbers, which NVIDIA calls escapes, and the struct that each takes. */
enum {
    NV_ESC_RM_ALLOC_MEMORY = 0x27,     /* NVOS02, sent to /dev/nvidiaN */
    NV_ESC_RM_ALLOC_OBJECT = 0x28,     /* NVOS05 */
    NV_ESC_RM_FREE = 0x29,             /* NVOS00 */
    NV_ESC_RM_CONTROL = 0x2A,          /* NVOS54 */
    NV_ESC_RM_ALLOC = 0x2B,            /* NVOS21 or NVOS64 */
    NV_ESC_RM_DUP_OBJECT = 0x34,       /* NVOS55 */
    NV_ESC_RM_SHARE = 0x35,            /* NVOS57 */
    NV_ESC_RM_VID_HEAP_CONTROL = 0x4A, /* NVOS32 */
    NV_ESC_CARD_INFO = 0xC8,           /* nv_ioctl_card_info_t[] */
    NV_ESC_REGISTER_FD = 0xC9,         /* the control file's descriptor, sent to /dev/nvidiaN */
    NV_ESC_CHECK_VERSION_STR = 0xD2,   /* nv_ioctl_rm_api_version_t */
    NV_ESC_IOCTL_XFER_CMD = 0xD3,      /* nv_ioctl_xfer_t, which wraps any other */
};

// clang-format off
enum {
    NVOS_hRoot = 0, /* every NVOS struct starts with the client */

    NVOS00_SIZEOF = 16, NVOS00_hObjectOld = 8, NVOS00_status = 12,
    NVOS02_SIZEOF = 56, NVOS02_limit = 32, NVOS02_status = 40, /* with a descriptor; it starts like NVOS21 */
    NVOS05_SIZEOF = 20, NVOS05_status = 16, /* the other fields are those of NVOS21 */
    NVOS21_hObjectParent = 4, NVOS21_hObjectNew = 8, NVOS21_hClass = 12, NVOS21_pAllocParms = 16,
    NVOS32_SIZEOF = 184, NVOS32_hObjectParent = 4, NVOS32_function = 8, NVOS32_status = 20, NVOS32_total = 24,
        NVOS32_free = 32, NVOS32_hMemory = 44, NVOS32_flags = 52, NVOS32_Info_size = 56,
        NVOS32_Tiled_height = 56, NVOS32_Tiled_pitch = 60,
        NVOS32_Depth_depth = 56, NVOS32_Depth_width = 60, NVOS32_Depth_height = 64,
    NVOS54_SIZEOF = 32, NVOS54_hObject = 4, NVOS54_cmd = 8, NVOS54_flags = 12, NVOS54_params = 16,
        NVOS54_paramsSize = 24, NVOS54_status = 28,
    NVOS55_SIZEOF = 28, NVOS55_hParent = 4, NVOS55_hObject = 8, NVOS55_hClientSrc = 12, NVOS55_hObjectSrc = 16,
        NVOS55_status = 24,
    NVOS57_SIZEOF = 24, NVOS57_hObject = 4, NVOS57_status = 20,
    NVOS64_SIZEOF_MAX = 48,
    CARD_INFO_SIZEOF = 72, CARD_INFO_valid = 0, CARD_INFO_domain = 4, CARD_INFO_bus = 8, CARD_INFO_slot = 9,
        CARD_INFO_gpu_id = 16, CARD_INFO_minor_number = 56,
    API_VERSION_SIZEOF = 72, API_VERSION_cmd = 0, API_VERSION_versionString = 8,
    XFER_SIZEOF = 16, XFER_cmd = 0, XFER_size = 4, XFER_ptr = 8,

    /* The parameters of classes. */
    NV0080_ALLOC_SIZEOF = 56, NV0080_ALLOC_deviceId = 0, NV0080_ALLOC_hClientShare = 4,
    NVC637_ALLOCATION_SIZEOF = 16, NVC637_ALLOCATION_capDescriptor = 0, NVC637_ALLOCATION_swizzId = 8,
    NV_MEMORY_ALLOCATION_SIZEOF = 128, NV_MEMORY_ALLOCATION_attr = 24, NV_MEMORY_ALLOCATION_attr2 = 28,
        NV_MEMORY_ALLOCATION_owner = 0, NV_MEMORY_ALLOCATION_flags = 8, NV_MEMORY_ALLOCATION_size = 64,

    /* The parameters of controls. */
    SHARE_OBJECT_hObject = 0,
    TIMESLICE_SIZEOF = 8, TIMESLICE_timesliceUs = 0,
    DISABLE_CHANNELS_SIZEOF = 536, DISABLE_CHANNELS_bDisable = 0, DISABLE_CHANNELS_numChannels = 4,
        DISABLE_CHANNELS_bOnlyDisableScheduling = 8, DISABLE_CHANNELS_hClientList = 24, DISABLE_CHANNELS_hChannelList = 280,
    FB_GET_INFO_SIZEOF = 16, FB_GET_INFO_fbInfoListSize = 0, FB_GET_INFO_fbInfoList = 8,
        FB_GET_INFO_V2_fbInfoList = 4,
    FB_INFO_SIZEOF = 8, FB_INFO_index = 0, FB_INFO_data = 4,
    GET_PIDS_SIZEOF = 3812, GET_PIDS_idType = 0, GET_PIDS_id = 4, GET_PIDS_pidTblCount = 8, GET_PIDS_pidTbl = 12,
    GET_PID_INFO_SIZEOF = 14408, GET_PID_INFO_pidInfoListCount = 0, GET_PID_INFO_pidInfoList = 8,
    PID_INFO_SIZEOF = 72, PID_INFO_pid = 0, PID_INFO_result = 8, PID_INFO_memPrivate = 16,
        PID_INFO_memSharedOwned = 24, PID_INFO_protectedMemPrivate = 40, PID_INFO_protectedMemSharedOwned = 48,
        PID_INFO_smcSubscription = 64,
    UTIL_SAMPLES_samples = 16, UTIL_SAMPLE_fb = 8, /* the first of a sample's engines */
    ENGINE_UTIL_util = 0, ENGINE_UTIL_procId = 8, ENGINE_UTIL_subProcessName = 16, ENGINE_UTIL_pOsPidInfo = 120,
};
// clang-format on

enum {
    NV01_ROOT = 0x0,
    NV01_ROOT_NON_PRIV = 0x1,
    NV01_MEMORY_SYSTEM = 0x3E,
    NV01_MEMORY_LOCAL_USER = 0x40,
    NV01_ROOT_CLIENT = 0x41,
    NV01_DEVICE_0 = 0x80,
    NV20_SUBDEVICE_0 = 0x2080,
    KEPLER_CHANNEL_GROUP_A = 0xA06C,
    AMPERE_SMC_PARTITION_REF = 0xC637,
};

/* Some classes have a new number in each GPU generation, but always the same low byte. */
enum class_family {
    CLASS_FAMILY_CHANNEL = 0x6F, /* such as HOPPER_CHANNEL_GPFIFO_A */
    CLASS_FAMILY_3D = 0x97,      /* HOPPER_A */
    CLASS_FAMILY_COMPUTE = 0xC0, /* HOPPER_COMPUTE_A */
};

static inline bool class_is_in_family(uint32_t class_id, enum class_family family)
{
    return class_id >= 0x9000 && class_id <= 0xFFFF && (uint8_t)class_id == family;
}

enum {
    NV0000_CTRL_CMD_GPU_GET_ATTACHED_IDS = 0x201,
    NV0000_CTRL_CMD_GPU_GET_ID_INFO_V2 = 0x205,
    NV0000_CTRL_CMD_GPU_GET_UUID_FROM_GPU_ID = 0x275,
    NV0000_CTRL_CMD_CLIENT_SHARE_OBJECT = 0xD06,
    NV0000_CTRL_CMD_OS_UNIX_EXPORT_OBJECT_TO_FD = 0x3D05,
    NV0000_CTRL_CMD_OS_UNIX_IMPORT_OBJECT_FROM_FD = 0x3D06,
    NV0000_CTRL_CMD_OS_UNIX_EXPORT_OBJECTS_TO_FD = 0x3D0B,
    NV0000_CTRL_CMD_OS_UNIX_IMPORT_OBJECTS_FROM_FD = 0x3D0C,
    NV0041_CTRL_CMD_GET_SURFACE_INFO = 0x410110,
    NV0041_CTRL_CMD_SET_TAG = 0x410120,
    NV0041_CTRL_CMD_GET_TAG = 0x410121,
    NV2080_CTRL_CMD_GPU_GET_PIDS = 0x2080018D,
    NV2080_CTRL_CMD_GPU_GET_PID_INFO = 0x2080018E,
    NV2080_CTRL_CMD_FIFO_DISABLE_CHANNELS = 0x2080110B,
    NV2080_CTRL_CMD_FB_GET_INFO = 0x20801301,
    NV2080_CTRL_CMD_FB_GET_INFO_V2 = 0x20801303,
    NV2080_CTRL_CMD_PERF_GET_GPUMON_PERFMON_UTIL_SAMPLES_V2 = 0x20802096,
};

#define NVA06C_CTRL_CMD_SET_TIMESLICE 0xA06C0103U /* too large for an enum */

/* The values of these entries are in KiB. */
enum {
    NV2080_CTRL_FB_INFO_INDEX_RAM_SIZE = 0x07,
    NV2080_CTRL_FB_INFO_INDEX_TOTAL_RAM_SIZE = 0x08,
    NV2080_CTRL_FB_INFO_INDEX_HEAP_SIZE = 0x09,
    NV2080_CTRL_FB_INFO_INDEX_MAPPABLE_HEAP_SIZE = 0x0A,
    NV2080_CTRL_FB_INFO_INDEX_FB_TAX_SIZE_KB = 0x10,
    NV2080_CTRL_FB_INFO_INDEX_LARGEST_FREE_REGION_SIZE_KB = 0x12,
    NV2080_CTRL_FB_INFO_INDEX_HEAP_FREE = 0x16,
    NV2080_CTRL_FB_INFO_INDEX_USABLE_RAM_SIZE = 0x20,
    NV2080_CTRL_FB_INFO_INDEX_PROTECTED_MEM_SIZE_TOTAL_KB = 0x33,
    NV2080_CTRL_FB_INFO_INDEX_PROTECTED_MEM_SIZE_FREE_KB = 0x34,
};

enum {
    NV_OK = 0,
    NV_ERR_NO_MEMORY = 0x51,
    STATUS_CGROUP_LIMIT = 0x8D, /* our name: the driver's own cgroup limit is reached, from release 615 */

    NVOS32_FUNCTION_ALLOC_DEPTH_WIDTH_HEIGHT = 1, /* up to release 525 */
    NVOS32_FUNCTION_ALLOC_SIZE = 2,
    NVOS32_FUNCTION_FREE = 3,
    NVOS32_FUNCTION_INFO = 5,
    NVOS32_FUNCTION_ALLOC_TILED_PITCH_HEIGHT = 6,
    NVOS32_FUNCTION_ALLOC_SIZE_RANGE = 14,
    NVOS32_ALLOC_FLAGS_MAP_NOT_REQUIRED = 0x8000,
    NVOS32_ALLOC_FLAGS_PERSISTENT_VIDMEM = 0x10000,
    NVOS32_ALLOC_FLAGS_VIRTUAL = 0x80000,
    NVOS32_ATTR_PAGE_SIZE_HUGE = 3 << 23,
    NVOS32_ATTR_PHYSICALITY_ALLOW_NONCONTIGUOUS = 3 << 27,
    NVOS32_ATTR_LOCATION_VIDMEM = 0,
    NVOS32_ATTR_COHERENCY_CACHED = 1,
    NVOS54_FLAGS_FINN_SERIALIZED = 0x4,
    NVOS64_FLAGS_FINN_SERIALIZED = 0x1,

    NV_ABSOLUTE_MAX_IOCTL_SIZE = 16384,
    NV_RM_API_VERSION_CMD_QUERY = '2',
    NV0000_CTRL_CMD_GPU_GET_UUID_FROM_GPU_ID_FLAGS_FORMAT_BINARY = 2,
    NV0000_CTRL_CMD_CLIENT_GET_ADDR_SPACE_TYPE_VIDMEM = 2,
    NV0041_CTRL_SURFACE_INFO_INDEX_PHYS_SIZE = 7,
    NV0041_CTRL_SURFACE_INFO_INDEX_ADDR_SPACE_TYPE = 9,
    NV0041_CTRL_SURFACE_INFO_PHYS_SIZE_SCALE_FACTOR = 4096,
    NV2080_CTRL_GPU_GET_PIDS_ID_TYPE_CLASS = 0,
    NV2080_CTRL_GPU_GET_PIDS_MAX_COUNT = 950,
    NV2080_CTRL_GPU_GET_PID_INFO_MAX_COUNT = 200,
};

#define NVOS32_ATTR_PAGE_SIZE(attr) ((attr) >> 23 & 3)
#define NVOS32_ATTR_LOCATION(attr) ((attr) >> 25 & 3)
#define NVOS32_ATTR_COHERENCY(attr) ((attr) >> 29 & 7)
#define NVOS32_ATTR2_PAGE_SIZE_HUGE(attr2) ((attr2) >> 20 & 3)

/* The requests to /dev/nvidia-uvm that take video memory for the driver's own use. */
enum {
    UVM_REGISTER_GPU_VASPACE = 25,
    UVM_REGISTER_CHANNEL = 27,
    UVM_MAP_EXTERNAL_ALLOCATION = 33,
    UVM_REGISTER_GPU = 37,
    UVM_MAP_DYNAMIC_PARALLELISM_REGION = 65,
    UVM_ALLOC_SEMAPHORE_POOL = 68,
};

/* NV_ESC_RM_ALLOC's struct differs between releases. An offset of 0 means that it has no such field. */
struct alloc_layout {
    uint32_t size;
    unsigned first_release, last_release;
    uint8_t status, flags, params_size;
};

/* The installed release's layout of this size, or with a size of 0 its first. NULL if it has none. */
const struct alloc_layout *rm_alloc_layout(int fd, uint32_t size);

#define ACCESSORS(name, type)                                            \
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
ACCESSORS(u16, uint16_t)
ACCESSORS(u32, uint32_t)
ACCESSORS(u64, uint64_t)

static inline unsigned char *get_pointer(const void *base, size_t offset)
{
    return (unsigned char *)(uintptr_t)get_u64(base, offset);
}
