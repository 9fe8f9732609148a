/* gpuquota kill: signals every process of a quota. */
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "cli/cli.h"
#include "hami/read.h"
#include "node/proc.h"
#include "node/records.h"
#include "node/scan.h"
#include "util/array.h"
#include "util/file.h"

enum {
    ANCESTORS_MAX = 256,
    ROUNDS_MAX = 100, /* with SIGKILL, for processes that were being started */
};

static bool apply_signal(int key, const char *value, void *target)
{
#define NAMED(name)      \
    {                    \
#name, SIG##name \
    }
    static const struct {
        const char *name;
        int number;
    } signals[] = {NAMED(HUP),    NAMED(INT),  NAMED(QUIT),  NAMED(ILL),  NAMED(TRAP), NAMED(ABRT),
                   NAMED(BUS),    NAMED(FPE),  NAMED(KILL),  NAMED(USR1), NAMED(SEGV), NAMED(USR2),
                   NAMED(PIPE),   NAMED(ALRM), NAMED(TERM),  NAMED(CHLD), NAMED(CONT), NAMED(STOP),
                   NAMED(TSTP),   NAMED(TTIN), NAMED(TTOU),  NAMED(URG),  NAMED(XCPU), NAMED(XFSZ),
                   NAMED(VTALRM), NAMED(PROF), NAMED(WINCH), NAMED(IO),   NAMED(PWR),  NAMED(SYS)};
    (void)key;
    char *end;
    long number = strtol(value, &end, 10);
    const char *name = strncasecmp(value, "SIG", 3) == 0 ? value + 3 : value;
    number = *end ? 0 : number;
    for (size_t i = 0; i < COUNT_OF(signals); i++)
        number = strcasecmp(name, signals[i].name) == 0 ? signals[i].number : number;
    *(int *)target = (int)number;
    if (number > 0 && number <= SIGRTMAX)
        return true;
    log_msg("--signal \"%.100s\": give a name such as TERM, INT or KILL, or a number from 1 to %d", value,
            SIGRTMAX);
    return false;
}

static const struct option_group kill_options = {
    (const struct argp_option[]){
        {"signal", KEY_FIRST, "SIGNAL", .doc = "a name such as INT or KILL, or a number (default: TERM)"},
        {0}},
    apply_signal};

struct targets {
    const struct quota_list *list;
    uint32_t user; /* whose processes, or UNKNOWN_USER for anybody's */
    struct record_list records;
    int signal;
    size_t count, refused;
    int32_t *signalled;
};

static bool is_of_quota(const struct quota_snapshot *quota, const struct record *record)
{
    return record->header.quota == quota->identity && record->owner == quota->owner &&
           !(record->header.flags & RECORD_OF_PROCESS);
}

/* A ledger can list any PID, so the process must also map it. */
static bool is_listed(const struct quota_snapshot *quota, int32_t pid)
{
    struct stat status;
    for (const struct gpu_snapshot *gpu = quota->gpus; gpu < quota->gpus + quota->gpu_count; gpu++)
        for (size_t i = 0; i < gpu->process_count; i++)
            if (gpu->processes[i].pid == pid && gpu->processes[i].alive)
                return stat(quota->path, &status) == 0 &&
                       process_maps_ledger(pid, status.st_ino, quota->path);
    return false;
}

/* A `run` that has a command, and its helpers, end by themselves when the job does. */
static bool is_in_quota(const struct targets *targets, const struct quota_snapshot *quota, int32_t pid)
{
    const struct record *end = targets->records.items + targets->records.count;
    struct task_state task;
    int32_t ancestor = pid;
    bool is_inside = false;
    for (int depth = 0; depth < ANCESTORS_MAX && !is_inside; depth++, ancestor = task.parent) {
        if (!read_task(ancestor, &task) || (depth == 0 && task.state == 'Z' && task.threads <= 1))
            return depth > 0 && is_listed(quota, pid);
        for (const struct record *record = targets->records.items; record < end; record++) {
            if ((ancestor != record->pid && ancestor != record->keeper_pid) ||
                record->header.flags & RECORD_OF_PROCESS)
                continue;
            if (depth == 0 && record->header.keeper.pid)
                return false;
            is_inside |= is_of_quota(quota, record);
        }
    }
    return is_inside || is_listed(quota, pid);
}

static bool is_target(const struct targets *targets, int32_t pid)
{
    if (targets->user != UNKNOWN_USER && process_user(pid) != targets->user)
        return false;
    for (size_t i = 0; i < targets->list->count; i++)
        if (targets->list->items[i].active && is_in_quota(targets, &targets->list->items[i], pid))
            return true;
    return false;
}

static bool is_signal_observer(int32_t pid)
{
    char path[32], name[32];
    str_format(path, sizeof path, "/proc/%d/comm", pid);
    return file_read(path, name, sizeof name) > 0 && strcmp(name, "gq-signals\n") == 0;
}

static bool collect(int32_t pid, void *context)
{
    struct targets *targets = context;
    for (size_t i = 0; i < targets->count; i++)
        if (targets->signalled[i] == pid)
            return true;
    int32_t *added = pid != getpid() && is_target(targets, pid) && !is_signal_observer(pid)
                         ? ARRAY_PUSH(targets->signalled, targets->count)
                         : NULL;
    if (added)
        *added = pid;
    return true;
}

static bool asks_to_end(int number)
{
    return number == SIGTERM || number == SIGINT || number == SIGHUP || number == SIGQUIT;
}

/* A stopped process acts on a request to end only once it is continued. */
static void signal_all(struct targets *targets)
{
    int number = targets->signal;
    for (size_t round = 0, done = 0; round < (number == SIGKILL ? ROUNDS_MAX : 1); round++) {
        proc_walk("/proc", collect, targets);
        if (done == targets->count)
            return;
        for (; done < targets->count; done++) {
            targets->refused += kill(targets->signalled[done], number) != 0 && errno == EPERM;
            if (asks_to_end(number))
                kill(targets->signalled[done], SIGCONT);
        }
    }
}

static void let_next_call_wake(const struct quota_snapshot *quota)
{
    struct ledger ledger;
    struct error ignored;
    if (!quota->awaits_resume || !ledger_open(&ledger, locate_ledger(quota->path), NULL, &ignored))
        return;
    uint32_t desired = ledger_desired(&ledger);
    if (desired_state(desired) == DESIRED_SUSPENDED)
        ledger_change_desired(&ledger, desired, DESIRED_IDLE);
    ledger_close(&ledger);
}

/* A signal's handler may need the GPU to save the job's state. One user's end wakes nobody else. */
static void let_handlers_wake(const struct quota_list *list, uint32_t user)
{
    struct scan scan;
    scan_quotas(&scan, &ctx->lookup.dirs);
    for (const struct quota_snapshot *quota = list->items; quota < list->items + list->count; quota++) {
        if (user != UNKNOWN_USER && is_machine_quota(quota))
            continue;
        let_next_call_wake(quota);
        for (size_t i = 0; i < scan.count; i++)
            if (quota_is_inside(scan.quotas[i], quota->identity))
                let_next_call_wake(&scan.quotas[i]->snapshot);
    }
    scan_free(&scan);
}

static bool signal_quotas(const struct quota_list *list, const char *what, uint32_t user, int number,
                          struct error *error)
{
    struct targets targets = {list, user, .signal = number};
    records_read_with_pids(&targets.records);
    signal_all(&targets);
    if (asks_to_end(number) && targets.count > targets.refused)
        let_handlers_wake(list, user);
    records_free(&targets.records);
    free(targets.signalled);
    if (!targets.count)
        return fail(error, "no process of %s is visible from here; is it in another container?", what);
    if (user != UNKNOWN_USER && !targets.refused) /* the NAME may have been forgotten */
        printf("Signalled %zu process%s of %s.\n", targets.count, targets.count == 1 ? "" : "es", what);
    return !targets.refused || fail(error, "%zu of the %zu processes of %s belong to another user",
                                    targets.refused, targets.count, what);
}

static bool kill_named(const char *name, struct quota_list *list, int number, struct error *error)
{
    char path[LEDGER_PATH], label[QUOTA_LABEL_MAX], what[2 * QUOTA_LABEL_MAX];
    if (!find_quota(name, path, error) || !quotas_add(list, path, 0, error))
        return false;
    label_of_quota(path, label);
    str_format(what, sizeof what, "the quota %s", label);
    return list->items->active ? signal_quotas(list, what, UNKNOWN_USER, number, error)
                               : fail(error, "%s has ended%s", what, other_users_hint());
}

/* The machine's ledger belongs to whoever came first, but lists everybody's processes. */
static bool kill_users(struct quota_list *list, int number, struct error *error)
{
    struct short_text user = user_text(ctx->lookup.user);
    char what[2 * sizeof user];
    struct scan scan;
    struct error ignored;
    if (geteuid() != 0 && geteuid() != ctx->lookup.user)
        return fail(error, "only %s and root can end %s's jobs", user.text, user.text);
    scan_quotas(&scan, &ctx->lookup.dirs);
    quotas_add_scanned(list, &scan, 0);
    bool is_active = list->count && list->items->active;
    for (size_t i = 0; i < scan.count; i++)
        if (is_machine_quota(&scan.quotas[i]->snapshot))
            quotas_add(list, scan.quotas[i]->snapshot.path, 0, &ignored);
    scan_free(&scan);
    str_format(what, sizeof what, "%s's quotas", user.text);
    return signal_quotas(list, what, ctx->lookup.user, number, error) ||
           (!is_active && fail(error, "%s has no process in a quota", user.text));
}

static int kill_main(const struct command *command, int argc, char **argv)
{
    int number = SIGTERM;
    char **operands = parse_options(command, argc, argv, &number);
    if (!operands || !(operands[0] || ctx->lookup.has_user || usage_error(command, "no name was given")) ||
        !config_is_valid())
        return EXIT_USAGE;
    struct error error;
    struct quota_list list = {0};
    bool done =
        operands[0] ? kill_named(operands[0], &list, number, &error) : kill_users(&list, number, &error);
    if (!done)
        log_msg("%s", error.text);
    quotas_free(&list);
    return done ? 0 : EXIT_TROUBLE;
}

const struct command kill_command = {
    .name = "kill",
    .summary = "End a quota, waiting or running, by signalling all its processes.",
    .operands = OPERANDS_QUOTA,
    .usage = "[NAME]",
    .notes = NAME_NOTE
    "With --user and no NAME, it ends that user's processes in all their quotas. The command "
    "does not wait for the processes to end. A suspended job wakes if its signal handler uses the GPU.",
    .groups = {{&kill_options, 0}, {&lookup_options, 0}},
    .main = kill_main,
};
