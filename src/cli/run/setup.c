#include "cli/run/setup.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/cli.h"
#include "cli/run/preflight.h"
#include "config/env.h"
#include "config/parse.h"
#include "hami/read.h"
#include "nvidia/nvml.h"
#include "quota/paths.h"

static struct hierarchy enclosing; /* stays open, so that no level is cleaned up under the command */

/* With the library loaded by hand, the limits in the variables are the enclosing quota's. Otherwise they are
 * ours. */
static void take_defaults(struct settings *flags)
{
    struct effective_config *config = &ctx.config;
    struct settings defaults = config->environment;
    if (!*config->linked_ledger && (ctx.is_preloaded || *defaults.ledger))
        defaults.limits.memory = defaults.limits.gpu_limit_count = defaults.limits.compute = 0;
    settings_default_to(flags, &defaults);
}

static bool find_parent(const char *path, char parent[LEDGER_PATH], struct error *error)
{
    bool is_in_a_quota = own_ledger(parent);
    *parent = '\0';
    return !is_in_a_quota || hierarchy_open_around(&enclosing, &ctx.config, path, parent, error);
}

static bool has_rule(const struct limits *limits, const struct gpu_limit *rule)
{
    for (uint32_t i = 0; i < limits->gpu_limit_count; i++)
        if (memcmp(&limits->gpu_limits[i], rule, sizeof *rule) == 0)
            return true;
    return false;
}

/* What a run leaves out, it accepts as the live quota has it. */
static const char *difference(const struct limits *wanted, const struct limits *live)
{
    bool same_memory = wanted->memory == live->memory;
    for (uint32_t i = 0; i < wanted->gpu_limit_count; i++)
        same_memory &= has_rule(live, &wanted->gpu_limits[i]);
    for (uint32_t i = 0; i < live->gpu_limit_count; i++)
        same_memory &= has_rule(wanted, &live->gpu_limits[i]);
    if (limits_have_memory(wanted) && !same_memory)
        return "memory limit";
    if (wanted->compute && wanted->compute != live->compute)
        return "compute share";
    if (wanted->headroom && wanted->headroom != live->headroom)
        return "headroom";
    for (int choice = 0; choice < OPTION_TIMING; choice++)
        if (wanted->options[choice] && (wanted->options[choice] == 2) != (live->options[choice] == 2))
            return "mode or policy";
    return NULL;
}

static bool agrees(const struct ledger *ledger, const struct ledger_params *plan, struct error *error)
{
    struct limits live;
    ledger_read_limits(ledger, &live);
    struct quota_name name = quota_name(ledger->path);
    const char *what = difference(plan->limits, &live);
    if (what)
        return fail(error,
                    "the quota %s is in use with a different %s (memory %s%s, compute %s); change it with "
                    "gpuquota set %s, leave the limit out, or choose another --name",
                    name.text, what, limit_value_text(live.memory).text,
                    live.gpu_limit_count ? " and limits for single GPUs" : "",
                    live.compute ? share_text(live.compute).text : "none", name.text);
    char parent[LEDGER_PATH];
    ledger_parent(ledger, parent);
    if (*plan->parent && strcmp(plan->parent, parent) != 0)
        return fail(
            error,
            "the quota %s is in use outside %s, which this command cannot leave; choose another --name",
            name.text, quota_name(plan->parent).text);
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
    unsetenv("GPUQUOTA_COMPUTE");
    return done || fail(error, "no memory for the command's environment");
}

bool enter_quota(struct ledger *ledger, struct link *link, const char *name, struct settings *flags,
                 struct error *error)
{
    char path[LEDGER_PATH], parent[LEDGER_PATH];
    take_defaults(flags);
    if (!quota_path(flags, name, path, error) || !resolve_gpu_limits(&flags->limits, true, error) ||
        !find_library(link->library, error) || !library_loads(link->library, error))
        return false;
    if (!link_can_lie_in(flags->dir, error) || !find_parent(path, parent, error) ||
        !quota_make_directory(flags, error))
        return false;

    struct ledger_params plan = {&flags->limits, parent, 0600, true};
    ledger_replace(locate_ledger(path), &plan); /* if there is an ended quota of this name */
    str_format(link->path, sizeof link->path, "%s" LINK_SUFFIX, path);
    return ledger_open(ledger, locate_ledger(path), &plan, error) && agrees(ledger, &plan, error) &&
           link_place(link, error) && set_environment(link->path, path, error);
}
