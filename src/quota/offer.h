/* An offer tells the other jobs on the node what a job would free by being suspended, or is freeing now. So
 * no more idle jobs go than a waiter needs, none goes in vain, and two do not count on the same host memory.
 * It is a file in the node directory. */
#pragma once
#include "quota/node_dir.h"
#include "util/gpu_id.h"

enum {
    OFFER_GPUS_MAX = 32 /* more are left out */
};

struct offer {
    uint64_t magic;
    uint64_t key;        /* the same for all processes that are suspended together */
    int64_t renewed_at;  /* clock_host_ns, as is the next */
    int64_t idle_since;  /* 0 once it is being suspended */
    uint64_t host_bytes; /* that it will need */
    uint64_t gpu_count;
    struct {
        struct gpu_id id;
        uint64_t bytes;
    } gpus[OFFER_GPUS_MAX];
};

struct own_offer {
    struct offer contents; /* the caller fills in all but the magic and the time of renewal */
    uint64_t id;
    int fd; /* 0 while it is not published */
};

/* An offer that has not been taken up lapses unless it is published again within a second. */
void offer_publish(struct own_offer *offer, const char *directory);
void offer_withdraw(struct own_offer *offer, const char *directory);

/* Sums over the other jobs' offers. */
struct offer_totals {
    uint64_t all, ahead; /* on the GPU; ahead are those that have been idle for longer than `own` */
    uint64_t host_bytes; /* of those that are being suspended */
};

/* The GPU may be NULL. */
struct offer_totals offers_total(const struct offer *own, const struct gpu_id *gpu, const char *directory);
