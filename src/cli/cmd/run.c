/* gpuquota run: a command inside a quota. */
#include <sys/wait.h>

#include "cli/cli.h"
#include "cli/run/admission.h"
#include "cli/run/exit_report.h"
#include "cli/run/gc.h"
#include "cli/run/preflight.h"
#include "cli/run/supervise.h"
#include "cli/run/unmetered_scan.h"
#include "quota/paths.h"
#include "util/file.h"

struct run {
    struct job job;
    struct job_quota quota;
    struct admission admission;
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
    run->quota.name = value;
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
        ABBREVIATION("r"),
        ABBREVIATION("re"),
        {"profile", KEY_PROFILE, "FILE",
         .doc = "record memory over time by library: a Perfetto trace, or a web page if FILE ends in .html "
                "or .htm; "
                "may be repeated"},
        ABBREVIATION("p"),
        ABBREVIATION("pr"),
        {0},
    },
    apply_option};

static bool enter(struct run *run, char **command, struct error *error)
{
    run->quota.will_be_placed = run->admission.gpus;
    run->quota.reserves_its_limit = run->admission.gpus || run->admission.waits;
    if (!exit_report_check(&run->report, command, error) || !job_init(&run->job, command, error) ||
        !job_start_observer(&run->job, error) || !job_quota_enter(&run->quota, ctx, error))
        return false;
    claim_init(&run->quota.claim, &run->quota.ledger);
    history_entry_init(&run->quota.history, &run->quota.ledger, run->quota.name, command);
    warn_if_unlimitable(command[0]);
    if (run->admission.waits)
        warn_if_missing(command[0]);
    return true;
}

static int give_up(struct run *run, struct admission_result result, const struct error *error)
{
    static const char *const reasons[] = {[ADMISSION_NO_ROOM] = "there was no room",
                                          [ADMISSION_TIMED_OUT] = "--wait-timeout ran out",
                                          [ADMISSION_INTERRUPTED] = "a signal ended its wait"};
    int status = result.how == ADMISSION_INTERRUPTED
                     ? W_EXITCODE(0, result.signal)
                     : W_EXITCODE(result.how == ADMISSION_TIMED_OUT ? EXIT_TIMED_OUT : EXIT_NOT_RUN, 0);
    if (result.how == ADMISSION_FAILED)
        log_msg("%s", error->text);
    job_quota_discard(&run->quota);
    supervise_finish(&run->job, true);
    history_entry_end(&run->quota.history, status);
    history_entry_write_unstarted(&run->quota.history,
                                  result.how == ADMISSION_FAILED ? error->text : reasons[result.how]);
    return exit_like(status);
}

static bool start(struct run *run, char **command, struct error *error)
{
    if (run->admission.waits && ledger_was_deleted(&run->quota.ledger))
        return fail(error,
                    "the ledger %s was deleted while the job waited. systemd does that at logout, unless "
                    "lingering is on (loginctl enable-linger)",
                    run->quota.ledger.path);
    if (!exit_report_prepare(&run->report, &run->quota.ledger, error))
        return false;
    ledger_note_run_start(&run->quota.ledger, command);
    run->quota.ledger_fd = file_open(run->quota.ledger.path, O_RDONLY | O_UNTRUSTED, 0);
    run->quota.history.started_at = clock_ns(CLOCK_REALTIME);
    if (!supervise_start(&run->job, &run->quota, error))
        return false;
    if (run->report.has_profile) {
        /* The thread inherits the mask, and reads a ledger that may be truncated. */
        set_signal_blocked(SIGBUS, false);
        recorder_start(&run->report.recorder);
        set_signal_blocked(SIGBUS, true);
    }
    return true;
}

static void warn_if_idle(struct run *run, struct job_result result)
{
    struct ledger *ledger = &run->quota.ledger;
    int code = WIFEXITED(result.wait_status) ? WEXITSTATUS(result.wait_status) : 0;
    if (!limits_have_any(&run->quota.settings.limits) || (code >= EXIT_NOT_RUN && code <= EXIT_NOT_FOUND) ||
        result.has_survivors || result.has_warnings || run->scan.warnings)
        return;
    if (!ledger_was_deleted(ledger) && ledger_guard(ledger) && ledger_is_intact(ledger) &&
        !ledger_gpu_count(ledger) && !ledger_has_uncounted(ledger))
        log_msg("note: nothing under this quota opened a GPU, so the limit had no effect. If %s is only a "
                "client, run its server under gpuquota",
                run->job.command[0]);
}

static int run_main(const struct command *command, int argc, char **argv)
{
    static struct run run;
    struct error error;
    char **words = parse_options(command, argc, argv, &run);
    if (!words || !(*words || usage_error(command, "no command was given")) || !config_is_valid())
        return EXIT_NOT_RUN;
    bool has_entered = enter(&run, words, &error);
    struct admission_result admission = {.how = ADMITTED};
    if (has_entered &&
        (admission = admit_job(&run.admission, &run.quota.claim, words, &error)).how != ADMITTED)
        return give_up(&run, admission, &error);
    if (!has_entered || !start(&run, words, &error)) {
        log_msg("%s", error.text);
        claim_release(&run.quota.claim, false);
        supervise_finish(&run.job, true);
        return EXIT_NOT_RUN;
    }
    bool has_driver = unmetered_scan_init(&run.scan, run.quota.link.library);
    struct job_result result = supervise_wait(&run.job, &run.quota, has_driver ? &run.scan : NULL);
    bool is_written = exit_report_write(&run.report, &run.quota, result.wait_status);
    job_quota_write_history(&run.quota);
    if (has_driver)
        warn_if_idle(&run, result);
    job_quota_close(&run.quota, result.has_survivors);
    remove_profile_log(run.quota.ledger.path);
    remove_old_quotas(&run.quota.settings);
    supervise_finish(&run.job, result.has_survivors);
    return is_written || result.wait_status != 0 ? exit_like(result.wait_status) : EXIT_NOT_RUN;
}

const struct command run_command = {
    .name = "run",
    .summary = "Run a command, and all that it starts, inside a quota.",
    .operands = OPERANDS_COMMAND,
    .usage = "-- COMMAND...",
    .notes = "With no limit, run only measures. It exits as the command does, or with 124 (--wait-timeout "
             "ran out), 125 (gpuquota failed, or there is no room), "
             "126 (the command cannot be executed) or 127 (the command was not found).",
    .groups = {{&limit_options, offsetof(struct run, quota.settings)},
               {&admission_options, offsetof(struct run, admission)},
               {&run_options, 0}},
    .main = run_main,
};
