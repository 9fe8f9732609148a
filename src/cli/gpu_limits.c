#include "cli/gpu_limits.h"

#include <stdlib.h>
#include <string.h>

#include "config/env.h"
#include "config/parse.h"
#include "nvidia/nvml.h"

static struct nvml_gpu_list gpus;

/* Unlike gpu_selector_matches, a GPU's selector does not name its MIG instances. */
static bool names(const struct gpu_selector *selector, const struct nvml_gpu *gpu)
{
    bool is_for_instance = selector->digits && selector->index;
    if (is_for_instance != (gpu->id.instance != 0))
        return false;
    if (!is_for_instance || selector->index != SELECTOR_MIG_UUID)
        return gpu_selector_matches(selector, &gpu->id);
    struct gpu_id own = {.instance = (uint32_t)SELECTOR_MIG_UUID};
    return uuid_parse(gpu->uuid + strlen("MIG-"), own.uuid) && gpu_selector_matches(selector, &own);
}

static bool resolve_selector(struct gpu_selector *selector, struct error *error)
{
    const struct nvml_gpu *match = NULL;
    unsigned whole_gpus = 0;
    for (const struct nvml_gpu *gpu = gpus.items; gpu < gpus.items + gpus.count; gpu++) {
        whole_gpus += !gpu->id.instance;
        if (!names(selector, gpu))
            continue;
        if (match)
            return fail(error, "%s fits both %s and %s; give more of the UUID", selector_text(selector).text,
                        match->uuid, gpu->uuid);
        match = gpu;
    }
    if (!match && selector->digits && selector->index)
        return fail(error, "there is no MIG instance %s; gpuquota devices lists them",
                    selector_text(selector).text);
    if (!match)
        return fail(error,
                    "there is no GPU %s: this machine shows %u, numbered from 0; gpuquota devices lists them",
                    selector_text(selector).text, whole_gpus);
    *selector = (struct gpu_selector){.digits = 32, .index = (int32_t)match->id.instance};
    memcpy(selector->uuid, match->id.uuid, sizeof selector->uuid);
    return true;
}

static bool check_one_limit(const struct nvml_gpu *gpu, const struct limits *limits, struct error *error)
{
    uint64_t value = 0;
    for (const struct gpu_limit *limit = limits->gpu_limits;
         limit < limits->gpu_limits + limits->gpu_limit_count; limit++) {
        if (!names(&limit->gpu, gpu))
            continue;
        if (value && value != limit->amount)
            return fail(error, "%s is given two limits, %s and %s; give it one", gpu_label(&gpu->id).text,
                        limit_value_text(value).text, limit_value_text(limit->amount).text);
        value = limit->amount;
    }
    return true;
}

/* By default CUDA numbers the fastest card first, so its indexes are NVML's only if all cards are alike. */
static bool cuda_numbers_as_nvml(void)
{
    const char *order = environment_get("CUDA_DEVICE_ORDER");
    bool are_alike = true;
    for (const struct nvml_gpu *gpu = gpus.items; gpu < gpus.items + gpus.count; gpu++)
        are_alike &= gpu->id.instance || strcmp(gpu->name, gpus.items->name) == 0;
    return are_alike || (order && strcmp(order, "PCI_BUS_ID") == 0);
}

/* Whether CUDA_VISIBLE_DEVICES may show it to the command. True when in doubt. */
static bool is_visible(const char *list, const struct nvml_gpu *gpu)
{
    char copy[4096], *rest, *end;
    if (!list || !str_copy(copy, sizeof copy, list))
        return true;
    for (char *item = strtok_r(copy, ", ", &rest); item; item = strtok_r(NULL, ", ", &rest)) {
        long index = strtol(item, &end, 10);
        struct gpu_selector selector = {.index = (int32_t)index};
        if (index < 0)
            return false; /* CUDA ignores the rest */
        if (str_starts_with(item, "GPU-"))
            selector.digits = uuid_parse(item, selector.uuid);
        if (selector.digits ? gpu_selector_matches(&selector, &gpu->id)
            : end != item   ? gpu->id.index == index || !cuda_numbers_as_nvml()
                            : str_starts_with(gpu->uuid, item))
            return true;
    }
    return false;
}

/* A GPU that is split is used only through its instances, which follow it in the list. */
static bool is_usable(const char *visible, const struct nvml_gpu *gpu)
{
    bool is_split = !gpu->id.instance && gpu + 1 < gpus.items + gpus.count && gpu[1].id.instance;
    return !is_split && is_visible(visible, gpu);
}

static void warn_of_unlimited_gpus(const struct limits *limits, const char *visible)
{
    bool limits_a_usable_gpu = false;
    for (const struct nvml_gpu *gpu = gpus.items; gpu < gpus.items + gpus.count; gpu++)
        limits_a_usable_gpu |= is_usable(visible, gpu) && limits_value_on(limits, &gpu->id);
    for (const struct nvml_gpu *gpu = gpus.items; gpu < gpus.items + gpus.count; gpu++) {
        if (!is_usable(visible, gpu) || limits_value_on(limits, &gpu->id))
            continue;
        if (limits_a_usable_gpu || !visible)
            log_msg(
                "warning: %s has no limit; add a size without a GPU, as in --memory 4G, to cover the rest",
                gpu_label(&gpu->id).text);
        else
            log_msg(
                "warning: %s has no limit, and CUDA_VISIBLE_DEVICES hides every GPU that has one. --memory "
                "numbers GPUs as nvidia-smi does; write --memory %d=SIZE, or only the size",
                gpu_label(&gpu->id).text, gpu->id.index);
    }
}

static bool resolve_selectors(struct limits *limits, struct error *error)
{
    if (limits->gpu_limit_count && !nvml_list_gpus(&gpus, error))
        return fail(error, "cannot find GPU %s: %s", selector_text(&limits->gpu_limits[0].gpu).text,
                    error->text);
    for (uint32_t i = 0; i < limits->gpu_limit_count; i++)
        if (!resolve_selector(&limits->gpu_limits[i].gpu, error))
            return false;
    for (const struct nvml_gpu *gpu = gpus.items; gpu < gpus.items + gpus.count; gpu++)
        if (!check_one_limit(gpu, limits, error))
            return false;
    return true;
}

static bool list_gpus(struct visible_gpus *list, const char *visible, struct error *error)
{
    if (!gpus.count && !nvml_list_gpus(&gpus, error))
        return fail(error, "cannot reserve memory or pick a GPU: %s", error->text);
    *list = (struct visible_gpus){0};
    for (const struct nvml_gpu *gpu = gpus.items; gpu < gpus.items + gpus.count; gpu++) {
        list->has_mig |= gpu->id.instance != 0;
        if (is_usable(visible, gpu))
            list->items[list->count++] = gpu;
    }
    return list->count ||
           fail(error, "cannot reserve memory or pick a GPU: %s",
                gpus.count ? "CUDA_VISIBLE_DEVICES hides them all" : "this machine shows none");
}

bool list_all_gpus(struct visible_gpus *list, struct error *error)
{
    return list_gpus(list, NULL, error);
}

bool list_visible_gpus(struct visible_gpus *list, struct error *error)
{
    const char *visible = environment_get("CUDA_VISIBLE_DEVICES");
    if (!list_gpus(list, visible, error))
        return false;
    return !visible || !*visible || visible[strspn(visible, "0123456789, ")] || cuda_numbers_as_nvml() ||
           fail(error,
                "the GPUs here are of different models, so it is uncertain which ones "
                "CUDA_VISIBLE_DEVICES=%.40s means; set CUDA_DEVICE_ORDER=PCI_BUS_ID, or list UUIDs",
                visible);
}

bool resolve_gpu_limits(struct limits *limits, bool should_warn, struct error *error)
{
    struct limits reserved = reserve_as_limits(&limits->reserve);
    if (!resolve_selectors(&reserved, error) || !resolve_selectors(limits, error))
        return false;
    reserve_from_limits(&limits->reserve, &reserved);
    if (should_warn && limits->gpu_limit_count)
        warn_of_unlimited_gpus(limits, environment_get("CUDA_VISIBLE_DEVICES"));
    return true;
}
