#include "lib/runtime/gpu_lookup.h"

uint32_t identity_inquiries(uint32_t instance)
{
    return ledger_lookup_sequence(&session.hierarchy.levels[0], instance);
}

bool identity_find(struct inquiry *inquiry, struct rm_client rm, uint32_t handle, const struct device *device,
                   struct gpu_id *id)
{
    struct ledger *ledger = &session.hierarchy.levels[0];
    uint64_t free_bytes;
    *inquiry = (struct inquiry){0};
    *id = (struct gpu_id){.instance = device->partition};
    int gpu = device->partition ? -1
                                : ledger_lookup_wait(ledger, device->instance, device->inquiries_before,
                                                     &inquiry->lookup, &inquiry->driver_id);
    bool is_known = (gpu >= 0 && ledger_gpu_id(ledger, gpu, id)) ||
                    (rm_gpu_identity(rm, device->instance, &inquiry->driver_id, id->uuid) &&
                     rm_gpu_memory(rm, handle, device->subdevice, &id->size, &free_bytes));
    if (is_known) /* it differs between containers */
        id->index = rm_nvml_index(rm.fd, inquiry->driver_id);
    return is_known;
}

void identity_end_inquiry(const struct inquiry *inquiry, const struct gpu *gpu)
{
    ledger_lookup_finish(&session.hierarchy.levels[0], &inquiry->lookup, gpu ? &gpu->id : NULL,
                         inquiry->driver_id);
}
