#include "cli/history/entry.h"

#include <math.h>
#include <stdlib.h>
#include <sys/utsname.h>
#include <sys/wait.h>

#include "cli/explain/explain.h"
#include "cli/history/store.h"
#include "cli/output/quota_json.h"
#include "util/clock.h"
#include "util/hash.h"
#include "util/math.h"

enum {
    PROCESSES_KEPT = 128 /* on all GPUs together */
};

void history_entry_init(struct history_entry *entry, const struct ledger *ledger, bool is_named,
                        char *const *command)
{
    struct error ignored;
    history_directory(entry->directory, &ignored);
    str_join(entry->command, sizeof entry->command, command);
    str_sanitize(entry->command);
    str_copy(entry->path, sizeof entry->path, ledger->path);
    entry->is_named = is_named;
    entry->is_first_run = ledger->was_alone;
    entry->random = (uint32_t)random_u64();
    entry->run = process_self();
    entry->submitted_at = clock_ns(CLOCK_REALTIME);
}

void history_entry_end(struct history_entry *entry, int wait_status)
{
    entry->ended_at = clock_ns(CLOCK_REALTIME);
    entry->wait_status = wait_status;
}

static void json_span(struct json *json, const char *key, int64_t from, int64_t to)
{
    int64_t milliseconds = max_i64(to - from, 0) / MILLISECOND;
    json_number(json, key, (double)milliseconds / 1000);
}

static void json_identity(struct json *json, const struct history_entry *entry)
{
    struct quota_name name = quota_name(entry->path);
    struct utsname machine;
    char id[sizeof name + 8];
    int status = entry->wait_status;
    int64_t until = entry->ended_at ? entry->ended_at : clock_ns(CLOCK_REALTIME);
    int64_t waited_until = entry->started_at ? entry->started_at : until;
    str_format(id, sizeof id, "%s@%06x", name.text, entry->random & 0xFFFFFF);
    json_text(json, "id", entry->is_named ? id : name.text);
    json_text(json, "name", name.text);
    json_text(json, "ledger", entry->path);
    json_text(json, "host", uname(&machine) == 0 ? machine.nodename : NULL);
    json_text(json, "command", entry->command);
    json_index(json, "exit_code", entry->ended_at && WIFEXITED(status) ? WEXITSTATUS(status) : -1);
    json_index(json, "signal", entry->ended_at && WIFSIGNALED(status) ? WTERMSIG(status) : -1);
    json_time(json, "submitted_at", entry->submitted_at);
    json_time(json, "started_at", entry->started_at);
    json_time(json, "ended_at", entry->ended_at);
    json_span(json, "waiting_seconds", entry->submitted_at, waited_until);
    json_span(json, "elapsed_seconds", waited_until, until);
}

struct figures {
    uint64_t peak, limit, refusals, driver_failures, gpu_ns;
    bool is_timed;
};

static void json_figures(struct json *json, const struct figures *figures)
{
    json_count(json, "peak_bytes", figures->peak);
    json_count(json, "limit_bytes", figures->limit);
    json_count(json, "refusals", figures->refusals);
    json_count(json, "driver_failures", figures->driver_failures);
    json_number(json, "gpu_seconds", figures->is_timed ? (double)figures->gpu_ns / SECOND : NAN);
}

/* A limit applies to each GPU, so the peak is that of the fullest. */
static void json_use(struct json *json, const struct diagnosis *diagnosis)
{
    const struct quota_snapshot *quota = diagnosis->quota;
    struct figures all = {.limit = NO_LIMIT};
    json_begin(json, "gpus", '[');
    for (const struct gpu_snapshot *gpu = quota->gpus; gpu < quota->gpus + quota->gpu_count; gpu++) {
        if (!gpu_was_used(gpu))
            continue;
        struct figures one = {
            gpu->peak,     ancestors_limit(diagnosis->ancestors, 0, &gpu->id),
            gpu->refusals, gpu->driver_failures,
            gpu->gpu_ns,   gpu->gpu_ns || gpu->compute || quota->limits.options[OPTION_TIMING] == OPTION_ON};
        json_begin(json, NULL, '{');
        json_gpu_id(json, &gpu->id);
        json_figures(json, &one);
        json_end(json, '}');
        all = (struct figures){max_u64(all.peak, one.peak), one.peak >= all.peak ? one.limit : all.limit,
                               all.refusals + one.refusals, all.driver_failures + one.driver_failures,
                               all.gpu_ns + one.gpu_ns,     all.is_timed || one.is_timed};
    }
    json_end(json, ']');
    json_figures(json, &all);
    json_text(json, "outcome", outcome_name(diagnosis->outcome));
    json_text(json, "cause", reason_name(diagnosis->reason));
}

static void json_unknown_use(struct json *json)
{
    json_begin(json, "gpus", '[');
    json_end(json, ']');
    json_figures(json, &(struct figures){UINT64_MAX, UINT64_MAX, UINT64_MAX, UINT64_MAX, .is_timed = false});
    json_text(json, "outcome", NULL);
    json_text(json, "cause", NULL);
}

static void json_process_id(struct json *json, const struct process_id *process)
{
    json_count(json, "namespace", process->namespace);
    json_count(json, "start_ticks", process->start_ticks);
    json_index(json, "pid", process->pid);
    json_count(json, "uid", process->uid);
}

static void json_lines(struct json *json, const struct diagnosis *diagnosis, const struct advice *advice)
{
    char *text = NULL;
    size_t size;
    struct page page = {open_memstream(&text, &size), PAGE_WIDTH, false};
    if (!page.out)
        return;
    print_explanation(&page, diagnosis, advice);
    fclose(page.out);
    json_begin(json, "text", '[');
    for (char *rest = text, *line; (line = strsep(&rest, "\n")) && rest;)
        json_text(json, NULL, line);
    json_end(json, ']');
    free(text);
}

static void json_details(struct json *json, const struct diagnosis *diagnosis, const struct advice *advice)
{
    json_begin(json, "neighbours", '[');
    for (size_t i = 0; i < diagnosis->neighbour_count; i++) {
        json_begin(json, NULL, '{');
        json_process_id(json, &diagnosis->neighbours[i].process);
        json_count(json, "flags", diagnosis->neighbours[i].flags);
        json_end(json, '}');
    }
    json_end(json, ']');
    json_lines(json, diagnosis, advice);
    json_begin(json, "explanation", '{');
    json_explanation(json, diagnosis, advice);
    json_end(json, '}');
}

static void store(const struct history_entry *entry, bool is_shared, const struct diagnosis *diagnosis,
                  const struct advice *advice, const char *problem)
{
    char *text = NULL;
    size_t size = 0;
    struct json json = {.out = open_memstream(&text, &size), .is_signed = true};
    if (!json.out)
        return;
    json_begin(&json, NULL, '{');
    json_count(&json, "version", HISTORY_VERSION);
    json_begin(&json, "run", '{');
    json_identity(&json, entry);
    json_bool(&json, "shared", is_shared);
    if (diagnosis)
        json_use(&json, diagnosis);
    else
        json_unknown_use(&json);
    json_end(&json, '}');
    json_begin(&json, "process", '{');
    json_process_id(&json, &entry->run);
    json_end(&json, '}');
    if (diagnosis)
        json_details(&json, diagnosis, advice);
    else
        json_text(&json, "problem", problem);
    json_end(&json, '}');
    if (fclose(json.out) == 0)
        history_store(entry->directory, history_file_name(entry->submitted_at, entry->random).text, text,
                      size);
    free(text);
}

/* The ledger tells of the quota's last run, which may be another, and is still open. */
static void show_as_ended(struct quota_snapshot *quota, const struct history_entry *entry)
{
    quota->active = quota->is_waiting = false;
    quota->run_started_at = entry->started_at ? entry->started_at : entry->submitted_at;
    quota->run_ended_at = entry->ended_at;
    quota->wait_status = entry->wait_status;
    str_copy(quota->command, sizeof quota->command, entry->command);
    str_sanitize(quota->command);
    for (struct gpu_snapshot *gpu = quota->gpus; gpu < quota->gpus + quota->gpu_count; gpu++) {
        gpu->reserved = gpu->held = 0;
        gpu->active_at = 0;
    }
}

static int highest_peak_first(const void *left, const void *right)
{
    uint64_t a = ((const struct process_snapshot *)left)->peak,
             b = ((const struct process_snapshot *)right)->peak;
    return (a < b) - (a > b);
}

static void keep_largest_processes(struct quota_snapshot *quota)
{
    size_t used_gpus = 0;
    for (size_t i = 0; i < quota->gpu_count; i++)
        used_gpus += quota->gpus[i].process_count > 0;
    size_t kept = PROCESSES_KEPT / max_u64(used_gpus, 1);
    for (struct gpu_snapshot *gpu = quota->gpus; gpu < quota->gpus + quota->gpu_count; gpu++)
        if (gpu->process_count > kept) {
            qsort(gpu->processes, gpu->process_count, sizeof *gpu->processes, highest_peak_first);
            gpu->process_count = kept;
        }
}

static void explain_and_store(const struct history_entry *entry, struct quota_list *ancestors,
                              const char *note)
{
    struct run_result result = {entry->wait_status ? RUN_FAILED : RUN_SUCCEEDED,
                                entry->is_first_run ? 0 : entry->started_at};
    struct diagnosis diagnosis;
    struct advice advice;
    bool is_shared =
        entry->started_at && (!entry->is_first_run || ancestors->items->run_started_at > entry->started_at);
    show_as_ended(ancestors->items, entry);
    if (diagnose(&diagnosis, ancestors,
                 entry->ended_at ? result : (struct run_result){RUN_UNKNOWN, result.since})) {
        advise(&advice, &diagnosis);
        APPEND(advice.note, "%s", note);
        if (!diagnosis.failure) /* who holds memory now is of no use later */
            diagnosis.holders.count = 0;
        keep_largest_processes(ancestors->items);
        store(entry, is_shared, &diagnosis, &advice, NULL);
    }
    diagnosis_free(&diagnosis);
}

void history_entry_write(const struct history_entry *entry, struct quota_list *ancestors, const char *problem)
{
    if (ancestors)
        explain_and_store(entry, ancestors, "");
    else
        store(entry, false, NULL, NULL, problem);
}

void history_entry_write_unstarted(const struct history_entry *entry, const char *why)
{
    static struct quota_snapshot empty;
    char note[PARAGRAPH_MAX] = "";
    str_copy(empty.path, sizeof empty.path, entry->path);
    APPEND(note, "the command never started: %s.", why);
    if (*entry->directory)
        explain_and_store(entry, &(struct quota_list){.count = 1, .items = &empty}, note);
}
