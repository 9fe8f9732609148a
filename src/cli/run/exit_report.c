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

bool epilogue_open(struct epilogue *epilogue, struct error *error)
{
    struct output *report = &epilogue->report, *profile = &epilogue->profile;
    struct stat status;
    if (!open_output(report, "--report", error) || !open_output(profile, "--profile", error))
        return false;
    if (report->file && profile->file && fstat(fileno(report->file), &status) == 0 &&
        S_ISREG(status.st_mode) &&
        file_identity(fileno(report->file)) == file_identity(fileno(profile->file)))
        return fail(error, "--report and --profile both name %s; give each a file of its own", report->path);
    return true;
}

bool epilogue_prepare(struct epilogue *epilogue, struct ledger *ledger, struct error *error)
{
    epilogue->started_at = clock_ns(CLOCK_REALTIME);
    if (epilogue->prints_report || epilogue->report.file)
        ledger_change_limits(ledger, &(struct limits){.options[OPTION_TIMING] = OPTION_ON}, LIMITS_UPDATE);
    return !epilogue->profile.file || recorder_open(&epilogue->recorder, ledger, error);
}

static bool close_output(struct output *output)
{
    bool failed = ferror(output->file);
    failed |= fclose(output->file) != 0;
    if (failed)
        log_msg("cannot write %s: %s", output->path, strerror(errno));
    return !failed;
}

static bool write_profile(struct epilogue *epilogue, const struct quota_snapshot *quota)
{
    struct timeline timeline;
    struct error error;
    const char *ending = strrchr(epilogue->profile.path, '.');
    bool is_page = ending && strcasecmp(ending, ".html") == 0;
    bool done = timeline_build(&timeline, &epilogue->recorder, quota, &error) &&
                ((is_page ? timeline_write_html : timeline_write_trace)(epilogue->profile.file, &timeline) ||
                 fail(&error, "no memory to write the profile"));
    if (!done)
        log_msg("%s", error.text);
    else if (timeline.is_truncated)
        log_msg("warning: the profile stops after %.1f s: it holds %d changes at most",
                (double)timeline.length / SECOND, PROFILE_ENTRIES_MAX);
    timeline_free(&timeline);
    return close_output(&epilogue->profile) && done;
}

static void explain_failure(const struct quota_list *lineage, int64_t since)
{
    struct diagnosis diagnosis;
    if (diagnose(&diagnosis, lineage, (struct run_result){RUN_FAILED, since}))
        advise_briefly(&diagnosis);
    diagnosis_free(&diagnosis);
}

bool epilogue_write(struct epilogue *epilogue, const struct ledger *ledger, int wait_status)
{
    double seconds = (double)(clock_ns(CLOCK_REALTIME) - epilogue->started_at) / SECOND;
    bool is_wanted = epilogue->prints_report || epilogue->report.file || epilogue->profile.file, done = true;
    if (!is_wanted && wait_status == 0)
        return true;
    if (epilogue->profile.file)
        recorder_stop(&epilogue->recorder);
    struct quota_list lineage;
    struct error error;
    if (!ancestors_read(&lineage, ledger->path, &error)) {
        if (is_wanted)
            log_msg("%s", error.text);
        quotas_free(&lineage);
        return !is_wanted;
    }
    if (epilogue->prints_report)
        report_as_text(stderr, &lineage, seconds);
    if (epilogue->report.file) {
        report_as_json(epilogue->report.file, &lineage, seconds);
        done = close_output(&epilogue->report);
    }
    if (epilogue->profile.file)
        done &= write_profile(epilogue, lineage.items);
    if (wait_status != 0)
        explain_failure(&lineage, epilogue->started_at);
    quotas_free(&lineage);
    return done;
}
