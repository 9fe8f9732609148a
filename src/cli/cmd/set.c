/* gpuquota set: changes a running quota. */
#include <string.h>
#include <unistd.h>

#include "cli/cli.h"
#include "cli/gpu_limits.h"
#include "cli/output/quota_json.h"
#include "cli/output/text.h"
#include "cli/set_reserve.h"
#include "config/file.h"
#include "config/parse.h"
#include "hami/read.h"
#include "ledger/ledger.h"
#include "node/scan.h"
#include "quota/apply_limits.h"
#include "quota/paths.h"
#include "util/file.h"
#include "util/math.h"

struct change {
    struct settings settings;
    const char *name;
    bool changes_limits, resets_peak, as_json;
};

enum {
    KEY_RESET_PEAK = KEY_FIRST,
    KEY_TOTAL_MEMORY
};

static bool apply_option(int key, const char *value, void *target)
{
    struct change *change = target;
    struct error error;
    if (key == KEY_RESET_PEAK)
        return change->resets_peak = true;
    if (setting_apply(setting_named("GPUQUOTA_TOTAL_MEMORY"), "--total-memory", value, &change->settings,
                      &error))
        return true;
    log_msg("%s", error.text);
    return false;
}

static const struct option_group set_options = {
    (const struct argp_option[]){
        {"total-memory", KEY_TOTAL_MEMORY, "SIZE",
         .doc = "the limit on all GPUs together, or none; only for a quota from the config file"},
        {"reset-peak", KEY_RESET_PEAK, .doc = "lower the peaks to the current use, to start a new phase"},
        ABBREVIATION("r"),
        ABBREVIATION("re"),
        ABBREVIATION("res"),
        ABBREVIATION("rese"),
        {0},
    },
    apply_option};

static bool parse_arguments(const struct command *command, int argc, char **argv, struct change *change)
{
    char **operands = parse_options(command, argc, argv, change);
    if (!operands)
        return false;
    const struct limits *limits = &change->settings.limits;
    change->name = operands[0];
    change->changes_limits = limits_have_any(limits) || limits_give_reserve(limits) ||
                             limits->options[OPTION_COMPUTE_POLICY] || limits->options[OPTION_PRIORITY];
    return change->changes_limits || change->resets_peak || usage_error(command, "nothing to change");
}

static bool is_same_file(const char *one, const char *other)
{
    uint64_t identity = path_identity(one);
    return identity && identity == path_identity(other);
}

static bool comes_from_config_file(const char *path)
{
    struct system_quotas system;
    char user[LEDGER_PATH];
    config_system_quotas(&ctx->config, geteuid(), &system);
    user_ledger_path(geteuid(), user);
    return is_same_file(path, user) || is_same_file(path, system.paths[MACHINE_QUOTA]);
}

static bool may_change(const char *path, const struct settings *settings, struct error *error)
{
    char own[LEDGER_PATH];
    struct settings copy = *settings;
    uint32_t overruled = is_administrator() ? 0 : settings_apply_locks(&copy, &ctx->config.file);
    if (overruled && setting_table[__builtin_ctz(overruled)].option == OPTION_PRIORITY)
        return fail(error, "the highest priority that " CONFIG_PATH " allows this user is %s",
                    priority_word(ctx->config.file.max_priority));
    if (overruled)
        return fail(error, "%s is locked, so it cannot be changed from here",
                    setting_table[__builtin_ctz(overruled)].name);
    /* A pod's processes are often root. */
    if (config_is_from_annotations(&ctx->config) && is_same_file(path, ctx->config.file.ledger))
        return fail(
            error,
            "this container's limits come from its pod's annotations, and cannot be changed from inside");
    if (geteuid() != 0 && comes_from_config_file(path))
        return fail(error, "the quota %s comes from the config file; only root may change its limits",
                    quota_label(path).text);
    struct quota_list ancestors = {0};
    struct error ignored;
    bool encloses = false;
    if (own_ledger(own) && ancestors_read(&ancestors, own, &ignored))
        for (size_t level = 1; level < ancestors.count; level++)
            encloses |= is_same_file(ancestors.items[level].path, path);
    quotas_free(&ancestors);
    return !encloses ||
           fail(error, "the quota %s encloses the one that this command is in; change it from outside",
                quota_label(path).text);
}

static bool is_running(const char *path, const struct limits *change, struct error *error)
{
    struct quota_list list = {0};
    bool running = quotas_add(&list, path, 0, error);
    if (running && !list.items->active)
        running = fail(error, "the quota %s has ended; give the limits to gpuquota run%s",
                       quota_label(path).text, other_users_hint());
    else if (running && list.items->is_waiting && (limits_have_memory(change) || limits_give_reserve(change)))
        running =
            fail(error, "the quota %s is waiting for room; to ask for another size, kill it and run it again",
                 quota_label(path).text);
    quotas_free(&list);
    return running;
}

/* Dead processes are reaped first, or their memory would be in the new peak. */
static bool reset_peaks(struct ledger *ledger, struct error *error)
{
    struct ledger_slot slot;
    if (!ledger_join(ledger, &(struct slot_params){.rank = -1, .local_rank = -1}, control_file(), &slot,
                     error))
        return false;
    for (int gpu = 0; gpu < ledger_gpu_count(ledger); gpu++) {
        if (!ledger_gpu_is_counted(ledger, gpu))
            continue;
        ledger_reap(ledger, gpu, &slot, control_file());
        ledger_reset_peak(ledger, gpu, &slot);
    }
    ledger_leave(&slot);
    return true;
}

static bool apply(struct change *change, const char *path, struct error *error)
{
    struct limits *limits = &change->settings.limits;
    struct ledger ledger;
    bool outlives_its_processes = is_user_ledger_path(path) || comes_from_config_file(path);
    if (limits->total && !outlives_its_processes)
        return fail(error, "only a quota from the config file has a total, and %s is none",
                    quota_label(path).text);
    if ((!outlives_its_processes && !is_running(path, limits, error)) ||
        (change->changes_limits && !may_change(path, &change->settings, error)) ||
        !resolve_gpu_limits(limits, false, error) || !ledger_open(&ledger, locate_ledger(path), NULL, error))
        return false;
    bool done = (!change->changes_limits || change_limits_and_reserve(&ledger, limits, error)) &&
                (!change->resets_peak || reset_peaks(&ledger, error));
    struct gpu_id id;
    for (int gpu = 0; gpu < ledger_gpu_count(&ledger); gpu++)
        if (limits_have_memory(limits) && ledger_gpu_id(&ledger, gpu, &id))
            warn_of_oversized_limit(&ledger, &id);
    ledger_close(&ledger);
    return done;
}

static void warn_of_limits(const struct quota_list *ancestors)
{
    const struct quota_snapshot *quota = ancestors->items;
    if (quota->limits.total && quota->limits.memory < LIMIT_FRACTION &&
        quota->limits.memory > quota->limits.total)
        log_msg("warning: the limit on all GPUs together is only %s; --total-memory changes that",
                size_text(quota->limits.total).text);
    for (const struct gpu_snapshot *gpu = quota->gpus; gpu < quota->gpus + quota->gpu_count; gpu++) {
        uint64_t outer = ancestors_limit(ancestors, 1, &gpu->id);
        if (gpu->limit != NO_LIMIT && outer < gpu->limit)
            log_msg("warning: an enclosing quota still limits %s to %s", gpu_label(&gpu->id).text,
                    size_text(outer).text);
        if (gpu->used > gpu->limit)
            log_msg("warning: %s is in use on %s, above the new limit of %s; nothing is taken away%s",
                    size_text(gpu->used).text, gpu_label(&gpu->id).text, size_text(gpu->limit).text,
                    quota->limits.options[OPTION_MODE] == MODE_WARN ? "" : ", and new requests are refused");
    }
}

static void warn_of_priority(const struct quota_list *ancestors, uint32_t wanted)
{
    uint32_t outer = 0;
    for (size_t level = 1; level < ancestors->count; level++)
        outer = priority_lower(outer, ancestors->items[level].limits.options[OPTION_PRIORITY]);
    if (outer && outer < priority_lower(wanted, 0))
        log_msg("warning: an enclosing quota keeps the priority at %s", priority_word(outer));
}

static void warn_of_suspension(const struct quota_list *ancestors, const struct limits *change)
{
    uint64_t shortest = change->idle_suspend;
    for (size_t level = 1; level < ancestors->count; level++)
        if (ancestors->items[level].limits.idle_suspend)
            shortest = min_u64(shortest, ancestors->items[level].limits.idle_suspend);
    if (shortest < change->idle_suspend)
        log_msg("warning: an enclosing quota still suspends it when it has been idle for %s",
                exact_duration_text(shortest).text);
    if (ancestors->items->is_suspended && (change->reserve.amount & ~LIMIT_NONE || change->reserve.gpu_count))
        log_msg("note: the quota is suspended, and takes its reservation when it wakes");
}

static void print_result(const struct change *change, const struct quota_snapshot *quota)
{
    if (change->as_json) {
        struct json json = {.out = stdout};
        json_begin(&json, NULL, '{');
        json_quota(&json, quota, false);
        json_end(&json, '}');
    } else if (change->changes_limits) {
        char label[QUOTA_LABEL_MAX];
        label_of_quota(quota->path, label);
        printf("%s: ", label);
        print_limits(stdout, &quota->limits);
        printf("\n");
    }
}

static int set_main(const struct command *command, int argc, char **argv)
{
    static struct change change;
    if (!parse_arguments(command, argc, argv, &change) || !config_is_valid())
        return EXIT_USAGE;
    char path[LEDGER_PATH];
    struct error error;
    struct quota_list ancestors = {0};
    bool done = find_quota(change.name, path, &error) && apply(&change, path, &error) &&
                ancestors_read(&ancestors, path, &error);
    if (done && limits_restrict_memory(&change.settings.limits))
        warn_of_limits(&ancestors);
    if (done && change.settings.limits.options[OPTION_PRIORITY])
        warn_of_priority(&ancestors, change.settings.limits.options[OPTION_PRIORITY]);
    if (done)
        warn_of_suspension(&ancestors, &change.settings.limits);
    if (done)
        print_result(&change, ancestors.items);
    else
        log_msg("%s", error.text);
    quotas_free(&ancestors);
    return done ? 0 : EXIT_TROUBLE;
}

const struct command set_command = {
    .name = "set",
    .summary = "Change the limits of a running quota, or reset its peak.",
    .operands = OPERANDS_QUOTA,
    .usage = "[NAME]",
    .notes = NAME_NOTE
    "The default is the quota that this shell is in, or the one that the config file gives the "
    "--user. A memory limit below the current use takes nothing away, and refuses new requests. A "
    "reservation is changed on all its GPUs or on none.",
    .groups = {{&limit_options, offsetof(struct change, settings)},
               {&set_options, 0},
               {&lookup_options, 0},
               {&json_option, offsetof(struct change, as_json)}},
    .main = set_main,
};
