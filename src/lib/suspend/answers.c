/* A checkpointed libcuda fails some queries, which monitors and health checks make all the time. They are
 * answered as they were just before the checkpoint, since for the program nothing has changed. */
#include <stdlib.h>

#include "lib/suspend/private.h"
#include "util/math.h"

enum {
    ATTRIBUTES_MAX = 192 /* driver 580 has 148 */
};

struct device_answers {
    char name[256];
    bool has_attribute[ATTRIBUTES_MAX];
    int attributes[ATTRIBUTES_MAX];
    size_t free_bytes, total; /* 0 on a GPU that the process does not use */
};

/* These never change while the gate is in the state in which they are read. */
static struct device_answers *devices;
static int device_count;
static bool are_needed;

/* cuMemGetInfo would need one of the program's contexts, and those that it has created are not known. */
static void collect_memory(struct member *member, struct device_answers *answers, CUdevice device)
{
    uint8_t uuid[16];
    if (cuda()->cuDeviceGetUuid(uuid, device) != CUDA_SUCCESS)
        return;
    for (const struct gpu_use *use = member->gpus; use < member->gpus + member->gpu_count; use++) {
        if (memcmp(use->gpu->id.uuid, uuid, sizeof uuid) != 0 ||
            cuda()->cuDeviceTotalMem_v2(&answers->total, device) != CUDA_SUCCESS)
            continue;
        uint64_t limit;
        memory_correct_total(&answers->total, device);
        answers->free_bytes = min_u64(memory_free_in_hierarchy(member->hierarchy, use->gpu, &limit),
                                      min_u64(member_room_on(member, &use->gpu->id, 0), answers->total));
    }
}

void answers_collect(struct member *member)
{
    answers_forget();
    are_needed = true;
    int count = 0;
    if (cuda()->cuDeviceGetCount(&count) != CUDA_SUCCESS ||
        !(devices = calloc((size_t)count + 1, sizeof *devices)))
        return;
    device_count = count;
    for (CUdevice device = 0; device < count; device++) {
        struct device_answers *answers = &devices[device];
        cuda()->cuDeviceGetName(answers->name, sizeof answers->name - 1, device);
        for (int attribute = 1; attribute < ATTRIBUTES_MAX; attribute++)
            answers->has_attribute[attribute] =
                cuda()->cuDeviceGetAttribute(&answers->attributes[attribute], attribute, device) ==
                CUDA_SUCCESS;
        collect_memory(member, answers, device);
    }
}

void answers_forget(void)
{
    free(devices);
    devices = NULL;
    device_count = 0;
    are_needed = false;
}

static const struct device_answers *answers_for(CUdevice device)
{
    return device >= 0 && device < device_count ? &devices[device] : NULL;
}

static enum answer no_answer(void)
{
    return are_needed ? ANSWER_UNKNOWN : ANSWER_ASK_LIBCUDA;
}

enum answer answer_memory_info(size_t *free_bytes, size_t *total)
{
    CUdevice device;
    const struct device_answers *answers =
        are_needed && cuda()->cuCtxGetDevice(&device) == CUDA_SUCCESS ? answers_for(device) : NULL;
    if (!answers || !answers->total)
        return no_answer();
    if (free_bytes)
        *free_bytes = answers->free_bytes;
    if (total)
        *total = answers->total;
    return ANSWER_GIVEN;
}

enum answer answer_attribute(int *value, int attribute, CUdevice device)
{
    const struct device_answers *answers = answers_for(device);
    if (!answers || !value || attribute < 0 || attribute >= ATTRIBUTES_MAX ||
        !answers->has_attribute[attribute])
        return no_answer();
    *value = answers->attributes[attribute];
    return ANSWER_GIVEN;
}

enum answer answer_name(char *name, int size, CUdevice device)
{
    const struct device_answers *answers = answers_for(device);
    if (!answers || !name || size <= 0 || !*answers->name)
        return no_answer();
    str_copy(name, (size_t)size, answers->name);
    return ANSWER_GIVEN;
}
