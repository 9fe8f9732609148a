#include "cli/run/exit_report.h"

#include <string.h>

#include "cli/explain/explain.h"
#include "cli/run/report.h"
#include "ledger/profile_format.h"
#include "util/clock.h"

static bool is_report_or_profile(const char *start)
{
    return (str_starts_with(start, "{\n  \"name\": ") && strstr(start, "\n  \"ledger\": ")) ||
           str_starts_with(start, "{\n  \"traceEvents\": ") ||
           (str_starts_with(start, "<!DOCTYPE html>") && strstr(start, "<title>GPU memory profile<"));
}

static const char *option_of(const struct run_output *output)
{
    return output->is_profile ? "--profile" : "--report";
}

bool exit_report_add(struct exit_report *report, const char *path, bool is_profile)
{
    if (path && report->output_count == OUTPUTS_MAX) {
        log_msg("--report and --profile can name %d files together", OUTPUTS_MAX);
        return false;
    }
    if (path)
        report->outputs[report->output_count++] =
            (struct run_output){{.path = path, .is_ours = is_report_or_profile}, is_profile};
    report->prints_report |= !path;
    report->has_report |= !is_profile;
    report->has_profile |= is_profile;
    return true;
}

bool exit_report_check(struct exit_report *report, char *const *command, struct error *error)
{
    for (struct run_output *output = report->outputs; output < report->outputs + report->output_count;
         output++) {
        if (!output_prepare(&output->file, command, error))
            return fail(error, "%s: %s", option_of(output), error->text);
        for (const struct run_output *earlier = report->outputs; earlier < output; earlier++)
            if (earlier->is_profile != output->is_profile && output_is_same(&earlier->file, &output->file))
                return fail(error, "--report and --profile both name %s; give each a file of its own",
                            earlier->file.path);
    }
    return true;
}

bool exit_report_prepare(struct exit_report *report, struct ledger *ledger, struct error *error)
{
    report->started_at = clock_ns(CLOCK_REALTIME);
    if (report->has_report)
        ledger_change_limits(ledger, &(struct limits){.options[OPTION_TIMING] = OPTION_ON}, LIMITS_UPDATE);
    return !report->has_profile || recorder_open(&report->recorder, ledger, error);
}

static bool write_output(struct run_output *output, const struct quota_list *quotas,
                         struct timeline *timeline, double seconds, struct error *error)
{
    struct output_file *file = &output->file;
    if (!output_begin(file, error))
        return false;
    if (!output->is_profile) {
        report_as_json(file->stream, quotas, seconds);
    } else if (!(path_is_html(file->path) ? timeline_write_html : timeline_write_trace)(file->stream,
                                                                                        timeline)) {
        output_abandon(file);
        return fail(error, "no memory to write %s", file->path);
    }
    return output_commit(file, error);
}

static bool write_outputs(struct exit_report *report, const struct quota_list *quotas, double seconds,
                          bool has_failed)
{
    struct timeline timeline = {0};
    struct error error;
    bool has_timeline =
        !report->has_profile || timeline_build(&timeline, &report->recorder, quotas, has_failed, &error);
    bool is_written = has_timeline;
    if (!has_timeline)
        log_msg("%s", error.text);
    else if (timeline.is_truncated)
        log_msg("warning: the profile stops after %.1f s: it holds %d changes at most",
                (double)timeline.length / SECOND, PROFILE_ENTRIES_MAX);
    for (struct run_output *output = report->outputs; output < report->outputs + report->output_count;
         output++)
        if ((has_timeline || !output->is_profile) &&
            !write_output(output, quotas, &timeline, seconds, &error)) {
            log_msg("%s", error.text);
            is_written = false;
        }
    timeline_free(&timeline);
    return is_written;
}

static void explain_failure(const struct quota_list *quotas, int64_t since)
{
    struct diagnosis diagnosis;
    if (diagnose(&diagnosis, quotas, (struct run_result){RUN_FAILED, since}))
        advise_briefly(&diagnosis);
    diagnosis_free(&diagnosis);
}

bool exit_report_write(struct exit_report *report, const struct job_quota *quota, int wait_status)
{
    double seconds = (double)(clock_ns(CLOCK_REALTIME) - report->started_at) / SECOND;
    bool is_wanted = report->has_report || report->has_profile;
    if (!is_wanted && wait_status == 0)
        return true;
    if (report->has_profile)
        recorder_stop(&report->recorder);
    struct quota_list quotas;
    struct error error;
    if (!job_quota_read(quota, &quotas, &error)) {
        if (is_wanted)
            log_msg("%s", error.text);
        quotas_free(&quotas);
        return !is_wanted;
    }
    if (is_wanted && ledger_was_deleted(&quota->ledger))
        log_msg(
            "warning: the ledger %s was deleted while the job ran; processes that opened a GPU after that "
            "are missing from the report",
            quota->ledger.path);
    if (report->prints_report)
        report_as_text(stderr, &quotas, seconds);
    bool is_written = write_outputs(report, &quotas, seconds, wait_status != 0);
    if (wait_status != 0)
        explain_failure(&quotas, report->started_at);
    quotas_free(&quotas);
    return is_written;
}
