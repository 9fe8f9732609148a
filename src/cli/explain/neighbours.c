#include "cli/explain/explain.h"

#include <inttypes.h>
#include <unistd.h>

#include "node/proc.h"
#include "node/records.h"
#include "util/file.h"

#define IDLE_AFTER (60 * SECOND)

enum {
    COMMAND_SHOWN = 60
};

int32_t visible_pid(const struct process_id *process)
{
    int32_t pid = 0;
    if (process->pid)
        process_translate(&process, &pid, 1);
    return pid;
}

bool is_still_running(const struct process_id *process)
{
    uint64_t start_ticks;
    return process_is_running(visible_pid(process), &start_ticks) && start_ticks == process->start_ticks;
}

struct short_text neighbour_user(const struct failure_neighbour *neighbour)
{
    return neighbour->process.uid == UNKNOWN_USER ? (struct short_text){""}
                                                  : user_text(neighbour->process.uid);
}

struct quota_name neighbour_quota(const struct failure_neighbour *neighbour)
{
    return quota_label_of_name(neighbour->process.uid, neighbour->quota);
}

/* The program's directory would leave no room for the arguments, which tell jobs apart. */
static const char *without_directory(const char *command)
{
    const char *slash = memrchr(command, '/', strcspn(command, " "));
    return slash ? slash + 1 : command;
}

void describe_neighbour(char *text, const struct failure_neighbour *neighbour)
{
    int32_t pid = visible_pid(&neighbour->process);
    char command[COMMAND_SHOWN + 1];
    bool is_whole = str_copy(command, sizeof command, without_directory(neighbour->command));
    str_sanitize(command);
    if (neighbour->flags & NEIGHBOUR_IS_RESERVATION)
        APPEND(text, "the reservation of ");
    if (neighbour->process.uid == geteuid())
        APPEND(text, "your ");
    else if (neighbour->process.uid != UNKNOWN_USER)
        APPEND(text, "%s's ", neighbour_user(neighbour).text);
    if (neighbour->flags & NEIGHBOUR_IS_RESERVATION || !neighbour->process.pid) {
        APPEND(text, "quota %s", neighbour_quota(neighbour).text);
        return;
    }
    APPEND(text, "PID %d%s", pid ? pid : neighbour->process.pid, pid ? "" : " of a container");
    if (neighbour->flags & NEIGHBOUR_IS_JOB)
        APPEND(text, " in the quota %s", neighbour->quota);
    if (*command)
        APPEND(text, " (%s%s)", command, is_whole ? CUT_MARK(neighbour->command) : "...");
}

struct lock_search {
    char ending[48];
    int32_t pid;
};

static bool is_the_lock(char *line, void *context)
{
    return str_starts_with(line, "lock:") &&
           str_ends_with(line, ((const struct lock_search *)context)->ending);
}

static bool lacks_lock(int32_t fd, void *context)
{
    char path[64];
    str_format(path, sizeof path, "/proc/%d/fdinfo/%d", ((const struct lock_search *)context)->pid, fd);
    return !file_find_line(path, is_the_lock, context);
}

static bool has_no_such_file(int32_t pid, void *context)
{
    char path[32];
    ((struct lock_search *)context)->pid = pid;
    str_format(path, sizeof path, "/proc/%d/fdinfo", pid);
    return proc_walk(path, lacks_lock, context);
}

/* The memory lasts as long as the file that has its liveness lock, and /proc shows who has that file open. */
int32_t find_forked_holder(const struct quota_list *ancestors, const struct process_id *process)
{
    struct lock_search search = {0};
    for (const struct quota_snapshot *quota = ancestors->items; quota < ancestors->items + ancestors->count;
         quota++)
        for (const struct gpu_snapshot *gpu = quota->gpus; gpu < quota->gpus + quota->gpu_count; gpu++)
            for (const struct process_snapshot *slot = gpu->processes;
                 slot < gpu->processes + gpu->process_count; slot++)
                if (slot->used && slot->liveness_lock && same_process(&slot->id, process))
                    str_format(search.ending, sizeof search.ending, " %" PRIu64 " %" PRIu64,
                               slot->liveness_lock, slot->liveness_lock);
    return *search.ending && visible_pid(process) && !is_still_running(process) &&
                   !proc_walk("/proc", has_no_such_file, &search)
               ? search.pid
               : 0;
}

/* Another user's quota, or one whose name a shell would mangle, is named by a PID. */
static struct quota_name job_argument(const struct failure_neighbour *neighbour)
{
    static const char plain[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-";
    struct quota_name name = neighbour_quota(neighbour);
    if (neighbour->process.uid != geteuid() || name.text[strspn(name.text, plain)] || *name.text == '-' ||
        str_ends_with(name.text, "."))
        str_format(name.text, sizeof name.text, "%d", visible_pid(&neighbour->process));
    return name;
}

/* What the record of the job that a process is in says now. */
struct job_state {
    bool is_suspended;
    int64_t idle; /* 0 if unknown */
};

static struct job_state read_job_state(int32_t pid)
{
    struct record_list records;
    struct job_state state = {0};
    records_read_with_pids(&records);
    const struct record *record = record_of_process(&records, pid);
    int64_t active_at = record ? record_active_at(record) : 0;
    state.is_suspended = record && record->header.flags & RECORD_IS_SUSPENDED;
    state.idle = active_at ? clock_ns(CLOCK_REALTIME) - active_at : 0;
    records_free(&records);
    return state;
}

/* A ledger can say anything of a PID, so what is about to be ended is described as the kernel knows it. */
static void act_on_running(char *action, const struct failure_neighbour *recorded)
{
    struct failure_neighbour verified = *recorded, *neighbour = &verified;
    verified.process.uid = process_user(visible_pid(&recorded->process));
    process_command_sanitized(visible_pid(&recorded->process), verified.command, sizeof verified.command);
    *action = '\0';
    describe_neighbour(action, neighbour);
    bool is_reservation = neighbour->flags & NEIGHBOUR_IS_RESERVATION;
    struct job_state job = read_job_state(visible_pid(&recorded->process));
    if (job.is_suspended) {
        APPEND(action, " has been suspended since, and holds no GPU memory now.");
        return;
    }
    APPEND(action, is_reservation ? " belongs to a job that is still running" : " is still running");
    if (job.idle >= IDLE_AFTER)
        APPEND(action, ", but has been idle for %s", duration_text(job.idle).text);
    if (neighbour->process.uid == UNKNOWN_USER)
        APPEND(action, ". /proc hides its owner, whom an administrator can find.");
    else if (neighbour->process.uid != geteuid() && geteuid() != 0)
        APPEND(action, ". Ask %s about it.", neighbour_user(neighbour).text);
    else if (job.idle >= IDLE_AFTER && (is_reservation || neighbour->flags & NEIGHBOUR_IS_JOB))
        APPEND(action, ". To move its job to host memory: gpuquota suspend %s", job_argument(neighbour).text);
    else if (is_reservation)
        APPEND(action, ". To release it: gpuquota set %s --reserve none", job_argument(neighbour).text);
    else if (neighbour->flags & NEIGHBOUR_IS_JOB)
        APPEND(action, ". To end its job: gpuquota kill %s", job_argument(neighbour).text);
    else
        APPEND(action, ". To end it: kill %d", visible_pid(&neighbour->process));
}

void neighbour_action(char action[PARAGRAPH_MAX], const struct failure_neighbour *neighbour,
                      const struct quota_list *ancestors)
{
    int32_t forked = ancestors ? find_forked_holder(ancestors, &neighbour->process) : 0;
    *action = '\0';
    describe_neighbour(action, neighbour);
    if (forked)
        APPEND(action, " has ended, but PID %d, which it forked, keeps its memory. To end that: kill %d",
               forked, forked);
    else if (neighbour->flags & NEIGHBOUR_HAD_ENDED)
        APPEND(action, " had ended, but a process that it forked kept its memory. If that is still in use, "
                       "fuser -v /dev/nvidiactl lists the candidates.");
    else if (!visible_pid(&neighbour->process))
        APPEND(action,
               " cannot be seen from here. gpuquota top on the host shows whether it is still there.");
    else if (is_still_running(&neighbour->process))
        act_on_running(action, neighbour);
    else
        *action = '\0';
}
