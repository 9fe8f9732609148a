#include "lib/runtime/gpu_lookup.h"

#include <limits.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "util/clock.h"

#define PATIENCE (40 * MILLISECOND)

enum {
    FUTEX_TO_WAIT,
    FUTEX_TO_WAKE
};

enum {
    NUMBER_BITS = 27, /* of an answer; the instance has the rest of its low word */
    NUMBER_MASK = (1 << NUMBER_BITS) - 1
};

static struct ledger_file *own_ledger(void)
{
    return session.hierarchy.levels[0].file;
}

static _Atomic uint32_t *counter_of(uint32_t instance)
{
    return &own_ledger()->header.inquiries[instance % LEDGER_GPUS];
}

uint32_t identity_inquiries(uint32_t instance)
{
    return *counter_of(instance);
}

static bool recall(struct inquiry *inquiry, const struct device *device, struct gpu_id *id)
{
    uint32_t begun_since = identity_inquiries(device->instance) - device->inquiries_before;
    for (int number = 0; number < LEDGER_GPUS && own_ledger()->gpus[number].key; number++) {
        const struct ledger_gpu *entry = &own_ledger()->gpus[number];
        uint64_t answer = entry->identified;
        uint32_t later_by = ((uint32_t)answer - device->inquiries_before) & NUMBER_MASK;
        if (answer && (uint32_t)answer >> NUMBER_BITS == device->instance && later_by &&
            later_by <= begun_since) {
            *id = entry->id;
            inquiry->driver_id = answer >> 32;
            return true;
        }
    }
    return false;
}

/* Otherwise it has begun an inquiry. The count is odd while one is under way. One that lasts may be queueing
 * in the driver, or its process may be stopped or dead. So one more begins, and the rest wait afresh. */
static bool await_answer(struct inquiry *inquiry, const struct device *device, struct gpu_id *id)
{
    _Atomic uint32_t *counter = counter_of(device->instance);
    int64_t deadline = 0;
    for (uint32_t awaited = 0;;) {
        uint32_t seen = *counter, next = (seen + 1) | 1;
        if (recall(inquiry, device, id))
            return true;
        int64_t now = clock_ns(CLOCK_MONOTONIC);
        if (seen != awaited)
            deadline = now + PATIENCE;
        awaited = seen;
        if (seen % 2 && now < deadline) {
            syscall(SYS_futex, counter, FUTEX_TO_WAIT, seen, &(struct timespec){.tv_nsec = deadline - now},
                    NULL, 0);
        } else if (atomic_compare_exchange_strong(counter, &seen, next)) {
            inquiry->number = next;
            return false;
        }
    }
}

bool identity_find(struct inquiry *inquiry, struct rm_client rm, uint32_t handle, const struct device *device,
                   struct gpu_id *id)
{
    uint64_t free_bytes;
    *inquiry = (struct inquiry){.instance = device->instance};
    *id = (struct gpu_id){.instance = device->partition};
    bool is_known =
        (!device->partition && device->instance < LEDGER_GPUS && await_answer(inquiry, device, id)) ||
        (rm_gpu_identity(rm, device->instance, &inquiry->driver_id, id->uuid) &&
         rm_gpu_memory(rm, handle, device->subdevice, &id->size, &free_bytes));
    if (is_known) /* it differs between containers */
        id->index = rm_nvml_index(rm.fd, inquiry->driver_id);
    return is_known;
}

void identity_end_inquiry(const struct inquiry *inquiry, const struct gpu *gpu)
{
    uint32_t number = inquiry->number;
    if (!number)
        return;
    struct ledger_gpu *entry = gpu && gpu->numbers[0] >= 0 ? &own_ledger()->gpus[gpu->numbers[0]] : NULL;
    /* An old ledger may remember another size, from before ECC was switched. */
    if (entry && entry->id.size == gpu->id.size)
        entry->identified =
            (uint64_t)inquiry->driver_id << 32 | inquiry->instance << NUMBER_BITS | (number & NUMBER_MASK);
    _Atomic uint32_t *counter = counter_of(inquiry->instance);
    atomic_compare_exchange_strong(counter, &number, number + 1);
    syscall(SYS_futex, counter, FUTEX_TO_WAKE, INT_MAX, NULL, NULL, 0);
}
