#include "quota/apply_limits.h"

#include "config/parse.h"

static enum limits_change change_for(enum quota_kind kind, const struct effective_config *config,
                                     bool was_idle)
{
    switch (kind) {
    case SCHEDULER_QUOTA: /* the file outlives the container, whose next start may bring new limits */
        return was_idle && config->hami.gives_limits ? LIMITS_REPLACE : LIMITS_FILL;
    case USER_QUOTA: /* the user owns the file, and could have changed it */
        return LIMITS_FORCE;
    case PATH_QUOTA:
        return LIMITS_FILL;
    default: /* a process without a limit must not remove the one that the others have */
        return limits_have_any(config_limits(config, kind)) ? LIMITS_REPLACE : LIMITS_FILL;
    }
}

bool apply_limits(struct ledger *ledger, enum quota_kind kind, const struct effective_config *config,
                  bool was_idle, struct error *error)
{
    const struct limits *given = config_limits(config, kind);
    struct limits stored;
    if (kind == LINKED_QUOTA)
        return true;
    if (!ledger_change_limits(ledger, given, change_for(kind, config, was_idle)))
        return fail(error, "the ledger %s has no room for more than %d limits for single GPUs", ledger->path,
                    GPU_LIMITS_MAX);
    ledger_read_limits(ledger, &stored);
    if (kind == PATH_QUOTA && was_idle && given->memory && stored.memory && stored.memory != given->memory)
        WARN_ONCE("the ledger %s keeps its limit of %s; remove that file for %s to apply", ledger->path,
                  limit_value_text(stored.memory).text, limit_value_text(given->memory).text);
    return true;
}
