/* gpuquota doctor: would a limit hold here? This file supervises the checks, and prints their results. */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/cli.h"
#include "cli/doctor/checks.h"
#include "cli/output/json.h"
#include "cli/run/preload_link.h"
#include "node/quotas.h"
#include "quota/paths.h"
#include "util/clock.h"
#include "util/file.h"

enum {
    DEFAULT_TIMEOUT = 60,
    RESULTS_MAX = 512
};

struct doctor {
    bool as_json;
    double timeout;
    size_t count, failures, warnings;
    struct check_result results[RESULTS_MAX];
    struct check_result pending;
};

static const char *const status_words[] = {"ok", "warning", "failed"};
static volatile sig_atomic_t interruption;

static bool apply_option(int key, const char *value, void *target)
{
    (void)key;
    return parse_seconds("--timeout", value, &((struct doctor *)target)->timeout);
}

static const struct option_group doctor_options = {
    (const struct argp_option[]){
        {"timeout", KEY_FIRST, "SECONDS", .doc = "give up on the driver after this long (default: 60)"},
        {0},
    },
    apply_option};

/* Its name begins with a dot, so that top and metrics skip it. */
static bool make_scratch_in(struct scratch *scratch, const char *directory)
{
    if (!preload_link_check_directory(directory, &scratch->error))
        return false;
    if (!str_format(scratch->path, sizeof scratch->path - 32, "%s/.doctor-XXXXXX", directory))
        fail(&scratch->error, "the quota directory's path is too long; set GPUQUOTA_DIR to a shorter one");
    else if (!mkdtemp(scratch->path))
        fail(&scratch->error, "cannot write to %s: %s; set GPUQUOTA_DIR to a writable directory", directory,
             strerror(errno));
    else
        return true;
    scratch->path[0] = '\0';
    return false;
}

/* Outside a quota it goes where `run` would put a quota, since that place is under test. Inside, any place
 * will do. */
static void make_scratch(struct scratch *scratch)
{
    const struct settings *settings = &ctx->config.environment;
    char directory[LEDGER_PATH];
    if (!ctx->is_preloaded) {
        quota_directory(settings, directory);
        if (quota_make_directory(settings, &scratch->error))
            make_scratch_in(scratch, directory);
    } else if (!(*settings->dir && make_scratch_in(scratch, settings->dir)) &&
               !make_scratch_in(scratch, quota_root()) && !make_scratch_in(scratch, "/tmp") &&
               own_ledger(directory)) {
        *strrchr(directory, '/') = '\0';
        make_scratch_in(scratch, directory);
    }
}

static void remove_scratch(const struct scratch *scratch)
{
    if (*scratch->path)
        remove_flat_directory(scratch->path);
}

static void add_result(struct doctor *doctor, struct check_result result)
{
    if (result.status == CHECK_STARTED || result.status == CHECK_FINISHED) {
        doctor->pending = result;
        return;
    }
    str_sanitize(result.message);
    doctor->failures += result.status == CHECK_FAILED;
    doctor->warnings += result.status == CHECK_WARNING;
    if (doctor->count < RESULTS_MAX)
        doctor->results[doctor->count++] = result;
    if (!doctor->as_json) {
        printf("%-8s %-12s %s\n", status_words[result.status], result.check, result.message);
        fflush(stdout);
    }
}

/* The child closes our standard streams, so that if it hangs in the driver, a reader still sees their end. */
static pid_t start_checks(const struct scratch *scratch, int *results)
{
    int ends[2];
    pid_t child = pipe2(ends, O_CLOEXEC) == 0 ? fork() : -1;
    if (child < 0)
        return -1;
    if (child > 0) {
        close(ends[1]);
        *results = ends[0];
        return child;
    }
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    int pipe = fcntl(ends[1], F_DUPFD_CLOEXEC, STDERR_FILENO + 1), nothing = open("/", O_PATH);
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        dup2(nothing, fd);
    doctor_run_checks(pipe, scratch);
    _exit(0);
}

/* False if the time ran out, or a signal came. */
static bool collect_results(struct doctor *doctor, int pipe)
{
    int64_t deadline = clock_ns(CLOCK_MONOTONIC) + (int64_t)(doctor->timeout * SECOND);
    while (!interruption && clock_ns(CLOCK_MONOTONIC) < deadline) {
        struct check_result result;
        if (poll(&(struct pollfd){pipe, POLLIN, 0}, 1, 50) <= 0)
            continue;
        if (read(pipe, &result, sizeof result) != sizeof result)
            return true;
        add_result(doctor, result);
    }
    return false;
}

static void examine(struct doctor *doctor, const struct scratch *scratch)
{
    int pipe, status = 0;
    pid_t child = start_checks(scratch, &pipe);
    bool has_ended = child > 0 && collect_results(doctor, pipe);
    struct check_result failure = doctor->pending;
    const char *subject = doctor->pending.message;
    failure.status = CHECK_FAILED;
    if (child < 0) {
        str_format(failure.message, sizeof failure.message, "cannot start a process: %s", strerror(errno));
    } else if (!has_ended) {
        kill(child, SIGKILL); /* without waiting, since it may never leave the driver */
        str_format(failure.message, sizeof failure.message,
                   "%s gave no answer within %g s and may be hung (see --timeout)", subject, doctor->timeout);
    } else if (waitpid(child, &status, 0) != child || doctor->pending.status != CHECK_FINISHED) {
        str_format(failure.message, sizeof failure.message, "the check crashed in %s (%s)", subject,
                   WIFSIGNALED(status) ? strsignal(WTERMSIG(status)) : "it exited");
    } else {
        return;
    }
    if (!interruption)
        add_result(doctor, failure);
}

static void print_json(const struct doctor *doctor)
{
    struct json json = {.out = stdout};
    json_begin(&json, NULL, '{');
    json_bool(&json, "ok", doctor->failures == 0);
    json_bool(&json, "in_quota", ctx->is_preloaded);
    json_begin(&json, "checks", '[');
    for (const struct check_result *result = doctor->results; result < doctor->results + doctor->count;
         result++) {
        json_begin(&json, NULL, '{');
        json_text(&json, "name", result->check);
        json_text(&json, "status", status_words[result->status]);
        json_text(&json, "message", result->message);
        json_end(&json, '}');
    }
    json_end(&json, ']');
    json_end(&json, '}');
}

static void note_interruption(int number)
{
    interruption = number;
}

static int doctor_main(const struct command *command, int argc, char **argv)
{
    static const int interruptions[] = {SIGHUP, SIGINT, SIGTERM, SIGPIPE};
    static struct doctor doctor = {.timeout = DEFAULT_TIMEOUT,
                                   .pending = {"settings", CHECK_STARTED, "the first check"}};
    static struct scratch scratch;
    if (!parse_options(command, argc, argv, &doctor))
        return EXIT_USAGE;
    signal(SIGCHLD, SIG_DFL);
    for (size_t i = 0; i < COUNT_OF(interruptions); i++)
        if (signal(interruptions[i], note_interruption) == SIG_IGN)
            signal(interruptions[i], SIG_IGN);
    make_scratch(&scratch);
    examine(&doctor, &scratch);
    remove_scratch(&scratch);
    if (interruption)
        return 128 + interruption;
    if (doctor.as_json)
        print_json(&doctor);
    else if (doctor.failures)
        printf("A limit cannot be relied on here.\n");
    else if (doctor.warnings)
        printf("No check failed, but read the warnings above.\n");
    else
        printf(ctx->is_preloaded ? "This process's quota is in working order.\n"
                                 : "This process is in no quota; one made by gpuquota run would hold.\n");
    return doctor.failures ? EXIT_TROUBLE : 0;
}

const struct command doctor_command = {
    .name = "doctor",
    .summary = "Check the set-up, and prove with a real allocation that a limit holds.",
    .notes = "Inside a quota, doctor tests that quota; outside, a temporary one. It exits with 1 if a check "
             "fails.",
    .groups = {{&doctor_options, 0}, {&json_option, offsetof(struct doctor, as_json)}},
    .main = doctor_main,
};
