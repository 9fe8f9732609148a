/* Controls that name processes, with each driver generation's way of treating PID namespaces. */
#include "machine.h"
#include "memory.h"
#include "process.h"
#include "requests.h"
#include "scheduler.h"

#include <string.h>

static uint32_t view_processes(const struct control_call *call, struct heap_view *view)
{
    uint32_t status = view_heap(call->caller, call->handle, view);
    return status == NV_OK && !view->permitted ? NV_INSUFFICIENT_PERMISSIONS : status;
}

static bool is_in_view(const struct object *account, const struct heap_view *view)
{
    return account->gpu == view->gpu && (!view->instance || account->account.instance == view->instance);
}

static bool has_class(const struct object *account, uint32_t class_id)
{
    if (class_id == CLASS_COMPUTE || class_id == CLASS_GRAPHICS)
        return class_id == CLASS_COMPUTE ? account->account.compute_objects
                                         : account->account.graphics_objects;
    return (class_id == CLASS_SUBDEVICE || class_id == CLASS_DEVICE) && account->account.devices;
}

static bool is_listed(const struct pid_list *list, uint32_t pid)
{
    for (uint32_t i = 0; i < list->count; i++)
        if (list->pids[i] == pid)
            return true;
    return false;
}

uint32_t control_pids(const struct control_call *call)
{
    struct pid_list *list = call->params;
    struct heap_view view;
    uint32_t status = list->id_type == 0 ? view_processes(call, &view) : NV_INVALID_ARGUMENT;
    if (status != NV_OK)
        return status;
    struct identity viewer = own_identity(), owner;
    struct object account;
    list->count = 0;
    for (uint32_t at = 0;
         list->count < COUNT_OF(list->pids) && next_object(POOL_ACCOUNTS, &at, &account, &owner);) {
        if (!is_in_view(&account, &view) || !has_class(&account, list->id))
            continue;
        /* As in the real driver, it is the host PID that is looked for among the translated ones. */
        uint32_t pid = host_pid(&owner, &viewer);
        if (is_listed(list, pid))
            continue;
        if (pid_list_is_translated(driver_version()))
            pid = translated_pid(&owner, &viewer);
        if (pid)
            list->pids[list->count++] = pid;
    }
    return NV_OK;
}

static void add_account(struct pid_entry *entry, const struct object *account)
{
    for (int bucket = 0; bucket < BUCKETS; bucket++)
        entry->bytes[bucket] += account->account.bytes[bucket];
    if (account->account.instance) {
        entry->gpu_instance = account->account.instance;
        entry->compute_instance = 0;
    }
}

uint32_t control_pid_info(const struct control_call *call)
{
    struct pid_info *info = call->params;
    struct heap_view view;
    bool count_is_valid = info->count >= 1 && info->count <= COUNT_OF(info->entries);
    uint32_t status = count_is_valid ? view_processes(call, &view) : NV_INVALID_ARGUMENT;
    if (status != NV_OK)
        return status;
    for (struct pid_entry *entry = info->entries; entry < info->entries + info->count; entry++)
        *entry = (struct pid_entry){.pid = entry->pid,
                                    .index = entry->index,
                                    .result = entry->index ? NV_INVALID_ARGUMENT : NV_OK,
                                    .compute_instance = UINT32_MAX,
                                    .gpu_instance = UINT32_MAX};
    struct identity viewer = own_identity(), owner;
    struct object account;
    for (uint32_t at = 0; next_object(POOL_ACCOUNTS, &at, &account, &owner);) {
        if (!is_in_view(&account, &view))
            continue;
        uint32_t pid =
            driver_version() < SERIES(565) ? host_pid(&owner, &viewer) : translated_pid(&owner, &viewer);
        for (struct pid_entry *entry = info->entries; entry < info->entries + info->count; entry++)
            if (pid && entry->pid == pid && entry->result == NV_OK)
                add_account(entry, &account);
    }
    return NV_OK;
}

static void write_sample(char *sample, uint64_t time, uint32_t pid, uint32_t busy, bool untranslated)
{
    struct samples_layout layout = samples_layout(driver_version());
    memset(sample, 0, layout.sample_size);
    memcpy(sample, &time, sizeof time);
    for (uint32_t engine = 0; engine < (layout.sample_size - SAMPLE_ENGINES_AT) / layout.engine_size;
         engine++) {
        char *record = sample + SAMPLE_ENGINES_AT + engine * layout.engine_size;
        uint32_t hundredths_of_percent = engine == ENGINE_GR ? busy / (SAMPLE_WINDOW_NS / 10000) : 0;
        uint32_t fields[] = {hundredths_of_percent, 1, engine <= ENGINE_GR ? pid : UINT32_MAX};
        memcpy(record, fields, sizeof fields);
        if (engine <= ENGINE_GR && untranslated)
            memset(record + ENGINE_OUTSIDER_AT, 0xFF, sizeof(uint64_t));
    }
}

/* The ring is idle but for one sample for each context that ran in the last whole window. */
uint32_t control_samples(const struct control_call *call)
{
    struct samples_header *header = call->params;
    struct samples_layout layout = samples_layout(driver_version());
    struct heap_view view;
    uint32_t status = view_processes(call, &view), count = 0;
    if (status != NV_OK || card_of(view.gpu)->mig_count)
        return status != NV_OK ? status : NV_NOT_SUPPORTED;
    uint64_t window = gpusim_now() / SAMPLE_WINDOW_NS - 1, end = (window + 1) * SAMPLE_WINDOW_NS;
    scheduler_catch_up(view.gpu);
    char *samples = (char *)(header + 1);
    struct identity viewer = own_identity(), owner;
    struct object channel;
    for (uint32_t at = 0; count < layout.count && next_object(POOL_CHANNELS, &at, &channel, &owner);) {
        uint32_t busy = channel.gpu == view.gpu ? busy_in_window(&channel, window) : 0;
        if (!busy)
            continue;
        bool translates = driver_version() >= SERIES(570);
        uint32_t pid = translates ? translated_pid(&owner, &viewer) : 0;
        write_sample(samples + count++ * layout.sample_size, end, pid ? pid : host_pid(&owner, &viewer), busy,
                     translates && !pid);
    }
    header->tracker = count % layout.count * layout.sample_size;
    for (; count < layout.count; count++)
        write_sample(samples + count * layout.sample_size,
                     end - (uint64_t)(layout.count - count) * SAMPLE_WINDOW_NS, UINT32_MAX, 0, false);
    return NV_OK;
}
