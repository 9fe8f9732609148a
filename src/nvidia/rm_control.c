#include "nvidia/rm_control.h"

#include <unistd.h>

#include "nvidia/rm_abi.h"
#include "nvidia/rm_ioctl.h"
#include "util/math.h"

enum {
    CARD_SIZE = 72,
    CARD_DOMAIN = 4,
    CARD_BUS = 8,
    CARD_SLOT = 9,
    CARD_GPU_ID = 16,
    CARD_MINOR = 56,
    UUID_AS_BYTES = 2,
    SURFACE_PAGES = 7,
    SURFACE_APERTURE = 9,
    APERTURE_VIDEO = 2,
};

static bool control(struct rm_client rm, uint32_t object, uint32_t command, void *params, uint32_t size)
{
    unsigned char body[CONTROL_SIZE] = {0};
    put_u32(body, 0, rm.client);
    put_u32(body, CONTROL_OBJECT, object);
    put_u32(body, CONTROL_COMMAND, command);
    put_u64(body, CONTROL_PARAMS, (uintptr_t)params);
    put_u32(body, CONTROL_PARAMS_SIZE, size);
    return rm_ioctl(rm.fd, ESCAPE_CONTROL, body, sizeof body) && get_u32(body, CONTROL_STATUS) == STATUS_OK;
}

static bool find_gpu_id(struct rm_client rm, uint32_t device_instance, uint32_t *gpu_id)
{
    uint32_t attached[NV_MAX_DEVICES] = {0};
    if (!control(rm, rm.client, CONTROL_ATTACHED_IDS, attached, sizeof attached))
        return false;
    for (int i = 0; i < NV_MAX_DEVICES && attached[i] != UINT32_MAX; i++) {
        uint32_t info[8] = { *gpu_id = attached[i]};
        if (control(rm, rm.client, CONTROL_ID_INFO, info, sizeof info) && info[2] == device_instance)
            return true;
    }
    return false;
}

static uint64_t pci_address(const unsigned char *card)
{
    return (uint64_t)get_u32(card, CARD_DOMAIN) << 16 | card[CARD_BUS] << 8 | card[CARD_SLOT];
}

static bool may_open(const unsigned char *card)
{
    char node[32];
    return card[0] && str_format(node, sizeof node, "/dev/nvidia%u", get_u32(card, CARD_MINOR)) &&
           access(node, R_OK) == 0;
}

int32_t rm_nvml_index(int fd, uint32_t gpu_id)
{
    unsigned char cards[NV_MAX_DEVICES][CARD_SIZE] = {{0}};
    const unsigned char *own = NULL;
    if (!rm_ioctl(fd, ESCAPE_CARD_INFO, cards, sizeof cards))
        return -1;
    for (int i = 0; i < NV_MAX_DEVICES; i++)
        if (cards[i][0] && get_u32(cards[i], CARD_GPU_ID) == gpu_id)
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
    uint32_t answer[67] = {gpu_id, UUID_AS_BYTES};
    if (!control(rm, rm.client, CONTROL_UUID_OF_ID, answer, sizeof answer))
        return false;
    memcpy(uuid, &answer[2], 16);
    return true;
}

bool rm_gpu_identity(struct rm_client rm, uint32_t device_instance, uint32_t *driver_id, uint8_t uuid[16])
{
    return find_gpu_id(rm, device_instance, driver_id) && find_uuid(rm, *driver_id, uuid);
}

size_t rm_list_gpus(struct rm_client rm, struct gpu_id ids[NV_MAX_DEVICES])
{
    unsigned char cards[NV_MAX_DEVICES][CARD_SIZE] = {{0}};
    size_t count = 0;
    if (!rm_ioctl(rm.fd, ESCAPE_CARD_INFO, cards, sizeof cards))
        return 0;
    for (int i = 0; i < NV_MAX_DEVICES; i++) {
        if (!may_open(cards[i]))
            continue;
        struct gpu_id *id = &ids[count++];
        uint32_t gpu_id = get_u32(cards[i], CARD_GPU_ID);
        *id = (struct gpu_id){.index = rm_nvml_index(rm.fd, gpu_id)};
        find_uuid(rm, gpu_id, id->uuid); /* one that nobody has started tells none */
    }
    return count;
}

static uint32_t memory_info_size(unsigned release)
{
    return release >= 580 ? 1028 : release >= 560 ? 460 : release >= 545 ? 444 : 436;
}

bool rm_gpu_memory(struct rm_client rm, uint32_t device, uint32_t subdevice, uint64_t *size,
                   uint64_t *free_bytes)
{
    unsigned release = driver_release(rm.fd);
    uint32_t list[257] = {2, MEMORY_HEAP, 0, MEMORY_FREE, 0};
    if (subdevice && release &&
        control(rm, subdevice, CONTROL_MEMORY_INFO_INLINE, list, memory_info_size(release))) {
        *size = list[2] * KIB;
        *free_bytes = list[4] * KIB;
        return true;
    }
    unsigned char body[HEAP_SIZE] = {0};
    put_u32(body, 0, rm.client);
    put_u32(body, HEAP_PARENT, device);
    put_u32(body, HEAP_FUNCTION, HEAP_FUNCTION_INFO);
    if (!rm_ioctl(rm.fd, ESCAPE_HEAP, body, sizeof body) || get_u32(body, HEAP_STATUS) != STATUS_OK)
        return false;
    *size = get_u64(body, HEAP_TOTAL);
    *free_bytes = get_u64(body, HEAP_FREE);
    return true;
}

uint64_t rm_video_memory_size(struct rm_client rm, uint32_t handle)
{
    uint32_t list[] = {SURFACE_PAGES, 0, SURFACE_APERTURE, 0};
    uint64_t params[] = {2, (uintptr_t)list};
    bool is_video =
        control(rm, handle, CONTROL_SURFACE_INFO, params, sizeof params) && list[3] == APERTURE_VIDEO;
    return is_video ? list[1] * (4 * KIB) : 0;
}

uint32_t rm_get_or_set_tag(struct rm_client rm, uint32_t handle, uint32_t proposal)
{
    uint32_t tag = 0;
    if (!control(rm, handle, CONTROL_GET_TAG, &tag, sizeof tag))
        return 0;
    return tag ? tag : control(rm, handle, CONTROL_SET_TAG, &proposal, sizeof proposal) ? proposal : 0;
}

void rm_free(struct rm_client rm, uint32_t handle)
{
    unsigned char body[FREE_SIZE] = {0};
    put_u32(body, 0, rm.client);
    put_u32(body, FREE_OBJECT, handle);
    rm_ioctl(rm.fd, ESCAPE_FREE, body, sizeof body);
}
