/* The GPUs that this process has met: which one a handle belongs to, its limits, and when to reap it. */
#include <stdlib.h>

#include "lib/runtime/private.h"
#include "util/clock.h"
#include "util/math.h"

#define CHEAP_REAP (50 * MICROSECOND)

enum {
    PAUSE_PER_REAP = 400 /* reaping that can wait takes a quarter of a percent of the time at most */
};

struct gpu *gpu_register(const struct gpu_id *id)
{
    static struct gpu *gpus;
    struct gpu *gpu = gpus;
    while (gpu && !gpu_id_equal(&gpu->id, id))
        gpu = gpu->next;
    if (gpu || !(gpu = calloc(1, sizeof *gpu)))
        return gpu;
    gpu->id = *id;
    gpu->next = gpus;
    return gpus = gpu;
}

/* This takes four requests, each under the driver's global lock. So of the processes of a quota that start
 * together, one makes them and the others read its answer from the ledger. */
bool gpu_identify(struct rm_client rm, uint32_t handle, struct device *device, struct gpu_id *id)
{
    struct ledger *ledger = device->partition ? NULL : device->lookup_ledger;
    struct ledger_lookup lookup = {0};
    uint32_t driver_id = 0;
    uint64_t free_bytes;
    *id = (struct gpu_id){.instance = device->partition};
    int entry =
        ledger ? ledger_lookup_wait(ledger, device->instance, device->lookup_sequence, &lookup, &driver_id)
               : -1;
    bool is_known = (entry >= 0 && ledger_gpu_id(ledger, entry, id)) ||
                    (rm_gpu_identity(rm, device->instance, &driver_id, id->uuid) &&
                     rm_gpu_memory(rm, handle, device->subdevice, &id->size, &free_bytes));
    device->is_unified = is_known && !id->size;
    if (device->is_unified)
        id->size = unified_gpu_size();
    if (is_known) /* it differs between containers */
        id->index = rm_nvml_index(rm.fd, driver_id);
    /* With an entry, `status` and HAMi's monitor show the GPU's limit before any memory is taken. NVML
     * opens every MIG instance of the machine, so those get theirs only when they are used. */
    struct hierarchy *hierarchy = is_known ? runtime_hierarchy() : NULL;
    runtime_lock(); /* for its check for truncation */
    for (int level = 0; hierarchy && !id->instance && level < hierarchy->depth; level++)
        ledger_add_gpu(&hierarchy->levels[level], id);
    runtime_unlock();
    if (ledger) /* an entry cannot say that its GPU is unified, so each process asks about those */
        ledger_lookup_finish(ledger, &lookup, is_known && !device->is_unified ? id : NULL, driver_id);
    return is_known;
}

struct gpu *gpu_of_handle(struct rm_client rm, uint32_t handle)
{
    runtime_lock();
    struct handle *owner = handle_device(handle_find(rm.client, handle));
    struct handle_ref ref = handle_ref(owner);
    struct device device = owner ? owner->device : (struct device){0};
    runtime_unlock();

    struct gpu_id id;
    if (!owner || device.gpu || !gpu_identify(rm, (uint32_t)ref.key, &device, &id))
        return device.gpu;

    runtime_lock();
    owner = handle_deref(ref);
    struct gpu *gpu = owner && owner->device.partition == id.instance ? gpu_register(&id) : NULL;
    if (gpu) {
        owner->device.gpu = gpu;
        gpu->is_unified = device.is_unified;
    }
    /* It may have been registered from a ledger, with the index that it has in another container. */
    if (gpu && gpu->id.index != id.index)
        gpu->id.index = id.index;
    runtime_unlock();
    return gpu;
}

uint64_t gpu_free_bytes(struct rm_client rm, uint32_t handle)
{
    runtime_lock();
    const struct handle *owner = handle_device(handle_find(rm.client, handle));
    uint32_t device = owner ? (uint32_t)owner->node.key : 0, subdevice = owner ? owner->device.subdevice : 0;
    runtime_unlock();
    uint64_t size, free_bytes;
    return owner && rm_gpu_memory(rm, device, subdevice, &size, &free_bytes) ? free_bytes : NO_LIMIT;
}

uint32_t gpu_subdevice(struct rm_client rm, uint32_t handle)
{
    runtime_lock();
    const struct handle *owner = handle_device(handle_find(rm.client, handle));
    uint32_t subdevice = owner ? owner->device.subdevice : 0;
    runtime_unlock();
    return subdevice;
}

uint64_t gpu_limits(struct hierarchy *hierarchy, const struct gpu *gpu, uint64_t limits[LEVELS_MAX])
{
    uint64_t tightest = hierarchy_limits(hierarchy, &gpu->id, limits), parent_limit = gpu->id.size;
    /* Noted for readers, which see one ledger at a time. */
    for (int level = hierarchy->depth - 1; level >= 0; level--) {
        int index = ledger_find_gpu(&hierarchy->levels[level], &gpu->id);
        if (index >= 0)
            ledger_note_parent_limit(&hierarchy->levels[level], index, parent_limit);
        parent_limit = min_u64(parent_limit, limits[level]);
    }
    return tightest;
}

int64_t gpu_next_reap(const struct gpu *gpu)
{
    return gpu->reaped_at + gpu->reap_cost * PAUSE_PER_REAP;
}

void gpu_reap(struct hierarchy *hierarchy, struct gpu *gpu, int fd, enum reap_urgency urgency)
{
    if (hierarchy->levels[hierarchy->depth - 1].is_copy) /* no earlier pass has reached it */
        urgency = REAP_NOW;
    int64_t start = clock_ns(CLOCK_MONOTONIC);
    bool is_due = start > gpu_next_reap(gpu);
    if (urgency != REAP_NOW && !is_due && (urgency == REAP_IF_DUE || gpu->reap_cost > CHEAP_REAP))
        return;
    /* Measured in CPU time, so that being preempted here does not put off the next ones. */
    int64_t cpu_start = clock_ns(CLOCK_THREAD_CPUTIME_ID);
    struct ctl_file ctl = ctl_file_of(fd);
    const struct ledger_slot *writer = process_slots(hierarchy);
    for (int level = 0; level < hierarchy->depth; level++) {
        struct ledger *ledger = &hierarchy->levels[level];
        int index = ledger_find_gpu(ledger, &gpu->id);
        if (index >= 0 && (urgency == REAP_NOW || ledger_reap_is_due(ledger, index)))
            ledger_reap(ledger, index, writer ? &writer[level] : NULL, &ctl);
    }
    int64_t cost = clock_ns(CLOCK_THREAD_CPUTIME_ID) - cpu_start;
    /* The estimate rises slowly: one slow pass, which found dead processes, says little of the next. */
    gpu->reap_cost = min_i64(cost, 4 * gpu->reap_cost + 2 * MICROSECOND);
    gpu->reaped_at = start;
}
