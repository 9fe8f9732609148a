#include "rm.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

/* A library opened with RTLD_DEEPBIND binds to libc's own ioctl, which would reach a real driver but passes
 * by the simulator's preload. Linux then finds only a plain file. */
int rm_ioctl(int fd, unsigned long request, void *argument)
{
    int result = ioctl(fd, request, argument);
    int node = result < 0 && errno == ENOTTY ? gpusim_node_of_fd(fd) : NODE_NONE;
    return node == NODE_NONE ? result : gpusim_ioctl(fd, node, request, argument);
}

/* close() could cancel the thread. */
void rm_close_fd(int fd)
{
    syscall(SYS_close, fd);
}

uint32_t rm_escape(int fd, enum escape escape, void *argument, size_t size, const uint32_t *status)
{
    if (rm_ioctl(fd, _IOC(_IOC_READ | _IOC_WRITE, NV_IOCTL_TYPE, escape, size), argument) < 0)
        return NV_OPERATING_SYSTEM;
    return status ? *status : NV_OK;
}

static uint32_t alloc(const struct session *session, struct rm_alloc *request)
{
    struct alloc_layout layout = alloc_layout(session->version, true, gpusim_hardware()->alloc_growth);
    const uint32_t *status = (uint32_t *)((char *)request + layout.status_at);
    return rm_escape(session->fd, ESCAPE_ALLOC, request, layout.size, status);
}

uint32_t rm_alloc(const struct session *session, uint32_t parent, uint32_t handle, uint32_t class_id,
                  void *params)
{
    return alloc(session,
                 &(struct rm_alloc){session->client, parent, handle, class_id, (uintptr_t)params, {0}});
}

uint32_t rm_free(const struct session *session, uint32_t handle)
{
    struct rm_free request = {session->client, session->client, handle, 0};
    return rm_escape(session->fd, ESCAPE_FREE, &request, sizeof request, &request.status);
}

uint32_t rm_control(const struct session *session, uint32_t handle, uint32_t command, void *params,
                    size_t size)
{
    struct rm_control request = {session->client, handle, command, 0, (uintptr_t)params, size, 0};
    return rm_escape(session->fd, ESCAPE_CONTROL, &request, sizeof request, &request.status);
}

uint32_t rm_open(struct session *session, bool check_version)
{
    const struct hardware *hardware = gpusim_hardware();
    *session = (struct session){.fd = hardware ? gpusim_open(NODE_CONTROL, O_RDWR | O_CLOEXEC) : -1};
    if (!hardware || session->fd < 0)
        return NV_OPERATING_SYSTEM;
    session->version = hardware->version;
    struct rm_version version = {0};
    snprintf(version.text, sizeof version.text, "%s", hardware->driver);
    uint32_t status =
        check_version ? rm_escape(session->fd, ESCAPE_VERSION, &version, sizeof version, NULL) : NV_OK;
    if (status == NV_OK)
        status = rm_escape(session->fd, ESCAPE_CARD_INFO, session->cards, sizeof session->cards, NULL);
    struct rm_alloc request = {.class_id = CLASS_CLIENT};
    if (status == NV_OK)
        status = alloc(session, &request);
    if (status != NV_OK)
        rm_close_fd(session->fd);
    session->client = request.handle;
    while (session->gpu_count < MAX_GPUS && session->cards[session->gpu_count].valid)
        session->gpu_count++;
    return status;
}

void rm_close(struct session *session)
{
    rm_free(session, session->client);
    rm_close_fd(session->fd);
    session->client = 0;
}

bool rm_can_open(const struct rm_card *card)
{
    int fd = gpusim_open((int)card->minor, O_RDWR | O_CLOEXEC);
    if (fd >= 0)
        rm_close_fd(fd);
    return fd >= 0;
}

uint32_t rm_attach(const struct session *session, struct attachment *attachment)
{
    int control_fd = session->fd;
    struct id_info id = {.gpu_id = attachment->card->gpu_id};
    attachment->fd = gpusim_open((int)attachment->card->minor, O_RDWR | O_CLOEXEC);
    uint32_t status = rm_escape(attachment->fd, ESCAPE_REGISTER_FD, &control_fd, sizeof control_fd, NULL);
    if (status == NV_OK)
        status = rm_control(session, session->client, CONTROL_ID_INFO, &id, sizeof id);
    attachment->instance = id.instance;
    if (status == NV_OK)
        status = rm_alloc(session, session->client, attachment->device, CLASS_DEVICE,
                          &(struct device_params){.instance = id.instance});
    if (status == NV_OK)
        status =
            rm_alloc(session, attachment->device, attachment->subdevice, CLASS_SUBDEVICE, &(uint32_t){0});
    return status;
}

uint32_t rm_subscribe(const struct session *session, struct attachment *attachment, uint32_t handle,
                      uint32_t swizz_id)
{
    attachment->swizz_id = swizz_id;
    return rm_alloc(session, attachment->subdevice, handle, CLASS_MIG_SUBSCRIPTION,
                    &(struct subscription_params){.swizz_id = swizz_id});
}

uint32_t rm_fb_info(const struct session *session, uint32_t subdevice, const uint32_t indexes[3],
                    uint64_t bytes[3])
{
    struct fb_info_v2 info = {3, {{indexes[0], 0}, {indexes[1], 0}, {indexes[2], 0}}};
    uint32_t status =
        rm_control(session, subdevice, CONTROL_FB_INFO_V2, &info, fb_info_v2_size(session->version));
    for (int i = 0; i < 3; i++)
        bytes[i] = info.entries[i].data * KIB;
    return status;
}

uint32_t rm_uuid(const struct session *session, const struct attachment *attachment, uint8_t uuid[UUID_BYTES])
{
    struct gid_info info = {.flags = UUID_FLAG_BINARY};
    uint32_t status = rm_control(session, attachment->subdevice, CONTROL_GID, &info, sizeof info);
    memcpy(uuid, info.data, UUID_BYTES);
    return status;
}

uint32_t rm_name(const struct session *session, const struct attachment *attachment, char *name, size_t size)
{
    struct name_info info = {0};
    uint32_t status = rm_control(session, attachment->subdevice, CONTROL_NAME, &info, sizeof info);
    snprintf(name, size, "%s", info.text);
    return status;
}

bool rm_card_is_at(const struct rm_card *card, const char *address)
{
    char *end;
    unsigned long domain = 0, bus = strtoul(address, &end, 16);
    if (*end != ':')
        return false;
    unsigned long slot = strtoul(end + 1, &end, 16);
    if (*end == ':') {
        domain = bus;
        bus = slot;
        slot = strtoul(end + 1, &end, 16);
    }
    return domain == card->domain && bus == card->bus && slot == card->slot;
}
