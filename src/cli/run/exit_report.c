#include "cli/run/exit_report.h"

#include <errno.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

#include "cli/explain/explain.h"
#include "cli/profile/profile.h"
#include "cli/run/report.h"
#include "ledger/profile_format.h"
#include "util/clock.h"
#include "util/file.h"

static bool open_output(struct output *output, const char *flag, struct error *error)
{
    if (output->path && !*output->path)
        return fail(error, "%s= needs the name of a file", flag);
    return !output->path || (output->file = fopen(output->path, "we")) ||
           fail(error, "%s: cannot write %s: %s", flag, output->path, strerror(errno));
}

bool exit_report_open(struct exit_report *report, struct error *error)
{
    struct output *json = &report->json, *profile = &report->profile;
    struct stat status;
    if (!open_output(json, "--report", error) || !open_output(profile, "--profile", error))
        return false;
    if (json->file && profile->file && fstat(fileno(json->file), &status) == 0 && S_ISREG(status.st_mode) &&
        file_identity(fileno(json->file)) == file_identity(fileno(profile->file)))
        return fail(error, "--report and --profile both name %s; give each a file of its own", json->path);
    return true;
}

bool exit_report_prepare(struct exit_report *report, struct ledger *ledger, struct error *error)
{
    report->started_at = clock_ns(CLOCK_REALTIME);
    if (report->prints_report || report->json.file)
        ledger_change_limits(ledger, &(struct limits){.options[OPTION_TIMING] = OPTION_ON}, LIMITS_UPDATE);
    return !report->profile.file || recorder_open(&report->recorder, ledger, error);
}

static bool close_output(struct output *output)
{
    bool failed = ferror(output->file);
    failed |= fclose(output->file) != 0;
    if (failed)
        log_msg("cannot write %s: %s", output->path, strerror(errno));
    return !failed;
}

static bool write_profile(struct exit_report *report, const struct quota_snapshot *quota)
{
    struct timeline timeline;
    struct error error;
    const char *ending = strrchr(report->profile.path, '.');
    bool is_page = ending && strcasecmp(ending, ".html") == 0;
    bool done = timeline_build(&timeline, &report->recorder, quota, &error) &&
                ((is_page ? timeline_write_html : timeline_write_trace)(report->profile.file, &timeline) ||
                 fail(&error, "no memory to write the profile"));
    if (!done)
        log_msg("%s", error.text);
    else if (timeline.is_truncated)
        log_msg("warning: the profile stops after %.1f s: it holds %d changes at most",
                (double)timeline.length / SECOND, PROFILE_ENTRIES_MAX);
    timeline_free(&timeline);
    return close_output(&report->profile) && done;
}

static void explain_failure(const struct quota_list *quotas, int64_t since)
{
    struct diagnosis diagnosis;
    if (diagnose(&diagnosis, quotas, (struct run_result){RUN_FAILED, since}))
        advise_briefly(&diagnosis);
    diagnosis_free(&diagnosis);
}

bool exit_report_write(struct exit_report *report, const struct ledger *ledger, int wait_status)
{
    double seconds = (double)(clock_ns(CLOCK_REALTIME) - report->started_at) / SECOND;
    bool is_wanted = report->prints_report || report->json.file || report->profile.file, done = true;
    if (!is_wanted && wait_status == 0)
        return true;
    if (report->profile.file)
        recorder_stop(&report->recorder);
    struct quota_list quotas;
    struct error error;
    if (!ancestors_read(&quotas, ledger->path, &error)) {
        if (is_wanted)
            log_msg("%s", error.text);
        quotas_free(&quotas);
        return !is_wanted;
    }
    if (report->prints_report)
        report_as_text(stderr, &quotas, seconds);
    if (report->json.file) {
        report_as_json(report->json.file, &quotas, seconds);
        done = close_output(&report->json);
    }
    if (report->profile.file)
        done &= write_profile(report, quotas.items);
    if (wait_status != 0)
        explain_failure(&quotas, report->started_at);
    quotas_free(&quotas);
    return done;
}
