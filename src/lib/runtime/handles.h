/* The driver's tree of handles, as far as memory depends on it: clients, their devices, and the memory under
 * those. Freeing an object frees all beneath it. Every operation takes constant time per object. */
#pragma once
#include "lib/memory/allocation.h"
#include "lib/runtime/gpu_lookup.h"
#include "nvidia/rm_control.h"
#include "nvidia/rm_decode.h"
#include "util/hashtable.h"

struct handle {
    struct hashtable_node node; /* client << 32 | handle */
    uint64_t serial; /* handles are reused at once; this tells whether it is still the same object */
    enum object_type type;
    struct handle *parent, *first_child, *previous, *next;
    union {
        struct account *account; /* of a client */
        struct allocation *block;
        struct device device;
    };
};

/* Rises whenever a handle may have come to mean another GPU. */
extern _Atomic unsigned handles_epoch;

struct handle *handle_find(uint32_t client, uint32_t handle);
struct handle *object_find_again(uint32_t client, uint32_t handle, uint64_t serial);

/* The parent is NULL for a client. Whatever was known under this handle is gone, so it is dropped first. */
struct handle *handle_add(struct rm_client rm, struct handle *parent, uint32_t handle, enum object_type type);
void handle_drop(struct handle *object, int fd);

/* Takes over the caller's reference to the block. */
void object_add_memory(struct rm_client rm, struct handle *parent, uint32_t handle, struct allocation *block);

struct handle *object_device(struct handle *object);

/* Drops the clients whose control file has been closed. */
void objects_drop_orphans(int fd);

/* The client's account; a forked child gets one of its own. May be NULL. */
struct account *client_account(struct rm_client rm);

/* The GPU under a handle, or NULL. Unlocks while it asks the driver, so look objects up again afterwards. */
struct gpu *object_gpu(struct rm_client rm, uint32_t handle);

/* The client that has memory on this GPU, for what is known only through CUDA. */
struct account *objects_find_user(const uint8_t uuid[16], struct gpu **gpu);

static inline struct rm_client asker_of(const struct request *request)
{
    return (struct rm_client){request->fd, request->client};
}
