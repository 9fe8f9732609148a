#include "cli/run/setup.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/gpu_limits.h"
#include "cli/run/preflight.h"
#include "config/env.h"
#include "config/parse.h"
#include "hami/read.h"
#include "quota/paths.h"
#include "util/array.h"
#include "util/clock.h"
#include "util/file.h"
#include "util/hash.h"

#define CONFLICT_PAUSE (25 * MILLISECOND)
enum {
    CONFLICT_ATTEMPTS = 12
};

static struct hierarchy enclosing; /* stays open, so that no level is cleaned up under the command */

/* With the library loaded by hand, the limits in the variables are the enclosing quota's. Otherwise they are
 * ours. */
static void take_defaults(const struct cli_context *caller, struct settings *flags)
{
    const struct effective_config *config = &caller->config;
    struct settings defaults = config->environment;
    if (!*config->linked_ledger && (caller->is_preloaded || *defaults.ledger)) {
        limits_copy_memory(&defaults.limits, &(struct limits){0});
        limits_copy_compute(&defaults.limits, &(struct limits){0});
        defaults.limits.reserve = (struct reserve){0};
        defaults.limits.idle_suspend = 0;
    }
    config_apply_locks(config, flags);
    settings_default_to(flags, &defaults);
    flags->limits.reserve.max = config->file.max_reserve;
}

static bool complete_reserve(struct job_quota *quota, struct error *error)
{
    struct limits *limits = &quota->settings.limits;
    bool has_no_limit = limits->memory & LIMIT_NONE;
    if (quota->reserves_its_limit && !(has_no_limit && !limits->gpu_limit_count) &&
        !limits_give_reserve(limits))
        reserve_from_limits(&limits->reserve, limits);
    bool is_valid = settings_complete_reserve(&quota->settings, error);
    limits->memory &= ~LIMIT_NONE;
    return is_valid;
}

static bool find_parent(const struct cli_context *caller, const char *path, char parent[LEDGER_PATH],
                        struct error *error)
{
    bool is_nested = is_in_a_quota(caller) && config_own_ledger(&caller->config, parent, error);
    *parent = '\0';
    return !is_nested || hierarchy_open_around(&enclosing, &caller->config, path, parent, error);
}

static void warn_of_lower_priority(const struct limits *limits)
{
    uint32_t wanted = priority_lower(limits->options[OPTION_PRIORITY], 0),
             outer = hierarchy_priority(&enclosing);
    if (outer && outer < wanted)
        log_msg("warning: an enclosing quota keeps the priority at %s", priority_word(outer));
}

static bool has_gpu_limit(const struct limits *limits, const struct gpu_limit *limit)
{
    for (uint32_t i = 0; i < limits->gpu_limit_count; i++)
        if (memcmp(&limits->gpu_limits[i], limit, sizeof *limit) == 0)
            return true;
    return false;
}

static bool have_same_memory(const struct limits *wanted, const struct limits *live)
{
    bool is_same = (wanted->memory & ~LIMIT_NONE) == (live->memory & ~LIMIT_NONE);
    for (uint32_t i = 0; i < wanted->gpu_limit_count; i++)
        is_same &= has_gpu_limit(live, &wanted->gpu_limits[i]);
    for (uint32_t i = 0; i < live->gpu_limit_count; i++)
        is_same &= has_gpu_limit(wanted, &live->gpu_limits[i]);
    return is_same;
}

/* Names the first setting that differs. A setting that the new run leaves out never does. */
static const char *difference(const struct limits *wanted, const struct limits *live)
{
    struct limits wanted_reserve = reserve_as_limits(&wanted->reserve),
                  live_reserve = reserve_as_limits(&live->reserve);
    if (limits_have_memory(wanted) && !have_same_memory(wanted, live))
        return "memory limit";
    if (limits_give_reserve(wanted) && !have_same_memory(&wanted_reserve, &live_reserve))
        return "reservation";
    if (wanted->compute && wanted->compute != live->compute)
        return "compute share";
    if (wanted->options[OPTION_PRIORITY] && priority_or_normal(wanted->options[OPTION_PRIORITY]) !=
                                                priority_or_normal(live->options[OPTION_PRIORITY]))
        return "priority";
    if (wanted->idle_suspend && (wanted->idle_suspend & ~LIMIT_NONE) != live->idle_suspend)
        return "--idle-suspend";
    if (wanted->headroom && wanted->headroom != live->headroom)
        return "headroom";
    for (int option = 0; option < OPTION_TIMING; option++)
        if (wanted->options[option] && (wanted->options[option] == 2) != (live->options[option] == 2))
            return "mode or policy";
    return NULL;
}

static bool check_same_limits(const struct ledger *ledger, const struct ledger_params *params,
                              struct error *error)
{
    struct limits live;
    ledger_read_limits(ledger, &live);
    struct quota_name name = quota_label(ledger->path);
    const char *what = difference(params->limits, &live);
    if (what)
        return fail(error,
                    "the quota %s is in use with a different %s (memory %s%s, compute %s); change it with "
                    "gpuquota set %s, leave the limit out, or choose another --name",
                    name.text, what, limit_value_text(live.memory).text,
                    live.gpu_limit_count ? " and limits for single GPUs" : "",
                    live.compute ? share_text(live.compute).text : "none", name.text);
    char parent[LEDGER_PATH];
    ledger_parent(ledger, parent);
    if (*params->parent && strcmp(params->parent, parent) != 0)
        return fail(
            error,
            "the quota %s is in use outside %s, which this command cannot leave; choose another --name",
            name.text, quota_label(params->parent).text);
    return true;
}

static bool set_environment(const char *link, const char *ledger, struct error *error)
{
    const char *others = environment_get("LD_PRELOAD");
    char *preload = NULL;
    bool has_others = others && *others;
    bool done = asprintf(&preload, "%s%s%s", link, has_others ? ":" : "", has_others ? others : "") > 0 &&
                setenv("LD_PRELOAD", preload, 1) == 0 && setenv("GPUQUOTA_LEDGER", ledger, 1) == 0;
    free(preload);
    /* They are in a ledger now, and a nested run must not apply them again. */
    unsetenv("GPUQUOTA_MEMORY");
    unsetenv("GPUQUOTA_RESERVE");
    unsetenv("GPUQUOTA_COMPUTE");
    unsetenv("GPUQUOTA_PRIORITY");
    unsetenv("GPUQUOTA_IDLE_SUSPEND");
    return done || fail(error, "no memory for the command's environment");
}

/* The last processes of the previous run of this name may still be exiting, so a conflict is retried. */
static bool open_ledger(struct ledger *ledger, const char *path, const struct ledger_params *params,
                        struct error *error)
{
    for (int attempt = 1;; attempt++) {
        ledger_replace(locate_ledger(path), params); /* if there is an ended quota of this name */
        if (!ledger_open(ledger, locate_ledger(path), params, error))
            return false;
        if (check_same_limits(ledger, params, error))
            return true;
        ledger_close(ledger);
        if (attempt == CONFLICT_ATTEMPTS)
            return false;
        sleep_ns(CONFLICT_PAUSE);
    }
}

bool job_quota_enter(struct job_quota *quota, const struct cli_context *caller, struct error *error)
{
    char own_name[QUOTA_NAME_MAX], path[LEDGER_PATH], parent[LEDGER_PATH];
    struct settings *settings = &quota->settings;
    str_format(own_name, sizeof own_name, "run-%d-%06x", (int)getpid(), (unsigned)(random_u64() & 0xFFFFFF));
    take_defaults(caller, settings);
    if (!quota_path(settings, quota->name ? quota->name : own_name, path, error) ||
        !complete_reserve(quota, error) ||
        !resolve_gpu_limits(&settings->limits, !quota->will_be_placed, error) ||
        !preload_link_init(&quota->link, path, error) || !library_loads(quota->link.library, error))
        return false;
    if (!preload_link_check_directory(settings->dir, error) || !find_parent(caller, path, parent, error) ||
        !quota_make_directory(settings, error))
        return false;
    warn_of_lower_priority(&settings->limits);
    struct ledger_params params = {&settings->limits, parent, 0600, true};
    return open_ledger(&quota->ledger, path, &params, error) && preload_link_create(&quota->link, error) &&
           set_environment(quota->link.path, path, error);
}

bool job_quota_open(struct job_quota *quota, struct error *error)
{
    char path[LEDGER_PATH];
    take_defaults(ctx, &quota->settings);
    return quota_path(&quota->settings, quota->name, path, error) &&
           preload_link_init(&quota->link, path, error) &&
           ledger_open(&quota->ledger, locate_ledger(path), NULL, error);
}

/* Processes that started after a deletion were refused, or joined a new ledger of the same name. */
bool job_quota_read(const struct job_quota *quota, struct quota_list *quotas, struct error *error)
{
    const char *path = quota->ledger.path;
    if (!ledger_was_deleted(&quota->ledger))
        return ancestors_read(quotas, path, error);
    *quotas = (struct quota_list){0};
    struct quota_snapshot *snapshot = ARRAY_PUSH(quotas->items, quotas->count);
    if (snapshot && !snapshot_read_fd(snapshot, quota->ledger_fd, locate_ledger(path), control_file(),
                                      SNAPSHOT_FAILURES, error))
        return false;
    return (snapshot && snapshot->gpu_count) ||
           fail(error, "the ledger %s was deleted while the job ran, so the job's GPU use is unknown", path);
}

void job_quota_write_history(const struct job_quota *quota)
{
    struct quota_list quotas;
    struct error error;
    if (!*quota->history.directory)
        return;
    history_entry_write(&quota->history, job_quota_read(quota, &quotas, &error) ? &quotas : NULL, error.text);
    quotas_free(&quotas);
}

bool ledger_was_deleted(const struct ledger *ledger)
{
    return path_identity(ledger->path) != ledger->identity;
}
