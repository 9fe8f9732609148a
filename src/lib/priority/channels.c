#include "lib/priority/channels.h"

#include "util/clock.h"

void groups_drop_freed(struct groups *groups)
{
    runtime_lock();
    for (size_t i = groups->count; i-- > 0;)
        if (!handle_deref(groups->all[i].handle))
            groups->all[i] = groups->all[--groups->count];
    runtime_unlock();
}

void groups_add(struct groups *groups, struct gpu *gpu, const struct request *request)
{
    groups_drop_freed(groups);
    runtime_lock();
    const struct handle *handle = handle_find(request->client, request->object);
    struct handle_ref ref = handle_ref(handle && handle->type == OBJECT_CHANNEL_GROUP ? handle : NULL);
    runtime_unlock();
    struct group *group = groups->all, *end = groups->all + groups->count;
    while (group < end && group->handle.serial != ref.serial)
        group++;
    if (!ref.serial || group == groups->all + GROUPS_MAX)
        return;
    if (group == end)
        groups->all[groups->count++] =
            (struct group){.gpu = gpu, .handle = ref, .rm = rm_client_of(request), .number = request->object};
    group->slice = group->default_slice = request->time_slice_us * MICROSECOND;
}

bool group_set_slice(struct group *group, int64_t slice)
{
    slice = slice ? slice : group->default_slice;
    if (slice != group->slice && rm_set_time_slice(group->rm, group->number, slice / MICROSECOND))
        group->slice = slice;
    return slice == group->slice;
}

static struct rm_channels channels_of(const struct group *group)
{
    struct rm_channels channels = {0};
    runtime_lock();
    struct handle *handle = handle_deref(group->handle), *device = handle_device(handle);
    channels.subdevice = device ? device->device.subdevice : 0;
    for (const struct handle *child = handle ? handle->first_child : NULL; child; child = child->next)
        if (child->type == OBJECT_CHANNEL && channels.count < RM_CHANNELS_MAX)
            channels.handles[channels.count++] = (uint32_t)child->node.key;
    runtime_unlock();
    return channels;
}

bool group_set_disabled(struct group *group, bool is_disabled)
{
    if (is_disabled == group->is_disabled)
        return true;
    struct rm_channels channels = channels_of(group);
    /* A call that fails may have disabled some, so the group counts as disabled until enabling succeeds. */
    bool is_done = !channels.count || rm_disable_channels(group->rm, &channels, is_disabled);
    group->is_disabled = is_disabled || !is_done;
    return is_done;
}
