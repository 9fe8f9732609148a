#include "lib/runtime/state.h"

#include <pthread.h>
#include <stdlib.h>

#include "config/env.h"
#include "util/clock.h"

struct session session;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int64_t quiet_until;

void runtime_lock(void)
{
    pthread_mutex_lock(&lock);
}

bool runtime_trylock(void)
{
    return pthread_mutex_trylock(&lock) == 0;
}

void runtime_unlock(void)
{
    pthread_mutex_unlock(&lock);
}

bool runtime_start(void)
{
    if (session.has_started)
        return session.is_open;
    session.has_started = true;
    struct effective_config *config = malloc(sizeof *config); /* too large for a host's small stacks */
    if (config) {
        config_read(config);
        if (!*config->linked_ledger) /* else `run` has said it */
            environment_warn_of_unknown();
        session.hami = config->hami;
        session.is_lenient = config_fails_open(config);
        session.is_open = hierarchy_open(&session.hierarchy, config, &session.trouble);
    } else {
        fail(&session.trouble, "no memory to read the settings");
    }
    free(config);
    if (!session.is_open)
        runtime_cannot_count(session.trouble.text);
    return session.is_open;
}

/* The terms in a ledger that has been overwritten mean nothing. */
static bool has_terms(void)
{
    bool are_whole = session.is_open;
    for (int level = 0; level < session.hierarchy.depth; level++)
        are_whole &= ledger_is_intact(&session.hierarchy.levels[level]);
    return are_whole;
}

bool runtime_cannot_count(const char *reason)
{
    bool refuse = has_terms() ? hierarchy_is_strict(&session.hierarchy) : !session.is_lenient;
    for (int level = 0; level < session.hierarchy.depth; level++)
        ledger_note_uncounted(&session.hierarchy.levels[level]);
    int64_t now = clock_ns(CLOCK_MONOTONIC);
    if (now < quiet_until)
        return refuse;
    quiet_until = refuse ? now + 60 * SECOND : INT64_MAX;
    const char *stop = str_ends_with(reason, "?") ? "" : ".";
    if (refuse)
        log_msg("%s%s GPU memory is refused until this is fixed (GPUQUOTA_ON_ERROR=allow lets it through "
                "unlimited)",
                reason, stop);
    else
        log_msg("warning: %s%s GPU memory goes uncounted and unlimited", reason, stop);
    return refuse;
}

void session_describe_process(struct slot_params *params)
{
    *params = (struct slot_params){
        .process = process_self(), .rank = environment_rank(), .local_rank = environment_local_rank()};
    process_command(0, params->command, sizeof params->command);
}

void session_after_fork(void)
{
    quiet_until = 0;
}
