#include "quota/offer.h"

#include <unistd.h>

#include "util/clock.h"
#include "util/file.h"
#include "util/hash.h"
#include "util/math.h"

#define OFFER_SUFFIX ".offer"
#define OFFER_MAGIC UINT64_C(0x31726566666F7167) /* "gqoffer1": the last character is the version */
#define BYTES_MAX (UINT64_C(1) << 50)
#define OPEN_FOR SECOND
#define TAKEN_UP_FOR (120 * SECOND) /* after that, its process has probably been stopped */

enum {
    OFFERS_MAX = 256 /* more are ignored */
};

void offer_publish(struct own_offer *offer, const char *directory)
{
    struct error ignored;
    struct offer contents = offer->contents;
    contents.magic = OFFER_MAGIC;
    contents.renewed_at = clock_host_ns();
    if (offer->fd && pwrite(offer->fd, &contents, sizeof contents, 0) > 0)
        return;
    offer_withdraw(offer, directory);
    offer->id = random_u64();
    int fd = node_file_create(directory, offer->id, OFFER_SUFFIX, &contents, sizeof contents, &ignored);
    offer->fd = fd < 0 ? 0 : fd;
}

void offer_withdraw(struct own_offer *offer, const char *directory)
{
    if (!offer->fd)
        return;
    node_file_remove(directory, offer->id, OFFER_SUFFIX);
    file_close(offer->fd);
    offer->fd = 0;
}

struct reading {
    const struct offer *own;
    const struct gpu_id *gpu;
    struct offer_totals totals;
    size_t count;
    uint64_t keys[OFFERS_MAX];
};

static bool is_current(const struct offer *offer)
{
    uint64_t age = (uint64_t)clock_host_ns() - (uint64_t)offer->renewed_at;
    return offer->magic == OFFER_MAGIC && age <= (uint64_t)(offer->idle_since ? OPEN_FOR : TAKEN_UP_FOR);
}

static bool add_offer(const struct node_file *file, void *context)
{
    struct reading *reading = context;
    const struct offer *own = reading->own;
    struct offer offer;
    if (pread(file->fd, &offer, sizeof offer, 0) != sizeof offer || !is_current(&offer) ||
        offer.key == own->key)
        return true;
    for (size_t i = 0; i < reading->count; i++)
        if (reading->keys[i] == offer.key)
            return true;
    reading->keys[reading->count++] = offer.key;
    bool is_ahead =
        offer.idle_since != own->idle_since ? offer.idle_since < own->idle_since : offer.key < own->key;
    for (size_t i = 0; reading->gpu && i < min_u64(offer.gpu_count, OFFER_GPUS_MAX); i++) {
        uint64_t bytes =
            gpu_id_equal(&offer.gpus[i].id, reading->gpu) ? min_u64(offer.gpus[i].bytes, BYTES_MAX) : 0;
        reading->totals.all += bytes;
        reading->totals.ahead += is_ahead ? bytes : 0;
    }
    reading->totals.host_bytes += offer.idle_since ? 0 : min_u64(offer.host_bytes, BYTES_MAX);
    return reading->count < OFFERS_MAX;
}

struct offer_totals offers_total(const struct offer *own, const struct gpu_id *gpu, const char *directory)
{
    struct reading reading = {.own = own, .gpu = gpu};
    node_dir_walk(directory, OFFER_SUFFIX, add_offer, &reading);
    return reading.totals;
}
