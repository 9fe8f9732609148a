#include "cli/run/setup.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/cli.h"
#include "cli/run/preflight.h"
#include "config/env.h"
#include "config/parse.h"
#include "nvidia/nvml.h"
#include "quota/paths.h"

static struct chain enclosing; /* stays open, so that no level is cleaned up under the command */

/* With the library loaded by hand, the limits in the variables are the enclosing quota's. Otherwise they are
 * ours. */
static void take_defaults(struct settings *flags)
{
    struct instructions *told = &surroundings.told;
    struct settings defaults = told->environment;
    if (!*told->linked_ledger && (surroundings.is_preloaded || *defaults.ledger))
        defaults.terms.memory = defaults.terms.rule_count = defaults.terms.compute = 0;
    settings_default_to(flags, &defaults);
}

/* The config file's quota needs no link: every process adds it by itself. */
static bool find_parent(const char *path, char parent[LEDGER_PATH], struct error *error)
{
    char conf[LEDGER_PATH];
    if (own_ledger(parent) && !chain_open(&enclosing, &surroundings.told, error))
        return false;
    int depth = enclosing.depth;
    if (depth && instructions_conf_ledger(&surroundings.told, conf) &&
        !strcmp(enclosing.levels[depth - 1].path, conf))
        depth--;
    if (depth && strcmp(path, enclosing.levels[0].path) == 0) /* it is the quota that we are in already */
        text_copy(parent, LEDGER_PATH, enclosing.levels[0].file->header.parent);
    else if (depth >= NESTING_MOST)
        return fail(error, "quotas can be nested %d deep, and this would be one more", NESTING_MOST);
    else
        text_copy(parent, LEDGER_PATH, depth ? enclosing.levels[0].path : "");
    return true;
}

static bool has_rule(const struct terms *terms, const struct memory_rule *rule)
{
    for (uint32_t i = 0; i < terms->rule_count; i++)
        if (memcmp(&terms->rules[i], rule, sizeof *rule) == 0)
            return true;
    return false;
}

/* What a run leaves out, it accepts as the live quota has it. */
static const char *difference(const struct terms *wanted, const struct terms *live)
{
    bool same_memory = wanted->memory == live->memory;
    for (uint32_t i = 0; i < wanted->rule_count; i++)
        same_memory &= has_rule(live, &wanted->rules[i]);
    for (uint32_t i = 0; i < live->rule_count; i++)
        same_memory &= has_rule(wanted, &live->rules[i]);
    if (terms_limit_memory(wanted) && !same_memory)
        return "memory limit";
    if (wanted->compute && wanted->compute != live->compute)
        return "compute share";
    if (wanted->headroom && wanted->headroom != live->headroom)
        return "headroom";
    for (int choice = 0; choice < CHOICE_TIMING; choice++)
        if (wanted->choices[choice] && (wanted->choices[choice] == 2) != (live->choices[choice] == 2))
            return "mode or policy";
    return NULL;
}

static bool agrees(const struct ledger *ledger, const struct ledger_plan *plan, struct error *error)
{
    struct terms live;
    ledger_read_terms(ledger, &live);
    struct quota_name name = quota_name(ledger->path);
    const char *what = difference(plan->terms, &live);
    if (what)
        return fail(error,
                    "the quota %s is in use with a different %s (memory %s%s, compute %s); change it with "
                    "gpuquota set %s, leave the limit out, or choose another --name",
                    name.text, what, amount_text(live.memory).text,
                    live.rule_count ? " and limits for single GPUs" : "",
                    live.compute ? share_text(live.compute).text : "none", name.text);
    if (*plan->parent && strncmp(plan->parent, ledger->file->header.parent, LEDGER_PATH) != 0)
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
    if (!quota_path(flags, name, path, error) || !resolve_rules(&flags->terms, true, error) ||
        !find_library(link->library, error) || !library_loads(link->library, error))
        return false;
    if (!link_can_lie_in(flags->dir, error) || !find_parent(path, parent, error) ||
        !quota_make_directory(flags, error))
        return false;

    struct ledger_plan plan = {&flags->terms, parent, 0600, true};
    ledger_replace(path, &plan); /* if there is an ended quota of this name */
    text_format(link->path, sizeof link->path, "%s" LINK_SUFFIX, path);
    return ledger_open(ledger, path, &plan, error) && agrees(ledger, &plan, error) &&
           link_place(link, error) && set_environment(link->path, path, error);
}
