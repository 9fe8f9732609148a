/* Which GPU a device is. That takes four questions, each under the driver's one lock, so the processes of a
 * quota that start together let one of them ask for all.
 *
 * The driver reuses a GPU's instance number once nobody has a device on it. So an answer serves only those
 * who had their device before the inquiry began. */
#pragma once
#include "lib/runtime/client.h"
#include "nvidia/rm_control.h"

struct device {
    uint32_t instance, subdevice, partition;
    uint32_t inquiries_before; /* identity_inquiries, just after it was made */
    struct gpu *gpu;           /* NULL until it is first needed */
};

/* A count that rises as each inquiry into this instance begins and ends. */
uint32_t identity_inquiries(uint32_t instance);

struct inquiry {
    struct ledger_lookup lookup;
    uint32_t driver_id;
};

/* Call it unlocked: it asks the driver, or waits for another's answer. Whatever the result, end
 * the inquiry afterwards, with the GPU or NULL. */
bool identity_find(struct inquiry *inquiry, struct rm_client rm, uint32_t handle, const struct device *device,
                   struct gpu_id *id);
void identity_end_inquiry(const struct inquiry *inquiry, const struct gpu *gpu);
