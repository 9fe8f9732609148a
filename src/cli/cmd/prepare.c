/* gpuquota prepare and gpuquota keep, for the Slurm prolog. `run` cannot serve there: the prolog is not the
 * task's parent, and the prolog of a job that was submitted from a job is itself in that job's quota. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "cli/cli.h"
#include "cli/run/gc.h"
#include "cli/run/keeper.h"

static bool parse_name(const struct command *command, int argc, char **argv, void *arguments,
                       struct job_quota *quota)
{
    char **operands = parse_options(command, argc, argv, arguments);
    return operands && ((quota->name = operands[0]) || usage_error(command, "no name was given")) &&
           config_is_valid();
}

static int prepare_main(const struct command *command, int argc, char **argv)
{
    static struct job_quota quota;
    if (!parse_name(command, argc, argv, &quota.settings, &quota))
        return EXIT_USAGE;
    struct cli_context outside = {.config = ctx->config};
    outside.config.linked_ledger[0] = outside.config.environment.ledger[0] = '\0';
    struct error error;
    struct stat status;
    if (!job_quota_enter(&quota, &outside, &error)) {
        log_msg("%s", error.text);
        return EXIT_TROUBLE;
    }
    if (stat(quota.ledger.path, &status) == 0)
        chmod(quota.ledger.path, status.st_mode | S_ISVTX); /* see PREPARED_KEPT_MAX */
    remove_old_quotas(&quota.settings);
    ledger_close(&quota.ledger);
    return 0;
}

const struct command prepare_command = {
    .name = "prepare",
    .summary = "For a scheduler's prolog: create a quota and its preload link, outside the caller's quota.",
    .operands = OPERANDS_QUOTA,
    .usage = "NAME",
    .groups = {{&limit_options, 0}},
    .is_unlisted = true,
    .main = prepare_main,
};

static bool apply_pid(int key, const char *value, void *pid)
{
    (void)key;
    char *end;
    long number = strtol(value, &end, 10);
    *(pid_t *)pid = (pid_t)number;
    if (!*end && number > 0 && number <= INT_MAX && (kill((pid_t)number, 0) == 0 || errno == EPERM))
        return true;
    log_msg("--pid \"%.100s\": there is no such process", value);
    return false;
}

static const struct option_group keep_options = {
    (const struct argp_option[]){
        {"pid", KEY_FIRST, "PID", .doc = "the process that outlives the job's others"}, {0}},
    apply_pid};

static int keep_main(const struct command *command, int argc, char **argv)
{
    static struct job_quota quota;
    struct job job;
    struct error error;
    pid_t pid = 0;
    if (!parse_name(command, argc, argv, &pid, &quota) || !(pid || usage_error(command, "--pid is missing")))
        return EXIT_USAGE;
    if (job_quota_open(&quota, &error) && job_init(&job, NULL, &error)) {
        job_block_signals(&job);
        if (keeper_follow(&quota, &job, pid))
            return 0;
        fail(&error, "cannot start a process: %s", strerror(errno));
    }
    log_msg("%s", error.text);
    return EXIT_TROUBLE;
}

const struct command keep_command = {
    .name = "keep",
    .summary =
        "For a scheduler's prolog: leave a keeper behind that holds a quota active until a process ends.",
    .operands = OPERANDS_QUOTA,
    .usage = "NAME --pid PID",
    .groups = {{&keep_options, 0}},
    .is_unlisted = true,
    .main = keep_main,
};
