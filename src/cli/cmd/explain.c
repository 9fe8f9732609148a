/* gpuquota explain: who held the memory, and why it ran out. */
#include <inttypes.h>
#include <math.h>
#include <string.h>
#include <sys/wait.h>

#include "cli/cli.h"
#include "cli/explain/explain.h"
#include "cli/output/quota_json.h"
#include "cli/output/text.h"
#include "quota/paths.h"
#include "util/clock.h"
#include "util/math.h"

enum {
    LINE_WIDTH = 100
};

static void print_paragraph(const char *label, const char *text)
{
    if (!*text)
        return;
    int indent = printf("\n%s", label) - 1, column = indent;
    while (*text) {
        int length = (int)strcspn(text, " ");
        if (column > indent && column + 1 + length > LINE_WIDTH)
            column = printf("\n%*s", indent, "") - 1;
        column += printf("%s%.*s", column > indent ? " " : "", length, text);
        text += length + strspn(text + length, " ");
    }
    printf("\n");
}

static void print_heading(const struct quota_snapshot *quota)
{
    printf("Quota %s (%s", quota_name(quota->path).text,
           quota->active && !quota->is_waiting ? "active" : quota_state_name(quota));
    if (quota->run_ended_at && WIFSIGNALED(quota->wait_status))
        printf(", signal %d", WTERMSIG(quota->wait_status));
    else if (quota->run_ended_at)
        printf(", exit code %d", WEXITSTATUS(quota->wait_status));
    printf(")%s%s\n", *quota->command ? ": " : "", quota->command);
    struct record_list records;
    records_read_with_pids(&records);
    print_wait(stdout, quota, &records);
    records_free(&records);
    for (const struct gpu_snapshot *gpu = quota->gpus; gpu < quota->gpus + quota->gpu_count; gpu++)
        if (gpu->reserved) {
            printf("  %s: ", gpu_label(&gpu->id).text);
            print_reservation(stdout, gpu);
            printf("\n");
        }
}

static void print_outcome(const struct diagnosis *diagnosis)
{
    char when[40] = "";
    struct tm local;
    time_t at = diagnosis->failure ? diagnosis->failure->facts.at / SECOND : 0;
    if (diagnosis->reason == REASON_CANNOT_COUNT)
        at = diagnosis->quota->uncounted.at / SECOND;
    if (localtime_r(&at, &local))
        strftime(when, sizeof when, "%F %T", &local);
    if (diagnosis->quota->is_waiting)
        printf("\nIts command has not started. gpuquota top shows who has the memory, and who is ahead.\n");
    else if (diagnosis->outcome == OUTCOME_HEALTHY &&
             (diagnosis->quota->has_uncounted || refused_inside(diagnosis->quota)))
        printf("\nThis quota's limit has refused nothing, but see the note below.\n");
    else if (diagnosis->outcome == OUTCOME_HEALTHY)
        printf("\nNo request for GPU memory has failed.%s\n",
               diagnosis->quota->gpu_count ? "" : " No process has opened a GPU under this quota.");
    else if (diagnosis->outcome == OUTCOME_RECOVERED)
        printf("\nNothing to fix: the program recovered from its last refusal, at %s.", when);
    else if (diagnosis->outcome == OUTCOME_OVER_LIMIT)
        printf("\nOver the limit, last at %s. The quota only warns, so it refused nothing.", when);
    else if (at)
        printf("\nOut of memory at %s.", when);
}

static void print_holder(struct process_table *table, const struct holder *holder)
{
    char remark[80];
    str_format(remark, sizeof remark, "%s%s%s%s", holder->asked ? "  <- asked" : "",
               holder->home ? "  <- stray from " : "", holder->home ? gpu_label(&holder->home->id).text : "",
               holder->process.id.pid ? "" : "(an exported descriptor)");
    print_process(table, &holder->process, remark);
}

/* After a failure, only the GPU where it happened is shown; the JSON has the others. */
static void print_holders(const struct diagnosis *diagnosis)
{
    const struct holders *holders = &diagnosis->holders;
    const struct gpu_snapshot *last = NULL;
    struct process_table table = {stdout, 2, .columns = COLUMN_RANK | COLUMN_USE};
    for (const struct holder *holder = holders->items; holder < holders->items + holders->count; holder++) {
        if (diagnosis->failure && holder->gpu != diagnosis->gpu)
            continue;
        if (holder->gpu != last) {
            printf("\nHeld on %s %s:\n", gpu_label(&holder->gpu->id).text,
                   diagnosis->failure ? "at that moment" : "now");
            table.has_heading = false;
        }
        last = holder->gpu;
        print_holder(&table, holder);
    }
    if (holders->left_out)
        printf("  The record had no room for %zu more holders, on this GPU or others.\n", holders->left_out);
}

static void print_peaks(const struct diagnosis *diagnosis)
{
    const struct quota_snapshot *quota = diagnosis->quota;
    for (const struct gpu_snapshot *gpu = quota->gpus; gpu < quota->gpus + quota->gpu_count; gpu++) {
        uint64_t excess = excess_on(quota, gpu);
        if (excess)
            printf("  %s: the limit would have been exceeded by %s (peak %s)\n", gpu_label(&gpu->id).text,
                   size_text(excess).text, size_text(gpu->peak).text);
        else if (gpu->peak && diagnosis->outcome == OUTCOME_HEALTHY)
            printf("  %s: peak %s of %s\n", gpu_label(&gpu->id).text, size_text(gpu->peak).text,
                   size_text(min_u64(ancestors_limit(diagnosis->ancestors, 0, &gpu->id), gpu->id.size)).text);
    }
}

static void print_text(const struct diagnosis *diagnosis, const struct advice *advice)
{
    print_heading(diagnosis->quota);
    print_outcome(diagnosis);
    print_paragraph("", advice->event);
    print_peaks(diagnosis);
    print_holders(diagnosis);
    print_paragraph("Cause: ", advice->cause);
    print_paragraph("Fix:   ", advice->fix);
    print_paragraph("Note:  ", advice->note);
}

static void json_holders(struct json *json, const struct holders *holders)
{
    json_begin(json, "holders", '[');
    for (const struct holder *holder = holders->items; holder < holders->items + holders->count; holder++) {
        json_begin(json, NULL, '{');
        json_gpu_id(json, &holder->gpu->id);
        json_index(json, "pid", holder_pid(holder) ? holder_pid(holder) : -1);
        json_text(json, "command", holder->process.command);
        json_index(json, "rank", holder->process.rank);
        json_index(json, "local_rank", holder->process.local_rank);
        json_count(json, "used_bytes", holder->process.used);
        json_kinds(json, holder->process.bytes);
        json_bool(json, "asked", holder->asked);
        json_bool(json, "stray", holder->home != NULL);
        json_end(json, '}');
    }
    json_end(json, ']');
    json_count(json, "holders_left_out", holders->left_out);
}

static void json_failure(struct json *json, const struct diagnosis *diagnosis)
{
    if (!diagnosis->failure) {
        json_text(json, "failure", NULL);
        return;
    }
    const struct failure_facts *facts = &diagnosis->failure->facts;
    json_begin(json, "failure", '{');
    json_number(json, "time", (double)facts->at / SECOND);
    json_text(json, "quota", quota_name(diagnosis->refusing_quota->path).text);
    json_gpu_id(json, &diagnosis->gpu->id);
    json_count(json, "asked_bytes", facts->asked ? facts->asked : facts->requested);
    json_count(json, "requested_bytes", facts->requested);
    json_count(json, "limit_bytes", facts->limit);
    json_count(json, "used_bytes", facts->used);
    json_count(json, "card_free_bytes", facts->card_free);
    json_end(json, '}');
}

static void json_excess(struct json *json, const struct quota_snapshot *quota)
{
    json_begin(json, "exceeded", '[');
    for (const struct gpu_snapshot *gpu = quota->gpus; gpu < quota->gpus + quota->gpu_count; gpu++) {
        if (!excess_on(quota, gpu))
            continue;
        json_begin(json, NULL, '{');
        json_gpu_id(json, &gpu->id);
        json_count(json, "by_bytes", excess_on(quota, gpu));
        json_end(json, '}');
    }
    json_end(json, ']');
}

static void print_json(const struct diagnosis *diagnosis, const struct advice *advice)
{
    static const char *const outcomes[] = {[OUTCOME_HEALTHY] = "healthy",
                                           [OUTCOME_RECOVERED] = "recovered",
                                           [OUTCOME_OVER_LIMIT] = "over_limit",
                                           [OUTCOME_OUT_OF_MEMORY] = "out_of_memory"};
    static const char *const reasons[] = {
        [REASON_QUOTA_FULL] = "quota_full",
        [REASON_CARD_FULL] = "card_full",
        [REASON_CARD_TOO_SMALL] = "card_too_small",
        [REASON_DRIVER_LIMIT] = "driver_limit",
        [REASON_QUOTA_BELOW_CONTEXT] = "quota_below_context",
        [REASON_MANY_CONTEXTS] = "many_contexts",
        [REASON_STRAY_RANKS] = "stray_ranks",
        [REASON_FREE_FRACTION] = "free_fraction",
        [REASON_CANNOT_COUNT] = "cannot_count",
        [REASON_RECORD_LOST] = "record_lost",
        [REASON_GPU_CLOSED] = "gpu_closed",
    };
    struct json json = {.out = stdout};
    json_begin(&json, NULL, '{');
    json_text(&json, "outcome", outcomes[diagnosis->outcome]);
    json_text(&json, "cause", reasons[diagnosis->reason]);
    json_text_or_null(&json, "explanation", advice->cause);
    json_text_or_null(&json, "fix", advice->fix);
    json_text_or_null(&json, "note", advice->note);
    json_number(&json, "largest_fraction",
                diagnosis->free_hundredths < 0 ? NAN : diagnosis->free_hundredths / 100.0);
    json_excess(&json, diagnosis->quota);
    json_failure(&json, diagnosis);
    json_holders(&json, &diagnosis->holders);
    json_begin(&json, "quota", '{');
    json_quota(&json, diagnosis->quota, true);
    json_end(&json, '}');
    json_end(&json, '}');
}

static int explain_main(const struct command *command, int argc, char **argv)
{
    bool as_json = false;
    char **operands = parse_options(command, argc, argv, &as_json);
    if (!operands || !config_is_valid())
        return EXIT_USAGE;
    const char *name = operands[0];
    char path[LEDGER_PATH];
    struct error error;
    struct quota_list ancestors = {0};
    struct diagnosis diagnosis = {0};
    bool done = select_quota(name, path, &error) && ancestors_read(&ancestors, path, &error);
    if (done && !(done = diagnose(&diagnosis, &ancestors, run_result_of(ancestors.items))))
        fail(&error, "no memory to explain %s", path);
    if (done) {
        struct advice advice;
        advise(&advice, &diagnosis);
        (as_json ? print_json : print_text)(&diagnosis, &advice);
    } else {
        log_msg("%s", error.text);
    }
    diagnosis_free(&diagnosis);
    quotas_free(&ancestors);
    return done ? 0 : EXIT_TROUBLE;
}

const struct command explain_command = {
    .name = "explain",
    .summary = "Say who held the memory when it ran out, why, and what to do.",
    .operands = OPERANDS_QUOTA,
    .usage = "[NAME]",
    .notes =
        NAME_NOTE "The default is the quota that this shell is in, or else the most relevant recent one, "
                  "of yours or of the --user.",
    .groups = {{&lookup_options, 0}, {&json_option, 0}},
    .main = explain_main,
};
