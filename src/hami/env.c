#include "hami/env.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "config/parse.h"

#define DIGITS "0123456789"

enum {
    EVERY_GPU = -1
};

struct variable {
    const char *name;
    bool (*parse)(const char *text, int gpu, struct hami_env *to, struct error *error);
    bool is_per_gpu; /* NAME_0 to NAME_15 exist too */
    bool names_a_quota;
};

/* Unlike our own sizes, a bare number is bytes and 0 is no limit. */
static bool set_memory(const char *text, int gpu, struct hami_env *to, struct error *error)
{
    char size[64];
    uint64_t bytes;
    struct limits *limits = &to->settings.limits;
    to->gives_limits = true;
    to->memory_variables |= 1U << (gpu - EVERY_GPU);
    str_format(size, sizeof size, "%s%s", text, text[strspn(text, DIGITS)] ? "" : "B");
    if (!parse_size(size, &bytes, error))
        return false;
    if (gpu == EVERY_GPU)
        limits->memory = bytes;
    else if (bytes)
        limits->gpu_limits[limits->gpu_limit_count++] = (struct gpu_limit){.gpu.index = gpu, .amount = bytes};
    return true;
}

/* 0 means not set, and 100 or more is no limit. */
static bool set_compute(const char *text, int gpu, struct hami_env *to, struct error *error)
{
    char *end;
    uint32_t share = 0;
    unsigned long percent = strtoul(text, &end, 10);
    bool is_whole_number = end != text && *text != '-' && (!*end || strcmp(end, "%") == 0);
    to->gives_limits = true;
    to->compute_variables |= 1U << (gpu - EVERY_GPU);
    if (is_whole_number && percent >= 100)
        share = gpu == EVERY_GPU ? 0 : SHARE_WHOLE;
    else if ((!is_whole_number || percent) && !parse_share(text, &share, error))
        return false;
    if (gpu == EVERY_GPU)
        to->settings.limits.compute = share;
    else
        to->settings.limits.compute_by_index[gpu] = share;
    return true;
}

static bool set_cache(const char *text, int gpu, struct hami_env *to, struct error *error)
{
    (void)gpu;
    return parse_path(text, to->cache, error);
}

static bool set_mount(const char *text, int gpu, struct hami_env *to, struct error *error)
{
    (void)gpu;
    return parse_path(text, to->mount, error);
}

/* Other software uses these two names too, so a value that cannot be a file name is ignored. */
static bool set_pod(const char *text, int gpu, struct hami_env *to, struct error *error)
{
    (void)gpu, (void)error;
    str_copy(to->pod, sizeof to->pod, strchr(text, '/') ? "" : text);
    return true;
}

static bool set_container(const char *text, int gpu, struct hami_env *to, struct error *error)
{
    (void)gpu, (void)error;
    str_copy(to->container, sizeof to->container, strchr(text, '/') ? "" : text);
    return true;
}

static bool set_policy(const char *text, int gpu, struct hami_env *to, struct error *error)
{
    (void)gpu, (void)error;
    to->policy = strcasecmp(text, "force") == 0     ? CORE_POLICY_FORCE
                 : strcasecmp(text, "disable") == 0 ? CORE_POLICY_DISABLE
                                                    : CORE_POLICY_MONITOR;
    return true;
}

/* HAMi's monitor allocates a list as long as the priority, so large values are refused. */
static bool set_priority(const char *text, int gpu, struct hami_env *to, struct error *error)
{
    (void)gpu, (void)error;
    char *end;
    long priority = strtol(text, &end, 10);
    if (*end || priority > INT16_MAX || priority < -INT16_MAX)
        WARN_ONCE("CUDA_TASK_PRIORITY \"%.100s\" is not a number up to %d; using %d", text, INT16_MAX,
                  HAMI_DEFAULT_PRIORITY);
    else
        to->priority = (int32_t)priority;
    return true;
}

static bool set_log_level(const char *text, int gpu, struct hami_env *to, struct error *error)
{
    (void)gpu, (void)error;
    to->log_level = (int32_t)strtol(text, NULL, 10);
    return true;
}

/* CUDA_OVERSUBSCRIBE, ACTIVE_OOM_KILLER and RECORD_KERNEL_INTERVAL have no effect. */
static const struct variable variables[] = {
    {"CUDA_DEVICE_MEMORY_LIMIT", set_memory, .is_per_gpu = true, .names_a_quota = true},
    {"CUDA_DEVICE_SM_LIMIT", set_compute, .is_per_gpu = true, .names_a_quota = true},
    {"CUDA_DEVICE_MEMORY_SHARED_CACHE", set_cache, .names_a_quota = true},
    {"CONTAINER_VGPU_MOUNT", .parse = set_mount},
    {"POD_UID", .parse = set_pod},
    {"CONTAINER_NAME", .parse = set_container},
    {"GPU_CORE_UTILIZATION_POLICY", .parse = set_policy},
    {"CUDA_TASK_PRIORITY", .parse = set_priority},
    {"LIBCUDA_LOG_LEVEL", .parse = set_log_level},
};

static const struct variable *variable_of_entry(const char *entry)
{
    for (const struct variable *variable = variables; variable < variables + COUNT_OF(variables);
         variable++) {
        if (*entry != *variable->name || !str_starts_with(entry, variable->name))
            continue;
        const char *rest = entry + strlen(variable->name);
        if (variable->is_per_gpu && *rest == '_')
            rest += 1 + strspn(rest + 1, DIGITS);
        if (*rest == '=')
            return variable;
    }
    return NULL;
}

bool hami_is_variable(const char *entry)
{
    return variable_of_entry(entry) != NULL;
}

bool hami_variable_names_a_quota(const char *entry)
{
    const struct variable *variable = variable_of_entry(entry);
    return variable && variable->names_a_quota;
}

bool hami_variable_sets_a_limit(const char *entry)
{
    const struct variable *variable = variable_of_entry(entry);
    return variable && variable->is_per_gpu && strchr(entry, '=')[1];
}

/* The plugins list the container's GPUs by UUID, in the order of the limit variables. A limit by UUID stays
 * on its GPU in a process that sees other GPUs too, as in a privileged container. */
static void add_limits_by_uuid(const char *list, struct limits *limits)
{
    for (int gpu = 0; list && gpu < HAMI_GPUS_MAX; gpu++) {
        char uuid[48];
        struct gpu_limit limit = {.amount = limits_find_gpu(limits, &(struct gpu_selector){.index = gpu})};
        str_format(uuid, sizeof uuid, "%.*s", (int)strcspn(list, ","), list);
        limit.gpu.digits = uuid_parse(uuid, limit.gpu.uuid);
        if (limit.amount && limit.gpu.digits == 32 && !limits_find_gpu(limits, &limit.gpu))
            limits->gpu_limits[limits->gpu_limit_count++] = limit;
        list = strchr(list, ',');
        list = list ? list + 1 : NULL;
    }
}

static void read_variable(const struct environment *environment, const struct variable *variable, int gpu,
                          struct hami_env *to)
{
    char name[64], copy[LEDGER_PATH + 1];
    struct error cause;
    str_format(name, sizeof name, gpu == EVERY_GPU ? "%s" : "%s_%d", variable->name, gpu);
    const char *text = environment_find(environment, name);
    str_copy(copy, sizeof copy, text ? text : "");
    if (variable->is_per_gpu)
        replace_typography(copy);
    text = str_trim(copy);
    if (*text && !variable->parse(text, gpu, to, &cause) && to->is_valid)
        to->is_valid = fail(&to->error, "%s \"%.100s\": %s", name, text, cause.text);
}

void hami_env_read(const struct environment *environment, struct hami_env *hami)
{
    memset(hami, 0, sizeof *hami);
    hami->is_valid = true;
    hami->priority = HAMI_DEFAULT_PRIORITY;
    for (size_t i = 0; i < COUNT_OF(variables); i++)
        for (int gpu = EVERY_GPU; gpu < (variables[i].is_per_gpu ? HAMI_GPUS_MAX : 0); gpu++)
            read_variable(environment, &variables[i], gpu, hami);
    add_limits_by_uuid(environment_find(environment, HAMI_GPU_LIST), &hami->settings.limits);
    if (hami->priority != HAMI_DEFAULT_PRIORITY && hami->policy != CORE_POLICY_DISABLE)
        hami->settings.limits.options[OPTION_PRIORITY] =
            hami->priority < HAMI_DEFAULT_PRIORITY ? PRIORITY_HIGH : PRIORITY_LOW;
    if (hami->policy == CORE_POLICY_DISABLE) {
        limits_copy_compute(&hami->settings.limits, &(struct limits){0});
        hami->compute_variables = UINT32_MAX;
    }
}

struct limits hami_limits_over(const struct hami_env *hami, const struct limits *others)
{
    struct limits limits = hami->settings.limits;
    bool memory_differs = hami->memory_variables & 1 && limits.memory != others->memory;
    bool compute_differs = hami->compute_variables & 1 && limits.compute != others->compute;
    for (int gpu = 0; gpu < HAMI_GPUS_MAX; gpu++) {
        struct gpu_selector selector = {.index = gpu};
        memory_differs |= hami->memory_variables >> (gpu + 1) & 1 &&
                          limits_find_gpu(&limits, &selector) != limits_find_gpu(others, &selector);
        compute_differs |= hami->compute_variables >> (gpu + 1) & 1 &&
                           limits.compute_by_index[gpu] != others->compute_by_index[gpu];
    }
    limits.options[OPTION_PRIORITY] = others->options[OPTION_PRIORITY];
    limits.idle_suspend = others->idle_suspend;
    if (!memory_differs)
        limits_copy_memory(&limits, others);
    if (!compute_differs)
        limits_copy_compute(&limits, others);
    return limits;
}

static_assert((int)HAMI_GPUS_MAX <= INDEXED_SHARES_MAX && 2 * HAMI_GPUS_MAX <= GPU_LIMITS_MAX,
              "every GPU that a scheduler can name needs room in struct limits");
