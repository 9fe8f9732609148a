/* Finds the quota that a process is in. */
#include <sys/stat.h>
#include <unistd.h>

#include "node/lookup.h"
#include "node/proc.h"

static bool lists_process(const struct quota_snapshot *quota, int32_t pid)
{
    for (const struct gpu_snapshot *gpu = quota->gpus; gpu < quota->gpus + quota->gpu_count; gpu++)
        for (size_t i = 0; i < gpu->process_count; i++)
            if (gpu->processes[i].alive && gpu->processes[i].pid == pid)
                return true;
    return false;
}

static int depth_of(const struct found_quota *quota)
{
    int depth = 0;
    while ((quota = quota->parent))
        depth++;
    return depth;
}

/* A ledger can list any PID, so the process must also map it. */
static const struct found_quota *innermost_quota(const struct scan *scan, const struct record *record,
                                                 int32_t pid)
{
    const struct found_quota *best = NULL;
    for (size_t i = 0; i < scan->count; i++) {
        const struct found_quota *quota = scan->quotas[i];
        const struct quota_snapshot *snapshot = &quota->snapshot;
        bool matches =
            record ? snapshot->identity == record->header.quota && snapshot->owner == record->owner
                   : lists_process(snapshot, pid) && process_maps_ledger(pid, quota->inode, snapshot->path);
        if (matches && (!best || depth_of(quota) > depth_of(best)))
            best = quota;
    }
    return best;
}

/* A record can name any file, and is believed only about its owner's. */
bool find_ledger_of_record(const struct record *record, char path[LEDGER_PATH], struct error *error)
{
    struct stat status;
    if (record->owner != geteuid() && geteuid() != 0)
        return fail(error, "the quota %s is %s's; only they and root can read or change it",
                    record_label(record).text, user_text(record->owner).text);
    return (process_find_mapping(record_pid(record), record->header.quota, path, LEDGER_PATH) &&
            stat(path, &status) == 0 && status.st_uid == record->owner) ||
           fail(error, "the ledger of the quota %s cannot be found from here; give its path, or add --dir",
                record_label(record).text);
}

bool find_quota_of_process(const struct listing *listing, int32_t pid, char path[LEDGER_PATH],
                           struct error *error)
{
    if (process_user(pid) == UNKNOWN_USER)
        return fail(error, "there is neither a quota named \"%d\" nor such a process", pid);
    const struct record *record = record_of_process(&listing->records, pid);
    if (record && !scan_has_ledger(&listing->scan, record)) {
        if (find_ledger_of_record(record, path, error))
            return true;
        if (record->owner != geteuid() && geteuid() != 0)
            return fail(error, "process %d is in %s's quota %s, which only they and root can read or change",
                        pid, user_text(record->owner).text, record_label(record).text);
    }
    const struct found_quota *quota = innermost_quota(
        &listing->scan, record && !(record->header.flags & RECORD_OF_PROCESS) ? record : NULL, pid);
    if (quota)
        return str_copy(path, LEDGER_PATH, quota->snapshot.path);
    if (record && !scan_has_ledger(&listing->scan, record))
        return false;
    return fail(error, "process %d is in no quota that this user can read", pid);
}
