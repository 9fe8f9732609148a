#include "nvidia/rm_control.h"

#include <stdlib.h>
#include <unistd.h>

#include "nvidia/rm_abi.h"
#include "nvidia/rm_ioctl.h"
#include "util/file.h"
#include "util/math.h"
#include "util/proc.h"

static bool control(struct rm_client rm, uint32_t object, uint32_t command, void *params, uint32_t size)
{
    unsigned char body[NVOS54_SIZEOF] = {0};
    put_u32(body, NVOS_hRoot, rm.client);
    put_u32(body, NVOS54_hObject, object);
    put_u32(body, NVOS54_cmd, command);
    put_u64(body, NVOS54_params, (uintptr_t)params);
    put_u32(body, NVOS54_paramsSize, size);
    return rm_ioctl(rm.fd, NV_ESC_RM_CONTROL, body, sizeof body) && get_u32(body, NVOS54_status) == NV_OK;
}

static bool find_instance(struct rm_client rm, uint32_t gpu_id, uint32_t *device_instance)
{
    struct {
        uint32_t gpuId, gpuFlags, deviceInstance, unused[5];
    } info = {.gpuId = gpu_id};
    bool is_found = control(rm, rm.client, NV0000_CTRL_CMD_GPU_GET_ID_INFO_V2, &info, sizeof info);
    *device_instance = info.deviceInstance;
    return is_found;
}

static bool find_gpu_id(struct rm_client rm, uint32_t device_instance, uint32_t *gpu_id)
{
    uint32_t attached[NV_MAX_DEVICES] = {0};
    if (!control(rm, rm.client, NV0000_CTRL_CMD_GPU_GET_ATTACHED_IDS, attached, sizeof attached))
        return false;
    for (int i = 0; i < NV_MAX_DEVICES && attached[i] != UINT32_MAX; i++) {
        uint32_t instance;
        *gpu_id = attached[i];
        if (find_instance(rm, *gpu_id, &instance) && instance == device_instance)
            return true;
    }
    return false;
}

static uint64_t pci_address(const unsigned char *card)
{
    return (uint64_t)get_u32(card, CARD_INFO_domain) << 16 | card[CARD_INFO_bus] << 8 | card[CARD_INFO_slot];
}

static bool may_open(const unsigned char *card)
{
    char node[32];
    return card[CARD_INFO_valid] &&
           str_format(node, sizeof node, "/dev/nvidia%u", get_u32(card, CARD_INFO_minor_number)) &&
           access(node, R_OK) == 0;
}

int32_t rm_nvml_index(int fd, uint32_t gpu_id)
{
    unsigned char cards[NV_MAX_DEVICES][CARD_INFO_SIZEOF] = {{0}};
    const unsigned char *own = NULL;
    if (!rm_ioctl(fd, NV_ESC_CARD_INFO, cards, sizeof cards))
        return -1;
    for (int i = 0; i < NV_MAX_DEVICES; i++)
        if (cards[i][CARD_INFO_valid] && get_u32(cards[i], CARD_INFO_gpu_id) == gpu_id)
            own = cards[i];
    if (!own)
        return -1;
    int32_t index = 0;
    for (int i = 0; i < NV_MAX_DEVICES; i++)
        index += pci_address(cards[i]) < pci_address(own) && may_open(cards[i]);
    return index;
}

static bool find_uuid(struct rm_client rm, uint32_t gpu_id, uint8_t uuid[16])
{
    struct {
        uint32_t gpuId, flags;
        uint8_t gpuUuid[256];
        uint32_t uuidStrLen;
    } params = {.gpuId = gpu_id, .flags = NV0000_CTRL_CMD_GPU_GET_UUID_FROM_GPU_ID_FLAGS_FORMAT_BINARY};
    if (!control(rm, rm.client, NV0000_CTRL_CMD_GPU_GET_UUID_FROM_GPU_ID, &params, sizeof params))
        return false;
    memcpy(uuid, params.gpuUuid, 16);
    return true;
}

bool rm_gpu_identity(struct rm_client rm, uint32_t device_instance, uint32_t *driver_id, uint8_t uuid[16])
{
    return find_gpu_id(rm, device_instance, driver_id) && find_uuid(rm, *driver_id, uuid);
}

size_t rm_list_gpus(struct rm_client rm, struct gpu_id ids[NV_MAX_DEVICES])
{
    unsigned char cards[NV_MAX_DEVICES][CARD_INFO_SIZEOF] = {{0}};
    size_t count = 0;
    if (!rm_ioctl(rm.fd, NV_ESC_CARD_INFO, cards, sizeof cards))
        return 0;
    for (int i = 0; i < NV_MAX_DEVICES; i++) {
        if (!may_open(cards[i]))
            continue;
        struct gpu_id *id = &ids[count++];
        uint32_t gpu_id = get_u32(cards[i], CARD_INFO_gpu_id);
        *id = (struct gpu_id){.index = rm_nvml_index(rm.fd, gpu_id)};
        find_uuid(rm, gpu_id, id->uuid); /* fails for a GPU that no client has attached */
    }
    return count;
}

int rm_open_gpu(struct rm_client rm, const uint8_t uuid[16], uint32_t *minor, uint32_t *device_instance)
{
    unsigned char cards[NV_MAX_DEVICES][CARD_INFO_SIZEOF] = {{0}};
    if (!rm_ioctl(rm.fd, NV_ESC_CARD_INFO, cards, sizeof cards))
        return -1;
    /* Opening a GPU that nobody uses initialises it, which is slow; but until then it tells no UUID. */
    for (int i = 0; i < 2 * NV_MAX_DEVICES; i++) {
        const unsigned char *card = cards[i % NV_MAX_DEVICES];
        uint32_t gpu_id = get_u32(card, CARD_INFO_gpu_id);
        uint8_t found[16];
        if (!may_open(card) ||
            (find_uuid(rm, gpu_id, found) ? memcmp(found, uuid, sizeof found) != 0 : i < NV_MAX_DEVICES))
            continue;
        char node[32];
        *minor = get_u32(card, CARD_INFO_minor_number);
        str_format(node, sizeof node, "/dev/nvidia%u", *minor);
        int fd = file_open(node, O_RDWR, 0);
        if (fd >= 0 && find_uuid(rm, gpu_id, found) && memcmp(found, uuid, sizeof found) == 0 &&
            rm_ioctl(fd, NV_ESC_REGISTER_FD, &rm.fd, sizeof rm.fd) &&
            find_instance(rm, gpu_id, device_instance))
            return fd;
        file_close(fd);
    }
    return -1;
}

/* An entry of the lists that FB_GET_INFO and GET_SURFACE_INFO fill in. */
struct info_entry {
    uint32_t index, data;
};

static uint32_t memory_info_size(unsigned release)
{
    return release >= 580 ? 1028 : release >= 560 ? 460 : release >= 545 ? 444 : 436;
}

bool rm_gpu_memory(struct rm_client rm, uint32_t device, uint32_t subdevice, uint64_t *size,
                   uint64_t *free_bytes)
{
    unsigned release = driver_release(rm.fd);
    struct {
        uint32_t count;
        struct info_entry list[128];
    } params = {
        2, {{.index = NV2080_CTRL_FB_INFO_INDEX_HEAP_SIZE}, {.index = NV2080_CTRL_FB_INFO_INDEX_HEAP_FREE}}};
    if (subdevice && release &&
        control(rm, subdevice, NV2080_CTRL_CMD_FB_GET_INFO_V2, &params, memory_info_size(release))) {
        *size = params.list[0].data * KIB;
        *free_bytes = params.list[1].data * KIB;
        return true;
    }
    unsigned char body[NVOS32_SIZEOF] = {0};
    put_u32(body, NVOS_hRoot, rm.client);
    put_u32(body, NVOS32_hObjectParent, device);
    put_u32(body, NVOS32_function, NVOS32_FUNCTION_INFO);
    if (!rm_ioctl(rm.fd, NV_ESC_RM_VID_HEAP_CONTROL, body, sizeof body) ||
        get_u32(body, NVOS32_status) != NV_OK)
        return false;
    *size = get_u64(body, NVOS32_total);
    *free_bytes = get_u64(body, NVOS32_free);
    return true;
}

static size_t read_process_bytes(struct rm_client rm, uint32_t subdevice, const unsigned char *pids,
                                 size_t count, struct rm_process *processes)
{
    unsigned char *params = calloc(1, GET_PID_INFO_SIZEOF);
    if (!params)
        return 0;
    unsigned char *entries = params + GET_PID_INFO_pidInfoList;
    put_u32(params, GET_PID_INFO_pidInfoListCount, count);
    for (size_t i = 0; i < count; i++)
        put_u32(entries + i * PID_INFO_SIZEOF, PID_INFO_pid, get_u32(pids, 4 * i));
    size_t found = 0;
    bool is_read = control(rm, subdevice, NV2080_CTRL_CMD_GPU_GET_PID_INFO, params, GET_PID_INFO_SIZEOF);
    for (const unsigned char *entry = entries; is_read && entry < entries + count * PID_INFO_SIZEOF;
         entry += PID_INFO_SIZEOF) {
        uint64_t bytes = get_u64(entry, PID_INFO_memPrivate) + get_u64(entry, PID_INFO_memSharedOwned) +
                         get_u64(entry, PID_INFO_protectedMemPrivate) +
                         get_u64(entry, PID_INFO_protectedMemSharedOwned);
        if (bytes && get_u32(entry, PID_INFO_result) == NV_OK)
            processes[found++] = (struct rm_process){(int32_t)get_u32(entry, PID_INFO_pid), bytes};
    }
    free(params);
    return found;
}

struct rm_process *rm_list_processes(struct rm_client rm, uint32_t subdevice, size_t *count)
{
    unsigned char params[GET_PIDS_SIZEOF] = {0};
    put_u32(params, GET_PIDS_idType, NV2080_CTRL_GPU_GET_PIDS_ID_TYPE_CLASS);
    put_u32(params, GET_PIDS_id, NV20_SUBDEVICE_0);
    *count = 0;
    /* Older releases go by host PIDs, which would name the wrong processes here. */
    if ((driver_release(rm.fd) < 565 && !process_namespace_is_the_hosts()) ||
        !control(rm, subdevice, NV2080_CTRL_CMD_GPU_GET_PIDS, params, sizeof params))
        return NULL;
    size_t listed = min_u64(get_u32(params, GET_PIDS_pidTblCount), NV2080_CTRL_GPU_GET_PIDS_MAX_COUNT);
    struct rm_process *processes = calloc(listed + 1, sizeof *processes);
    for (size_t first = 0; processes && first < listed; first += NV2080_CTRL_GPU_GET_PID_INFO_MAX_COUNT)
        *count += read_process_bytes(rm, subdevice, params + GET_PIDS_pidTbl + 4 * first,
                                     min_u64(listed - first, NV2080_CTRL_GPU_GET_PID_INFO_MAX_COUNT),
                                     processes + *count);
    return processes;
}

uint64_t rm_video_memory_size(struct rm_client rm, uint32_t handle, bool is_unified)
{
    struct info_entry list[] = {{.index = NV0041_CTRL_SURFACE_INFO_INDEX_PHYS_SIZE},
                                {.index = NV0041_CTRL_SURFACE_INFO_INDEX_ADDR_SPACE_TYPE}};
    uint64_t params[] = {COUNT_OF(list), (uintptr_t)list};
    bool is_video = control(rm, handle, NV0041_CTRL_CMD_GET_SURFACE_INFO, params, sizeof params) &&
                    (is_unified || list[1].data == NV0000_CTRL_CMD_CLIENT_GET_ADDR_SPACE_TYPE_VIDMEM);
    return is_video ? (uint64_t)list[0].data * NV0041_CTRL_SURFACE_INFO_PHYS_SIZE_SCALE_FACTOR : 0;
}

uint32_t rm_get_or_set_tag(struct rm_client rm, uint32_t handle, uint32_t proposal)
{
    uint32_t tag = 0;
    if (!control(rm, handle, NV0041_CTRL_CMD_GET_TAG, &tag, sizeof tag))
        return 0;
    return tag                                                                        ? tag
           : control(rm, handle, NV0041_CTRL_CMD_SET_TAG, &proposal, sizeof proposal) ? proposal
                                                                                      : 0;
}

void rm_free(struct rm_client rm, uint32_t handle)
{
    unsigned char body[NVOS00_SIZEOF] = {0};
    put_u32(body, NVOS_hRoot, rm.client);
    put_u32(body, NVOS00_hObjectOld, handle);
    rm_ioctl(rm.fd, NV_ESC_RM_FREE, body, sizeof body);
}

bool rm_set_time_slice(struct rm_client rm, uint32_t group, uint64_t microseconds)
{
    return control(rm, group, NVA06C_CTRL_CMD_SET_TIMESLICE, &microseconds, TIMESLICE_SIZEOF);
}

bool rm_disable_channels(struct rm_client rm, const struct rm_channels *channels, bool is_disabled)
{
    unsigned char params[DISABLE_CHANNELS_SIZEOF] = {
        [DISABLE_CHANNELS_bDisable] = is_disabled, [DISABLE_CHANNELS_bOnlyDisableScheduling] = true};
    put_u32(params, DISABLE_CHANNELS_numChannels, channels->count);
    for (size_t i = 0; i < channels->count; i++) {
        put_u32(params, DISABLE_CHANNELS_hClientList + i * sizeof(uint32_t), rm.client);
        put_u32(params, DISABLE_CHANNELS_hChannelList + i * sizeof(uint32_t), channels->handles[i]);
    }
    return control(rm, channels->subdevice, NV2080_CTRL_CMD_FIFO_DISABLE_CHANNELS, params, sizeof params);
}
