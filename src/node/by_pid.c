/* Finds the quota that a PID or a colleague's name stands for. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "node/proc.h"
#include "node/records.h"
#include "node/scan.h"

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

bool find_quota_of_process(int32_t pid, char path[LEDGER_PATH], struct error *error)
{
    static const struct search_dirs standard;
    uint32_t user = process_user(pid);
    if (user == UNKNOWN_USER)
        return fail(error, "there is neither a quota named \"%d\" nor such a process", pid);
    struct record_list records;
    struct scan scan;
    records_read_with_pids(&records);
    scan_quotas(&scan, &standard);
    const struct record *record = record_of_process(&records, pid);
    const struct found_quota *quota =
        innermost_quota(&scan, record && !(record->header.flags & RECORD_OF_PROCESS) ? record : NULL, pid);
    if (quota)
        str_copy(path, LEDGER_PATH, quota->snapshot.path);
    else if (record && record->owner != geteuid() && geteuid() != 0)
        fail(error, "process %d is in %s's quota %s, which only they and root can read or change", pid,
             user_text(record->owner).text, record->header.name);
    else if (record)
        fail(
            error,
            "process %d is in the quota %s, whose ledger is in another directory; set GPUQUOTA_DIR as it has",
            pid, record->header.name);
    else
        fail(error, "process %d is in no quota that this user can read", pid);
    scan_free(&scan);
    records_free(&records);
    return quota != NULL;
}

void note_if_name_is_anothers(const char *name, struct error *error)
{
    struct record_list records;
    records_read_with_pids(&records);
    for (const struct record *record = records.items; record < records.items + records.count; record++) {
        if (record->owner == geteuid() || strcmp(record->header.name, name) != 0)
            continue;
        if (geteuid() == 0 && record_pid(record))
            fail(error, "the quota %s is %s's; name it by its PID, %d", name, user_text(record->owner).text,
                 record_pid(record));
        else
            fail(error, "the quota %s is %s's; only they and root can read or change it", name,
                 user_text(record->owner).text);
    }
    records_free(&records);
}
