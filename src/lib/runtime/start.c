/* Start-up: the first request to the driver reads the settings and opens the ledgers.
 *
 * Reading the settings can enter the dynamic loader, so no thread may wait for another to do it. Threads that
 * start together each do all the work, as processes do. The first to finish publishes its result.
 * A start that fails is tried again, since the cause may pass. So is any start once the process has
 * changed user, because each user may have a quota. */
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "config/env.h"
#include "hami/read.h"
#include "lib/runtime/private.h"
#include "nvidia/rm_ioctl.h"
#include "quota/node_dir.h"
#include "util/bypass.h"
#include "util/clock.h"

#define TRUNCATION_CHECK_PERIOD (10 * MILLISECOND)
#define RETRY_PERIOD (100 * MILLISECOND) /* while memory is let through; a refusal always tries first */

/* On the heap: it is too large for a host's small stacks. Never freed once published. */
struct membership {
    struct membership *previous; /* of the user that the process was before */
    uid_t user;
    struct hierarchy *hierarchy; /* `opened`, or the previous one if that has the same quotas */
    struct hierarchy opened;
    struct hami_env hami;
    char node_dir[LEDGER_PATH];
};

static struct membership *_Atomic newest, *_Atomic current;

/* Locked. What the last attempt found. */
static struct {
    uid_t user;
    bool fails_open;
    int64_t retry_at;
    struct error error;
} last;

struct hierarchy *runtime_hierarchy(void)
{
    struct membership *membership = current;
    return membership ? membership->hierarchy : NULL;
}

const struct hami_env *runtime_hami_env(void)
{
    return &newest->hami;
}

const char *runtime_node_dir(void)
{
    return newest->node_dir;
}

bool fail_for_damage(const struct ledger *ledger, struct error *error)
{
    return fail(error, "the ledger %s was cut short or overwritten while in use; stop its jobs and remove it",
                ledger->path);
}

/* The limits in a ledger that has been overwritten mean nothing, so the settings decide then. */
static bool must_refuse(void)
{
    const struct hierarchy *hierarchy = runtime_hierarchy();
    bool is_intact = hierarchy != NULL;
    for (int level = 0; is_intact && level < hierarchy->depth; level++)
        is_intact = ledger_is_intact(&hierarchy->levels[level]);
    return is_intact ? hierarchy_is_strict(hierarchy) : !last.fails_open;
}

bool runtime_cannot_count(const char *reason)
{
    static int64_t quiet_until;
    static unsigned quiet_fork_count;
    struct hierarchy *hierarchy = runtime_hierarchy();
    bool refuses = must_refuse();
    for (int level = 0; hierarchy && level < hierarchy->depth; level++)
        ledger_note_uncounted(&hierarchy->levels[level], reason, refuses);

    int64_t now = clock_ns(CLOCK_MONOTONIC);
    if (now < quiet_until && quiet_fork_count == fork_count)
        return refuses;
    quiet_until = refuses ? now + 60 * SECOND : INT64_MAX;
    quiet_fork_count = fork_count;
    const char *stop = str_ends_with(reason, "?") ? "" : ".";
    if (refuses)
        runtime_log("%s%s GPU memory is refused until this is fixed (GPUQUOTA_ON_ERROR=allow lets it through "
                    "unlimited)",
                    reason, stop);
    else
        runtime_log("warning: %s%s GPU memory goes uncounted and unlimited", reason, stop);
    return refuses;
}

/* The fault may lie in the settings or in an enclosing quota. The process's own ledger, if it exists, can
 * then still tell `explain` of it. */
static void note_failed_start(const struct effective_config *config, const char *reason, bool refuses)
{
    struct ledger ledger;
    struct error ignored;
    struct stat status;
    char path[LEDGER_PATH];
    if (config_own_ledger(config, path, &ignored) && lstat(path, &status) == 0 &&
        (status.st_uid == geteuid() || status.st_uid == 0) &&
        ledger_open(&ledger, locate_ledger(path), NULL, &ignored)) {
        ledger_note_uncounted(&ledger, reason, refuses);
        ledger_close(&ledger);
    }
}

static bool have_same_levels(const struct hierarchy *a, const struct hierarchy *b)
{
    bool are_same = a->depth == b->depth;
    for (int level = 0; are_same && level < a->depth; level++)
        are_same = a->levels[level].identity == b->levels[level].identity;
    return are_same;
}

static bool open_hierarchy(struct membership *membership, const struct effective_config *config,
                           struct error *error)
{
    struct hierarchy *before = membership->previous ? membership->previous->hierarchy : NULL;
    if (before ? !hierarchy_open_for_user(&membership->opened, before, config, error)
               : !hierarchy_open(&membership->opened, config, error))
        return false;
    /* The process then keeps its slots, which the new user might not be allowed to take. */
    membership->hierarchy =
        before && have_same_levels(before, &membership->opened) ? before : &membership->opened;
    return true;
}

static struct membership *open_membership(uid_t user, bool *fails_open, struct error *error)
{
    static atomic_bool has_read;
    struct effective_config *config = malloc(sizeof *config);
    struct membership *membership = config ? malloc(sizeof *membership) : NULL;
    bool is_open = membership || fail(error, "no memory to read the settings");
    if (membership) {
        config_read(config);
        if (!atomic_exchange(&has_read, true) && !*config->linked_ledger) /* otherwise `run` has warned */
            environment_warn_of_unknown();
        membership->previous = newest;
        membership->user = user;
        membership->hami = config->hami;
        node_dir_path(&config->environment, membership->node_dir);
        *fails_open = config_fails_open(config);
        is_open = open_hierarchy(membership, config, error);
        if (!is_open)
            note_failed_start(config, error->text, !*fails_open);
    }
    free(config);
    if (is_open)
        return membership;
    free(membership);
    return NULL;
}

/* Locked. Makes this user's membership the current one, or none. True if there is one. */
static bool switch_to(uid_t user)
{
    struct membership *membership = newest;
    while (membership && membership->user != user)
        membership = membership->previous;
    if (membership != current)
        handles_epoch++; /* no answer to a query may be repeated */
    current = membership;
    return membership != NULL;
}

/* True if this thread has published a new membership. */
static bool join(uid_t user, struct error *error)
{
    bool fails_open = false;
    struct membership *opened = open_membership(user, &fails_open, error);
    runtime_lock();
    bool is_first = !switch_to(user);
    if (is_first)
        last.fails_open = fails_open;
    if (is_first && opened) {
        opened->previous = newest;
        newest = opened;
        switch_to(user);
    } else if (is_first) {
        last.user = user;
        last.error = *error;
        last.retry_at = fails_open ? clock_ns(CLOCK_MONOTONIC) + RETRY_PERIOD : 0;
        runtime_cannot_count(error->text);
    }
    runtime_unlock();
    if (opened && !is_first) {
        hierarchy_close(&opened->opened);
        free(opened);
    }
    return opened && is_first;
}

struct hierarchy *runtime_start(int fd, struct error *error)
{
    uid_t user = geteuid();
    const struct membership *membership = current;
    if (membership && membership->user == user)
        return membership->hierarchy;
    runtime_lock();
    bool was_known = switch_to(user);
    bool is_due = !was_known && (last.user != user || clock_ns(CLOCK_MONOTONIC) >= last.retry_at);
    *error = last.error;
    runtime_unlock();
    if (was_known || (is_due && join(user, error)))
        FOR_EACH_MODULE (module)
            if ((*module)->start)
                (*module)->start(fd);
    return runtime_hierarchy();
}

static void guard_level(struct ledger *ledger)
{
    struct error error;
    if (!ledger_guard(ledger) && !fail_for_damage(ledger, &error))
        runtime_cannot_count(error.text);
}

void guard_multi_user_ledger(void)
{
    int saved_errno = errno;
    for (const struct membership *membership = newest; membership; membership = membership->previous) {
        struct ledger *outermost = &membership->hierarchy->levels[membership->hierarchy->depth - 1];
        if (outermost->is_multi_user)
            guard_level(outermost);
    }
    errno = saved_errno;
}

void check_for_truncation(void)
{
    static _Atomic int64_t checked_at;
    struct hierarchy *hierarchy = runtime_hierarchy();
    int64_t now = clock_ns(CLOCK_MONOTONIC_COARSE);
    if (!hierarchy || now - checked_at < TRUNCATION_CHECK_PERIOD)
        return;
    runtime_lock();
    for (int level = 0; level < hierarchy->depth; level++)
        guard_level(&hierarchy->levels[level]);
    checked_at = now;
    runtime_unlock();
}

struct caller_state runtime_enter(void)
{
    static atomic_bool is_active_copy;
    struct caller_state caller = {.error_number = errno};
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &caller.cancel_state);
    if (!is_active_copy) {
        next_ioctl(-1, BYPASS_REQUEST, NULL);
        lock_init();
        is_active_copy = true;
    }
    check_for_truncation();
    return caller;
}

void runtime_leave(struct caller_state caller)
{
    pthread_setcancelstate(caller.cancel_state, NULL);
    errno = caller.error_number;
}
