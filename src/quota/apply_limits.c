#include "quota/apply_limits.h"

#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "config/parse.h"
#include "hami/read.h"
#include "quota/origin.h"
#include "quota/paths.h"

static bool are_equivalent(const struct limits *one, const struct limits *other)
{
    return limits_are_within(one, other) && limits_are_within(other, one);
}

/* The stored limits, with those that a process gives laid over them. */
static struct limits overlay(const struct limits *stored, const struct limits *given)
{
    struct limits result = *given;
    if (!limits_have_memory(given))
        limits_copy_memory(&result, stored);
    if (!given->compute)
        limits_copy_compute(&result, stored);
    if (!limits_give_reserve(given))
        result.reserve = stored->reserve;
    result.memory = result.memory ? result.memory : stored->memory;
    result.idle_suspend = result.idle_suspend ? result.idle_suspend : stored->idle_suspend;
    result.headroom = result.headroom ? result.headroom : stored->headroom;
    for (int option = 0; option < OPTIONS_MAX; option++)
        result.options[option] = result.options[option] ? result.options[option] : stored->options[option];
    return result;
}

static void warn_of_kept_limits(const struct ledger *ledger, const struct limits *given, const char *reason)
{
    struct limits stored;
    ledger_read_limits(ledger, &stored);
    WARN_ONCE("the quota %s keeps its limits (%s), not this process's (%s): %s",
              quota_label(ledger->path).text, limits_summary(&stored).text, limits_summary(given).text,
              reason);
}

static void warn_of_raised_limits(const struct ledger *ledger, const struct limits *wanted,
                                  const struct limits *stored, const char *state)
{
    WARN_ONCE("the quota %s %s, and takes this process's limits (%s) in place of its last (%s)",
              quota_label(ledger->path).text, state, limits_summary(wanted).text,
              limits_summary(stored).text);
}

struct raise {
    const struct ledger *ledger; /* NULL if nobody is in it */
    const struct settings *given;
};

/* An ancestor forbids it if it is in the quota, or was started with tighter limits, as a launcher may be. */
static bool ancestor_allows(int32_t pid, void *context)
{
    const struct raise *raise = context;
    struct environment environment = {0};
    struct settings started;
    struct error ignored;
    char path[32];
    if (raise->ledger && process_maps_file(pid, strrchr(raise->ledger->path, '/')))
        return false;
    str_format(path, sizeof path, "/proc/%d/environ", pid);
    if (!variables_read(&environment.other, path, '\0'))
        return true;
    settings_from_environment(&environment, &started, &ignored);
    variables_free(&environment.other);
    settings_complete_reserve(&started, &ignored);
    settings_default_modes_to(&started, raise->given);
    if (!started.limits.options[OPTION_PRIORITY])
        started.limits.options[OPTION_PRIORITY] = raise->given->limits.options[OPTION_PRIORITY];
    return limits_are_within(&raise->given->limits, &started.limits);
}

/* The change comes first, because another process may open the ledger at any moment. */
static bool apply_to_idle_default(struct ledger *ledger, const struct settings *settings)
{
    bool has_room = ledger_change_limits(ledger, &settings->limits, LIMITS_REPLACE);
    if (!proc_walk_ancestors(ancestor_allows, &(struct raise){NULL, settings}))
        WARN_ONCE("this process's limits (%s) apply, although an ancestor was started with tighter ones; "
                  "gpuquota run keeps a job in one quota",
                  limits_summary(&settings->limits).text);
    return has_room;
}

/* Unrelated jobs share this quota, and the last one's limits hold. But no job raises its own. */
static bool apply_to_default(struct ledger *ledger, const struct settings *settings, bool was_idle)
{
    const struct limits *given = &settings->limits;
    struct limits stored;
    ledger_read_limits(ledger, &stored);
    struct limits wanted = overlay(&stored, given);
    if (!limits_have_any(given) && !(was_idle && given->options[OPTION_PRIORITY]))
        return ledger_change_limits(ledger, given, LIMITS_FILL);
    if (was_idle)
        return apply_to_idle_default(ledger, settings);
    if (limits_are_within(given, &stored))
        return ledger_change_limits(ledger, given, LIMITS_REPLACE);
    if (ledger_was_given(ledger, given) || are_equivalent(&wanted, &stored))
        return true;
    if (limits_are_within(&wanted, &stored))
        return ledger_change_limits(ledger, &wanted, LIMITS_REPLACE);
    bool can_see_ancestors = access("/proc/self/stat", R_OK) == 0;
    if (can_see_ancestors && proc_walk_ancestors(ancestor_allows, &(struct raise){ledger, settings})) {
        warn_of_raised_limits(ledger, &wanted, &stored, "is shared with other jobs");
        return ledger_change_limits(ledger, &wanted, LIMITS_REPLACE);
    }
    bool has_room = ledger_change_limits(ledger, given, LIMITS_FILL);
    warn_of_kept_limits(ledger, given, "a job cannot raise its own; gpuquota set can");
    return has_room;
}

static bool apply_to_path(struct ledger *ledger, const struct limits *given, bool was_idle)
{
    struct limits stored;
    bool has_room = ledger_change_limits(ledger, given, LIMITS_FILL);
    ledger_read_limits(ledger, &stored);
    struct limits wanted = overlay(&stored, given);
    if (was_idle && given->memory && stored.memory && stored.memory != given->memory)
        WARN_ONCE("the ledger %s keeps its limit of %s; remove that file for %s to apply", ledger->path,
                  limit_value_text(stored.memory).text, limit_value_text(given->memory).text);
    else if ((limits_have_any(given) || given->options[OPTION_PRIORITY]) &&
             !ledger_was_given(ledger, given) && !are_equivalent(&wanted, &stored))
        warn_of_kept_limits(ledger, given, "a ledger keeps its first limits; gpuquota set changes them");
    return has_room;
}

/* A looser limit needs no word, since the tighter one holds. */
static void check_linked(const struct ledger *ledger, const struct limits *given)
{
    struct limits stored;
    ledger_read_limits(ledger, &stored);
    struct limits wanted = stored;
    if (limits_have_memory(given))
        limits_copy_memory(&wanted, given);
    if (given->compute)
        limits_copy_compute(&wanted, given);
    if (given->options[OPTION_PRIORITY])
        wanted.options[OPTION_PRIORITY] = given->options[OPTION_PRIORITY];
    if (given->idle_suspend)
        wanted.idle_suspend = given->idle_suspend;
    if (!limits_are_within(&stored, &wanted))
        warn_of_kept_limits(ledger, given, "inside gpuquota run, only another gpuquota run makes a quota");
}

/* Without the container's start to go by, a process that finds the ledger idle may be the first after a
 * restart, so it is believed. But a limit that it merely lacks stays, and a limit that rises is reported. */
static bool apply_to_scheduler(struct ledger *ledger, const struct hami_env *hami, bool was_idle)
{
    const struct limits *given = &hami->settings.limits;
    if (was_idle && hami->start_id) {
        ledger_note_container_start(ledger, hami->start_id);
        return ledger_change_limits(ledger, given, LIMITS_REPLACE);
    }
    struct limits stored;
    if (ledger_was_given(ledger, given))
        return true;
    if (!ledger_change_limits(ledger, given, LIMITS_FILL))
        return false;
    if (!hami->gives_limits)
        return true;
    ledger_read_limits(ledger, &stored);
    if (was_idle && limits_are_within(given, &stored))
        return ledger_change_limits(ledger, given, LIMITS_REPLACE);
    struct limits wanted = hami_limits_over(hami, &stored);
    if (are_equivalent(&wanted, &stored))
        return true;
    if (!was_idle) {
        warn_of_kept_limits(ledger, given, "it is in use");
        return true;
    }
    if (!limits_are_within(&wanted, &stored))
        warn_of_raised_limits(ledger, &wanted, &stored, "was not in use");
    return ledger_change_limits(ledger, &wanted, LIMITS_REPLACE);
}

bool apply_limits(struct ledger *ledger, enum quota_kind kind, const struct effective_config *config,
                  bool was_idle, struct error *error)
{
    const struct limits *given = config_limits(config, kind);
    bool has_room = true;
    switch (kind) {
    case LINKED_QUOTA:
        check_linked(ledger, given);
        break;
    case PATH_QUOTA:
        origin_check(ledger);
        has_room = apply_to_path(ledger, given, was_idle);
        break;
    case DEFAULT_QUOTA:
        origin_check(ledger);
        has_room = apply_to_default(ledger, &config->environment, was_idle && ledger->was_alone);
        break;
    case SCHEDULER_QUOTA:
        has_room = apply_to_scheduler(ledger, &config->hami, was_idle);
        break;
    case USER_QUOTA:
    case MACHINE_QUOTA: /* a file that only names the ledger leaves its limits alone */
        has_room = ledger_change_limits(
            ledger, given, limits_have_any(given) || config->file.has_none ? LIMITS_REPLACE : LIMITS_FILL);
    }
    return has_room || fail(error, "the ledger %s has no room for more than %d limits for single GPUs",
                            ledger->path, GPU_LIMITS_MAX);
}

void warn_of_scheduler(const struct ledger *ledger, const struct effective_config *config)
{
    const struct hami_env *hami = &config->hami;
    struct limits stored = {0};
    if (ledger_is_open(ledger))
        ledger_read_limits(ledger, &stored);
    if (hami->has_lost_variables && !limits_have_any(&stored))
        WARN_ONCE(
            "this process has no limit: it lacks the scheduler's variables, and no other process has brought "
            "them yet; put them in /overrideEnv");
    if (!ledger_is_open(ledger))
        return;
    if (config->differs_from_start)
        WARN_ONCE("this process's variables differ from those that the container was started with; the "
                  "container's quota holds (%s, in %s)",
                  limits_summary(&stored).text, hami->cache);
    if (hami->is_in_fallback)
        WARN_ONCE("this user may not write to %s/containers, so the cache is %s. The limits hold, but the "
                  "scheduler's monitor will not see this container",
                  hami->mount, hami->cache);
}

/* A card's nominal size, such as 24G, is no mistake, although the driver keeps a part of it. */
void warn_of_oversized_limit(struct ledger *ledger, const struct gpu_id *gpu)
{
    struct limits limits;
    ledger_read_limits(ledger, &limits);
    uint64_t value = limits_value_on(&limits, gpu);
    if (value < LIMIT_FRACTION && value > gpu->size + gpu->size / 8 &&
        ledger_note_oversized_limit(ledger, value))
        log_msg("warning: the limit of %s is more than the %s that %s has, so it holds nothing back there",
                size_text(value).text, size_text(gpu->size).text, gpu_label(gpu).text);
}

static void remove_limits(const char *path, const struct limits *none)
{
    struct ledger ledger;
    struct error ignored;
    if (!ledger_open(&ledger, locate_ledger(path), NULL, &ignored))
        return;
    ledger_change_limits(&ledger, none, LIMITS_REPLACE);
    ledger_close(&ledger);
}

/* A file that is silent lifts nothing: a container may share /dev/shm with a host whose file it cannot see.
 */
void remove_lifted_limits(const struct system_quotas *system, const struct effective_config *config)
{
    char path[LEDGER_PATH];
    struct stat status;
    user_ledger_path(geteuid(), path);
    if (config->file.has_sections && !*system->paths[USER_QUOTA] && lstat(path, &status) == 0 &&
        status.st_uid == geteuid())
        remove_limits(path, &config->file.user);
    machine_ledger_path(path);
    if (config->file.has_none && !*system->paths[MACHINE_QUOTA])
        remove_limits(path, &config->file.limits);
}
