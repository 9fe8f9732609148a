#include "cli/explain/explain.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "node/walk.h"
#include "util/clock.h"

enum {
    DEPTH_MAX = 2
};

static int64_t last_event(const struct quota_snapshot *quota)
{
    int64_t at = quota->run_ended_at > quota->created_at ? quota->run_ended_at : quota->created_at;
    return quota->failure_count && quota->failures[0].facts.at > at ? quota->failures[0].facts.at : at;
}

static bool was_run_again(const struct quota_list *list, const struct quota_snapshot *quota)
{
    for (const struct quota_snapshot *later = list->items; later < list->items + list->count; later++)
        if (quota->run_ended_at && later->run_started_at > quota->run_ended_at &&
            strcmp(later->command, quota->command) == 0)
            return true;
    return false;
}

/* A recent failure ranks highest, then any use of a GPU. */
static int relevance(const struct quota_list *list, struct quota_snapshot *quota)
{
    struct quota_list alone = {.count = 1, .items = quota};
    struct diagnosis diagnosis;
    bool is_fresh = quota->active ||
                    (last_event(quota) > clock_ns(CLOCK_REALTIME) - RECENT && !was_run_again(list, quota));
    diagnose(&diagnosis, &alone, run_result_of(quota));
    diagnosis_free(&diagnosis);
    return is_fresh && diagnosis.outcome >= OUTCOME_OVER_LIMIT ? (int)diagnosis.outcome
                                                               : quota->gpu_count > 0 || quota->has_uncounted;
}

static enum selection_result choose(struct quota_list *list, char path[LEDGER_PATH], struct error *error)
{
    const struct quota_snapshot *best = NULL;
    int best_relevance = 0;
    for (size_t i = 0; i < list->count; i++) {
        struct quota_snapshot *quota = &list->items[i];
        int found = relevance(list, quota);
        if (!best || found > best_relevance ||
            (found == best_relevance && last_event(quota) > last_event(best))) {
            best = quota;
            best_relevance = found;
        }
    }
    enum selection_result result = best_relevance >= OUTCOME_OVER_LIMIT ? SELECTED
                                   : best                               ? SELECTED_BY_DEFAULT
                                                                        : SELECTION_EMPTY;
    if (best)
        str_copy(path, LEDGER_PATH, best->path);
    if (result != SELECTED && list->unreadable) {
        fail(error, "a ledger cannot be read, so its job's GPU memory may have been refused; "
                    "remove it, or name another quota to explain");
        result = SELECTION_FAILED;
    }
    quotas_free(list);
    return result;
}

struct selection {
    struct quota_list list;
    struct error *error;
};

static void add_candidate(const struct walk_entry *file, void *context)
{
    struct selection *candidates = context;
    quotas_add(&candidates->list, file->path, SNAPSHOT_FAILURES, candidates->error);
}

static bool find_at_path(const char *argument, char path[LEDGER_PATH], struct error *error)
{
    char absolute[PATH_MAX];
    struct stat status;
    if (!realpath(argument, absolute) || stat(absolute, &status) != 0 || access(absolute, R_OK) != 0)
        return fail(error, "cannot read %s: %s", argument, strerror(errno));
    if (!S_ISDIR(status.st_mode))
        return find_quota(absolute, path, error);
    struct selection candidates = {.error = error};
    fail(error, "there is no ledger in %s, nor up to %d levels below it", argument, DEPTH_MAX);
    walk_ledgers(absolute, &(struct walk){add_candidate, &candidates, DEPTH_MAX, .flags = WALK_ANY_NAME});
    return choose(&candidates.list, path, error) <= SELECTED_BY_DEFAULT;
}

static bool find_named(const char *argument, char path[LEDGER_PATH], struct error *error)
{
    if (*argument == '/')
        return find_at_path(argument, path, error);
    return find_quota(argument, path, error) ||
           (access(argument, F_OK) == 0 && find_at_path(argument, path, error));
}

enum selection_result select_quota(const char *argument, char path[LEDGER_PATH], struct error *error)
{
    if (argument)
        return find_named(argument, path, error) ? SELECTED : SELECTION_EMPTY;
    if (default_ledger(path))
        return SELECTED;
    struct quota_list list = {0};
    quotas_add_all(&list, SNAPSHOT_FAILURES);
    fail(error, "there is no quota to explain; start the job with gpuquota run -- COMMAND");
    return choose(&list, path, error);
}
