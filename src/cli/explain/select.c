#include "cli/explain/explain.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/explain/explain.h"
#include "hami/read.h"
#include "quota/paths.h"
#include "util/clock.h"

#define RECENT (3600 * SECOND)

enum {
    DEEPEST_FOLDER = 2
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

/* Fresh trouble comes first, then whatever has used a GPU. */
static int relevance(const struct quota_list *list, struct quota_snapshot *quota)
{
    struct quota_list alone = {.count = 1, .items = quota};
    struct diagnosis diagnosis;
    bool is_fresh = quota->active ||
                    (last_event(quota) > clock_ns(CLOCK_REALTIME) - RECENT && !was_run_again(list, quota));
    diagnose(&diagnosis, &alone, run_result_of(quota));
    diagnosis_free(&diagnosis);
    return is_fresh && diagnosis.outcome >= OUTCOME_OVER_LIMIT ? (int)diagnosis.outcome
                                                               : quota->gpu_count > 0;
}

static bool choose(struct quota_list *list, char path[LEDGER_PATH])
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
    bool found = best && str_copy(path, LEDGER_PATH, best->path);
    quotas_free(list);
    return found;
}

struct walk {
    struct quota_list list;
    struct error *error;
    int depth;
};

static void look_at(const char *path, void *context)
{
    struct walk *walk = context;
    struct stat status;
    struct error trouble;
    if (str_ends_with(path, "/.") || str_ends_with(path, "/..") || lstat(path, &status) != 0)
        return;
    if (S_ISDIR(status.st_mode) && walk->depth < DEEPEST_FOLDER) {
        walk->depth++;
        visit_files(path, "", look_at, walk);
        walk->depth--;
    }
    /* Outside a cache, a ledger may have any name, but has one size. */
    bool may_be_one = S_ISREG(status.st_mode) && !str_ends_with(path, TMP_SUFFIX) &&
                      (str_ends_with(path, LEDGER_SUFFIX) || is_named_as_a_cache(path) ||
                       status.st_size == LEDGER_FILE_SIZE || status.st_size == LEDGER_EXTENDED_SIZE);
    if (may_be_one && !quotas_add(&walk->list, path, SNAPSHOT_FAILURES, &trouble))
        *walk->error = trouble;
}

static bool find_at_path(const char *word, char path[LEDGER_PATH], struct error *error)
{
    char whole[PATH_MAX];
    struct stat status;
    if (!realpath(word, whole) || stat(whole, &status) != 0 || access(whole, R_OK) != 0)
        return fail(error, "cannot read %s: %s", word, strerror(errno));
    if (!S_ISDIR(status.st_mode))
        return find_quota(whole, path, error);
    struct walk walk = {.error = error};
    fail(error, "there is no ledger in %s, nor up to %d folders below it", word, DEEPEST_FOLDER);
    visit_files(whole, "", look_at, &walk);
    return choose(&walk.list, path);
}

bool select_quota(const char *word, char path[LEDGER_PATH], struct error *error)
{
    if (word && *word == '/')
        return find_at_path(word, path, error);
    if (word)
        return find_quota(word, path, error) || (access(word, F_OK) == 0 && find_at_path(word, path, error));
    if (own_ledger(path) && access(path, F_OK) == 0)
        return true;
    struct quota_list list = {0};
    quotas_add_all(&list, SNAPSHOT_FAILURES);
    return choose(&list, path) ||
           fail(error, "there is no quota to explain; start the job with gpuquota run -- COMMAND");
}
