/* A client of the kernel driver, as each stand-in library has one. Requests go through libc's ioctl.
 * Functions return the driver's status. */
#pragma once

#include "../kernel/kernel.h"

struct session {
    int fd;
    uint32_t client, version, gpu_count;
    struct rm_card cards[MAX_GPUS];
};

struct attachment {
    const struct rm_card *card;
    int fd;
    uint32_t instance, device, subdevice;
    uint32_t swizz_id; /* 0 unless subscribed to a MIG instance */
};

int rm_ioctl(int fd, unsigned long request, void *argument);
void rm_close_fd(int fd);
uint32_t rm_escape(int fd, enum escape escape, void *argument, size_t size, const uint32_t *status);

uint32_t rm_open(struct session *session, bool check_version);
void rm_close(struct session *session);
/* Opens a GPU's node and makes the device and subdevice that `attachment` names. */
uint32_t rm_attach(const struct session *session, struct attachment *attachment);
uint32_t rm_subscribe(const struct session *session, struct attachment *attachment, uint32_t handle,
                      uint32_t swizz_id);
/* Whether this container was given the GPU. */
bool rm_can_open(const struct rm_card *card);

uint32_t rm_alloc(const struct session *session, uint32_t parent, uint32_t handle, uint32_t class_id,
                  void *params);
uint32_t rm_free(const struct session *session, uint32_t handle);
uint32_t rm_control(const struct session *session, uint32_t handle, uint32_t command, void *params,
                    size_t size);
/* Three figures about memory, in bytes. */
uint32_t rm_fb_info(const struct session *session, uint32_t subdevice, const uint32_t indexes[3],
                    uint64_t bytes[3]);
uint32_t rm_uuid(const struct session *session, const struct attachment *attachment,
                 uint8_t uuid[UUID_BYTES]);
uint32_t rm_name(const struct session *session, const struct attachment *attachment, char *name, size_t size);
/* Accepts [domain:]bus:slot[.function]. */
bool rm_card_is_at(const struct rm_card *card, const char *address);
