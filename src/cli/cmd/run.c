/* gpuquota run: a command inside a quota. */
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/cli.h"
#include "cli/run/exit_report.h"
#include "cli/run/gc.h"
#include "cli/run/preflight.h"
#include "cli/run/setup.h"
#include "cli/run/supervise.h"
#include "cli/run/unmetered_scan.h"
#include "quota/paths.h"
#include "util/clock.h"
#include "util/hash.h"

struct run {
    struct settings settings;
    const char *name; /* NULL if none was given */
    char **command;
    struct ledger ledger;
    struct preload_link link;
    struct exit_report report;
    struct unmetered_scan scan;
};

enum {
    KEY_NAME = KEY_FIRST,
    KEY_REPORT,
    KEY_PROFILE
};

static bool apply_option(int key, const char *value, void *target)
{
    struct run *run = target;
    if (key != KEY_NAME)
        return exit_report_add(&run->report, value, key == KEY_PROFILE);
    run->name = value;
    if (*value == '/')
        log_msg("--name cannot start with /, which marks a path; GPUQUOTA_DIR says where quotas live");
    else if (!*value)
        log_msg("--name is empty; a quota's name must have 1 to %d bytes", QUOTA_NAME_MAX);
    return *value && *value != '/';
}

static const struct option_group run_options = {
    (const struct argp_option[]){
        {"name", KEY_NAME, "NAME", .doc = "runs with the same name share one quota"},
        {"report", KEY_REPORT, "FILE", OPTION_ARG_OPTIONAL,
         .doc = "at the end, print peaks, refusals and GPU time, or write them to FILE as JSON"},
        {"profile", KEY_PROFILE, "FILE",
         .doc = "record memory over time by library: a Perfetto trace, or a web page if FILE ends in .html; "
                "may be repeated"},
        {0},
    },
    apply_option};

static bool parse_arguments(const struct command *command, int argc, char **argv, struct run *run)
{
    if (!(run->command = parse_options(command, argc, argv, run)))
        return false;
    return *run->command || usage_error(command, "no command was given");
}

static void watch(void *context)
{
    struct run *run = context;
    preload_link_repair(&run->link, &run->settings);
    unmetered_scan_run(&run->scan);
}

static void note_end(struct run *run, int wait_status)
{
    ledger_note_run_end(&run->ledger, wait_status);
    utimensat(AT_FDCWD, run->ledger.path, NULL, AT_SYMLINK_NOFOLLOW); /* the clean-up goes by this */
}

static void warn_if_idle(const struct run *run, int wait_status)
{
    int code = WIFEXITED(wait_status) ? WEXITSTATUS(wait_status) : 0;
    if (limits_have_any(&run->settings.limits) && !ledger_gpu_count(&run->ledger) && !run->scan.warnings &&
        (code < EXIT_NOT_RUN || code > EXIT_NOT_FOUND) && !ledger_has_uncounted(&run->ledger) &&
        !child_has_survivors())
        log_msg("note: nothing under this quota opened a GPU, so the limit had no effect. If %s is only a "
                "client, run its server under gpuquota",
                run->command[0]);
}

static void tidy(struct run *run)
{
    bool saw_a_gpu = ledger_gpu_count(&run->ledger) != 0 || ledger_has_uncounted(&run->ledger);
    ledger_close(&run->ledger);
    remove_profile_log(run->ledger.path);
    if (!run->name && !saw_a_gpu && !child_has_survivors())
        remove_quota(run->ledger.path);
    remove_old_quotas(&run->settings);
}

static int run_main(const struct command *command, int argc, char **argv)
{
    static struct run run;
    if (!parse_arguments(command, argc, argv, &run) || !config_is_valid())
        return EXIT_NOT_RUN;
    char own_name[QUOTA_NAME_MAX];
    str_format(own_name, sizeof own_name, "run-%d-%06x", (int)getpid(), (unsigned)(random_u64() & 0xFFFFFF));

    struct error error;
    pid_t child = -1;
    if (exit_report_check(&run.report, run.command, &error) &&
        enter_quota(ctx, &run.ledger, &run.link, run.name ? run.name : own_name, &run.settings, &error) &&
        exit_report_prepare(&run.report, &run.ledger, &error)) {
        warn_if_unlimitable(run.command[0]);
        ledger_note_run_start(&run.ledger, run.command);
        child = child_start(run.command, &error);
    }
    if (child < 0) {
        log_msg("%s", error.text);
        return EXIT_NOT_RUN;
    }
    if (run.report.has_profile)
        recorder_start(&run.report.recorder);
    bool has_driver = unmetered_scan_init(&run.scan, run.link.library);
    int wait_status = child_wait(child, has_driver ? watch : NULL, &run);
    note_end(&run, wait_status);
    bool is_written = exit_report_write(&run.report, &run.ledger, wait_status);
    if (has_driver && ledger_guard(&run.ledger) && ledger_is_intact(&run.ledger))
        warn_if_idle(&run, wait_status);
    tidy(&run);
    return is_written || wait_status != 0 ? child_imitate(wait_status) : EXIT_NOT_RUN;
}

const struct command run_command = {
    .name = "run",
    .summary = "Run a command, and all that it starts, inside a quota.",
    .operands = OPERANDS_COMMAND,
    .usage = "-- COMMAND...",
    .notes = "With no limit, run only measures. It exits as the command does, or with 125 (gpuquota failed), "
             "126 (the command cannot be executed) or 127 (the command was not found).",
    .groups = {{&limit_options, offsetof(struct run, settings)}, {&run_options, 0}},
    .main = run_main,
};
