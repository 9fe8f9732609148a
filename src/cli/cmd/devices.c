/* gpuquota devices: every GPU under each of its numbers, with the figures that a program here would see. */

#include "cli/cli.h"
#include "cli/output/quota_json.h"
#include "cli/output/text.h"
#include "node/overview.h"
#include "nvidia/cuda.h"
#include "nvidia/nvml.h"
#include "util/math.h"

struct device_row {
    const struct nvml_gpu *card;
    int ordinal; /* CUDA's; -1 if CUDA does not offer it here */
    uint64_t limit, used, free_bytes;
    struct card_reservations reservations;
};

/* Only CUDA knows its own order. Starting it makes no context. */
static void find_ordinals(struct device_row *devices, const struct nvml_gpu_list *gpus)
{
    if (!cuda_load() || cuda()->cuInit(0) != CUDA_SUCCESS)
        return;
    CUdevice device;
    uint8_t uuid[16];
    for (int ordinal = 0; cuda()->cuDeviceGet(&device, ordinal) == CUDA_SUCCESS &&
                          cuda()->cuDeviceGetUuid_v2(uuid, device) == CUDA_SUCCESS;
         ordinal++) {
        const struct nvml_gpu *gpu = nvml_find_gpu(gpus, uuid);
        if (gpu)
            devices[gpu - gpus->items].ordinal = ordinal;
    }
}

static void add_figures(struct device_row *device, const struct hierarchy *hierarchy,
                        const struct quota_list *levels)
{
    const struct gpu_id *id = &device->card->id;
    uint64_t limits[LEVELS_MAX], tightest = hierarchy_limits(hierarchy, id, limits);
    device->limit = tightest == NO_LIMIT ? NO_LIMIT : min_u64(tightest, id->size);
    device->free_bytes = device->card->free_bytes;
    uint64_t held = 0; /* for this process's own quotas, where it counts as free */
    for (size_t level = 0; level < levels->count; level++) {
        const struct gpu_snapshot *gpu = snapshot_gpu(&levels->items[level], id);
        held = max_u64(held, gpu ? gpu->held : 0);
    }
    device->free_bytes = min_u64(device->free_bytes + held, id->size);
    device->used = tightest == NO_LIMIT ? saturating_sub(id->size, device->free_bytes) : 0;
    for (size_t level = levels->count; level-- > 0;) {
        if (limits[level] == NO_LIMIT)
            continue;
        const struct gpu_snapshot *gpu = snapshot_gpu(&levels->items[level], id);
        device->used = gpu ? gpu->used : 0;
        device->free_bytes =
            min_u64(device->free_bytes, saturating_sub(min_u64(limits[level], id->size), device->used));
    }
}

static bool collect(struct device_row *devices, const struct nvml_gpu_list *gpus, struct error *error)
{
    static struct hierarchy hierarchy;
    struct quota_list levels = {0};
    char path[LEDGER_PATH];
    bool ok = !own_ledger(path) || hierarchy_open(&hierarchy, &ctx->config, error);
    for (int level = 0; ok && level < hierarchy.depth; level++)
        ok = quotas_add(&levels, hierarchy.levels[level].path, 0, error);
    for (size_t i = 0; ok && i < gpus->count; i++) {
        devices[i] = (struct device_row){.card = &gpus->items[i], .ordinal = -1};
        add_figures(&devices[i], &hierarchy, &levels);
        devices[i].free_bytes =
            min_u64(devices[i].free_bytes, room_in_totals(&hierarchy, &gpus->items[i].id));
    }
    if (ok)
        find_ordinals(devices, gpus);
    quotas_free(&levels);
    hierarchy_close(&hierarchy);
    return ok;
}

static void add_reservations(struct device_row *devices, size_t count)
{
    static struct overview overview;
    static const struct search_dirs standard;
    overview_read(&overview, &standard);
    for (struct device_row *device = devices; device < devices + count; device++) {
        const struct gpu_state *state = overview_gpu(&overview, &device->card->id);
        if (state)
            device->reservations = state->reservations;
    }
    overview_free(&overview);
}

/* These columns appear only on a machine where they have something to say. */
struct reservation_columns {
    char text[96];
};

static struct reservation_columns format_columns(bool are_shown, const char *reserved, const char *held,
                                                 const char *waiting)
{
    struct reservation_columns columns = {""};
    if (are_shown)
        str_format(columns.text, sizeof columns.text, " %9s %9s %7s", reserved, held, waiting);
    return columns;
}

static void print_text(const struct device_row *devices, size_t count)
{
    static const char row[] = "%4s %4s %5s  %-40s  %-16s %9s %9s %9s %9s%s  %s\n";
    bool has_reservations = false;
    for (size_t i = 0; i < count; i++)
        has_reservations |= devices[i].reservations.reserved || devices[i].reservations.waiting;
    printf(row, "CUDA", "NVML", "MINOR", "UUID", "PCI", "SIZE", "LIMIT", "USED", "FREE",
           format_columns(has_reservations, "RESERVED", "HELD", "WAITING").text, "NAME");
    for (const struct device_row *device = devices; device < devices + count; device++) {
        const struct nvml_gpu *card = device->card;
        printf(row, number_text(device->ordinal).text, number_text(card->id.index).text,
               number_text(card->minor).text, card->uuid, card->pci, size_text(card->id.size).text,
               device->limit == NO_LIMIT ? "-" : size_text(device->limit).text, size_text(device->used).text,
               size_text(device->free_bytes).text,
               format_columns(has_reservations, size_text(device->reservations.reserved).text,
                              size_text(device->reservations.held).text,
                              number_text((int)device->reservations.waiting).text)
                   .text,
               card->name);
    }
}

static void print_json(const struct device_row *devices, size_t count)
{
    struct json json = {.out = stdout};
    json_begin(&json, NULL, '{');
    json_begin(&json, "devices", '[');
    for (const struct device_row *device = devices; device < devices + count; device++) {
        const struct nvml_gpu *card = device->card;
        json_begin(&json, NULL, '{');
        json_index(&json, "cuda_ordinal", device->ordinal);
        json_gpu_id(&json, &card->id);
        json_text(&json, "mig_uuid", card->id.instance ? card->uuid : NULL);
        json_text(&json, "pci", card->pci);
        json_index(&json, "minor", card->minor);
        json_text(&json, "name", card->name);
        json_count(&json, "size_bytes", card->id.size);
        json_count(&json, "limit_bytes", device->limit);
        json_count(&json, "used_bytes", device->used);
        json_count(&json, "free_bytes", device->free_bytes);
        json_count(&json, "reserved_bytes", device->reservations.reserved);
        json_count(&json, "held_bytes", device->reservations.held);
        json_count(&json, "waiting_jobs", device->reservations.waiting);
        json_end(&json, '}');
    }
    json_end(&json, ']');
    json_end(&json, '}');
}

static int devices_main(const struct command *command, int argc, char **argv)
{
    static struct nvml_gpu_list gpus;
    static struct device_row devices[NVML_GPUS_MAX];
    bool as_json = false;
    struct error error;
    if (!parse_options(command, argc, argv, &as_json) || !config_is_valid())
        return EXIT_USAGE;
    if (!nvml_list_gpus(&gpus, &error) || !collect(devices, &gpus, &error)) {
        log_msg("%s", error.text);
        return EXIT_TROUBLE;
    }
    add_reservations(devices, gpus.count);
    (as_json ? print_json : print_text)(devices, gpus.count);
    return 0;
}

const struct command devices_command = {
    .name = "devices",
    .summary = "List the GPUs under their CUDA, NVML and device numbers, with limit and use.",
    .groups = {{&json_option, 0}},
    .main = devices_main,
};
