#include "nvidia/nvml.h"

#include <dlfcn.h>
#include <string.h>

#include "config/parse.h"

struct nvml_pci {
    char short_address[16];
    unsigned numbers[5];
    char address[32];
};

struct nvml_memory {
    unsigned version;
    unsigned long long total, reserved, free_bytes, used;
};

static void *library;

void *nvml_function(const char *name)
{
    return library ? dlsym(library, name) : NULL;
}

/* Calls a function with these argument types; a missing one fails with NVML's own code for that. */
#define NVML(name, types, ...) /* NOLINTNEXTLINE(bugprone-macro-parentheses) */ \
    (nvml_function(name) ? ((int(*) types)nvml_function(name))(__VA_ARGS__) : 13)

static void describe(struct card *card)
{
    struct nvml_memory memory = {.version = sizeof memory | 2 << 24};
    NVML("nvmlDeviceGetUUID", (void *, char *, unsigned), card->handle, card->uuid, sizeof card->uuid);
    NVML("nvmlDeviceGetName", (void *, char *, unsigned), card->handle, card->name, sizeof card->name);
    if (NVML("nvmlDeviceGetMemoryInfo_v2", (void *, struct nvml_memory *), card->handle, &memory) == 0) {
        card->id.size = memory.total - memory.reserved;
        card->free_bytes = memory.free_bytes;
    }
}

static void add_instances(struct inventory *inventory, const struct card *whole)
{
    unsigned most = 0, instance;
    NVML("nvmlDeviceGetMaxMigDeviceCount", (void *, unsigned *), whole->handle, &most);
    for (unsigned i = 0; i < most && inventory->count < INVENTORY_MOST; i++) {
        struct card card = *whole;
        if (NVML("nvmlDeviceGetMigDeviceHandleByIndex", (void *, unsigned, void **), whole->handle, i,
                 &card.handle) ||
            NVML("nvmlDeviceGetGpuInstanceId", (void *, unsigned *), card.handle, &instance))
            continue;
        card.id.instance = instance + 1;
        describe(&card);
        inventory->cards[inventory->count++] = card;
    }
}

static void add_gpu(struct inventory *inventory, unsigned index)
{
    struct card *card = &inventory->cards[inventory->count];
    struct nvml_pci pci = {0};
    *card = (struct card){.id.index = (int32_t)index, .minor = -1};
    if (NVML("nvmlDeviceGetHandleByIndex_v2", (unsigned, void **), index, &card->handle) != 0)
        return;
    describe(card);
    uuid_parse(card->uuid, card->id.uuid);
    NVML("nvmlDeviceGetMinorNumber", (void *, int *), card->handle, &card->minor);
    NVML("nvmlDeviceGetPciInfo_v3", (void *, struct nvml_pci *), card->handle, &pci);
    str_copy(card->pci, sizeof card->pci, pci.address);
    inventory->count++;
    add_instances(inventory, card);
}

bool inventory_read(struct inventory *inventory, struct error *error)
{
    static bool has_started;
    inventory->count = 0;
    if (!library && !(library = dlopen("libnvidia-ml.so.1", RTLD_LAZY)))
        return fail(error, "no NVIDIA driver was found (%s)", dlerror());
    unsigned count = 0;
    int status = has_started ? 0 : NVML("nvmlInit_v2", (void), );
    has_started = status == 0;
    if (status == 0)
        status = NVML("nvmlDeviceGetCount_v2", (unsigned *), &count);
    if (status != 0) {
        const char *(*explain)(int) = nvml_function("nvmlErrorString");
        return fail(error, "NVML cannot list the GPUs: %s", explain ? explain(status) : "unknown error");
    }
    for (unsigned index = 0; index < count && inventory->count < INVENTORY_MOST; index++)
        add_gpu(inventory, index);
    return true;
}

static bool resolve_selector(struct gpu_selector *selector, const struct inventory *inventory,
                             struct error *error)
{
    const struct card *match = NULL;
    unsigned whole_gpus = 0;
    for (const struct card *card = inventory->cards; card < inventory->cards + inventory->count; card++) {
        whole_gpus += !card->id.instance;
        if (card->id.instance || !gpu_selector_matches(selector, &card->id))
            continue;
        if (match)
            return fail(error, "%s fits both %s and %s; give more of the UUID", selector_text(selector).text,
                        match->uuid, card->uuid);
        match = card;
    }
    if (!match)
        return fail(error,
                    "there is no GPU %s: this machine shows %u, numbered from 0; gpuquota devices lists them",
                    selector_text(selector).text, whole_gpus);
    *selector = (struct gpu_selector){.digits = 32};
    memcpy(selector->uuid, match->id.uuid, sizeof selector->uuid);
    return true;
}

static bool check_rules_on(const struct card *card, const struct limits *limits, bool warn,
                           struct error *error)
{
    uint64_t amount = 0;
    for (const struct gpu_limit *rule = limits->gpu_limits;
         rule < limits->gpu_limits + limits->gpu_limit_count; rule++) {
        if (!gpu_selector_matches(&rule->gpu, &card->id))
            continue;
        if (amount && amount != rule->amount)
            return fail(error, "%s is given two limits, %s and %s; give it one", gpu_label(&card->id).text,
                        limit_value_text(amount).text, limit_value_text(rule->amount).text);
        amount = rule->amount;
    }
    if (warn && !amount && !limits->memory && !card->id.instance)
        log_msg("warning: %s has no limit; add a size without a GPU, as in --memory 4G, to cover the rest",
                gpu_label(&card->id).text);
    return true;
}

bool resolve_gpu_limits(struct limits *limits, bool warn, struct error *error)
{
    static struct inventory inventory;
    if (limits->gpu_limit_count == 0)
        return true;
    if (!inventory_read(&inventory, error))
        return fail(error, "cannot find GPU %s: %s", selector_text(&limits->gpu_limits[0].gpu).text,
                    error->text);
    for (uint32_t i = 0; i < limits->gpu_limit_count; i++)
        if (!resolve_selector(&limits->gpu_limits[i].gpu, &inventory, error))
            return false;
    for (size_t i = 0; i < inventory.count; i++)
        if (!check_rules_on(&inventory.cards[i], limits, warn, error))
            return false;
    return true;
}
