/* gpuquota status: limits and use, now. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/cli.h"
#include "cli/history/recall.h"
#include "cli/output/quota_json.h"
#include "cli/output/record_json.h"
#include "cli/output/suspension.h"
#include "cli/output/text.h"
#include "config/file_check.h"
#include "node/proc.h"
#include "node/scan.h"
#include "util/array.h"
#include "util/clock.h"
#include "util/math.h"

enum {
    PAST_RUNS_SHOWN = 5
};

struct status {
    bool as_json, lists_all;
    const char *name;
    struct quota_list list;
    struct record_list records;
    /* Other users' quotas are known only from their records. These are indexes into those. */
    size_t *others, other_count;
    struct scan scan; /* only where the labels or the selection need it */
};

static void print_name(const char *label, uint32_t owner, bool shows_owner, const char *state)
{
    if (shows_owner)
        printf("%s (%s's, %s): ", label, user_text(owner).text, state);
    else
        printf("%s (%s): ", label, state);
}

/* The config file's quotas outlive their processes. */
static const char *state_word(const struct quota_snapshot *quota)
{
    if (quota->active)
        return quota->is_waiting || quota->is_suspended ? quota_state_name(quota) : "active";
    return is_users_quota(quota) || is_machine_quota(quota) ? "idle" : "ended";
}

static void print_heading(const struct status *status, const struct quota_snapshot *quota)
{
    const struct found_quota *found = scan_at_path(&status->scan, quota->path);
    bool is_personal = !is_users_quota(quota) && !is_machine_quota(quota) && !(found && found->container.key);
    print_name(found ? found->label : quota_label(quota->path).text, quota->owner,
               is_personal && quota->owner != geteuid(), state_word(quota));
    print_limits(stdout, &quota->limits);
    if (found && found->parent)
        printf(", inside %s", found->parent->label);
    else if (*quota->parent)
        printf(", inside %s", quota_label(quota->parent).text);
    printf("\n");
}

static void print_gpu(const struct gpu_snapshot *gpu)
{
    if (gpu->is_closed && !gpu->peak) {
        if (gpu->refusals)
            printf("  %s: closed to this quota, %" PRIu64 " refused\n", gpu_label(&gpu->id).text,
                   gpu->refusals);
        return;
    }
    printf("  %s: %s used", gpu_label(&gpu->id).text, size_text(gpu->used).text);
    if (gpu->limit != NO_LIMIT)
        printf(" of %s", size_text(gpu->limit).text);
    printf(", peak %s, %" PRIu64 " refused", size_text(gpu->peak).text, gpu->refusals);
    if (gpu->reserved) {
        printf(", ");
        print_reservation(stdout, gpu);
    }
    if (gpu->suspended)
        printf(", %s on the host", size_text(gpu->suspended).text);
    if (gpu->driver_failures)
        printf(", %" PRIu64 " failed in the driver", gpu->driver_failures);
    if (gpu->overruns)
        printf(", %" PRIu64 " let past the limit", gpu->overruns);
    if (gpu->gpu_ns || gpu->wait_ns)
        printf(", GPU time %.2f s, waited %.2f s", (double)gpu->gpu_ns / SECOND,
               (double)gpu->wait_ns / SECOND);
    printf("\n");
    struct process_table table = {stdout, 4, .columns = COLUMN_USE};
    for (size_t i = 0; i < gpu->process_count; i++)
        if (gpu->processes[i].alive)
            print_process(&table, &gpu->processes[i], suspension_remark(&gpu->processes[i]).text);
}

static void print_total(const struct quota_snapshot *quota)
{
    uint64_t used = 0;
    for (size_t i = 0; i < quota->gpu_count; i++)
        used += quota->gpus[i].used;
    if (quota->limits.total && quota->active)
        printf("  All GPUs: %s used of %s\n", size_text(used).text,
               size_text(quota->limits.total + quota->limits.headroom).text);
}

static void print_record(const struct record *record, const struct record_list *records)
{
    const struct record_header *header = &record->header;
    bool is_queued = record_is_queued(header);
    struct quota_name label = record_label(record);
    print_name(label.text, record->owner, strcmp(label.text, header->name) == 0,
               is_queued || header->flags & RECORD_IS_SUSPENDED ? record_state_name(record) : "active");
    if (is_queued) {
        printf("wants %s\n", record_wish(header, record->gpus).text);
        return;
    }
    printf("PID %s; its ledger cannot be read from here\n",
           number_text(record_pid(record) ? record_pid(record) : -1).text);
    size_t place;
    const struct record *waking = find_waking_record(records, header->quota, &place);
    if (waking && waking->owner == record->owner)
        printf("  wants %s; place %zu in the queue\n", record_wish(&waking->header, waking->gpus).text,
               place);
    for (const struct record_gpu *gpu = record->gpus; gpu < record->gpus + header->gpu_count; gpu++) {
        printf("  %s: %s", gpu_label(&gpu->id).text,
               header->flags & RECORD_OF_PROCESS ? "in use" : size_text(gpu->used).text);
        if (!(header->flags & RECORD_OF_PROCESS))
            printf(" used, peak %s", size_text(gpu->peak).text);
        if (gpu->limit != NO_LIMIT)
            printf(", limit %s", size_text(gpu->limit).text);
        if (gpu->reserved)
            printf(", %s reserved", size_text(gpu->reserved).text);
        if (gpu->suspended)
            printf(", %s on the host", size_text(gpu->suspended).text);
        printf("\n");
    }
}

static bool is_past_run(const struct quota_snapshot *quota)
{
    return !quota->active && quota->run_ended_at && !quota->has_uncounted;
}

static void print_past_run(const struct quota_snapshot *quota)
{
    uint64_t peak = 0, refusals = 0;
    for (size_t i = 0; i < quota->gpu_count; i++) {
        peak = max_u64(peak, quota->gpus[i].peak);
        refusals += quota->gpus[i].refusals + quota->gpus[i].driver_failures;
    }
    print_name(quota_label(quota->path).text, quota->owner, quota->owner != geteuid(), "ended");
    printf("%s, peak %s, %" PRIu64 " refused: %s%s\n", wait_status_text(quota->wait_status).text,
           size_text(peak).text, refusals, quota->command, CUT_MARK(quota->command));
}

/* A sweep leaves many, which would push the active ones off the screen. */
static void print_past_runs(const struct quota_list *list)
{
    size_t count = 0;
    for (const struct quota_snapshot *quota = list->items; quota < list->items + list->count; quota++)
        if (is_past_run(quota) && ++count <= PAST_RUNS_SHOWN)
            print_past_run(quota);
    if (count > PAST_RUNS_SHOWN)
        printf("%zu more %s ended. gpuquota history lists your past runs.\n", count - PAST_RUNS_SHOWN,
               count - PAST_RUNS_SHOWN == 1 ? "has" : "have");
}

static void print_text(const struct status *status)
{
    const struct quota_list *list = &status->list;
    if (list->count + list->unreadable + status->other_count == 0 && ctx->lookup.has_user)
        printf("%s has no quotas.\n", user_text(ctx->lookup.user).text);
    else if (list->count + list->unreadable + status->other_count == 0)
        printf("No quotas. Start one with: gpuquota run --memory 4G -- COMMAND\n%s",
               status->lists_all ? "" : "To see other users' and containers': gpuquota status --all\n");
    for (const struct quota_snapshot *quota = list->items; quota < list->items + list->count; quota++) {
        if (!status->name && is_past_run(quota))
            continue;
        print_heading(status, quota);
        if (*quota->command)
            printf("  command: %s%s\n", quota->command, CUT_MARK(quota->command));
        print_suspension(stdout, quota);
        print_wait(stdout, quota, &status->records);
        print_uncounted(stdout, quota);
        print_total(quota);
        for (size_t i = 0; i < quota->gpu_count; i++)
            if ((quota->active && !quota->is_waiting) || gpu_was_used(&quota->gpus[i]))
                print_gpu(&quota->gpus[i]);
    }
    for (size_t i = 0; i < status->other_count; i++)
        print_record(&status->records.items[status->others[i]], &status->records);
    if (!status->name)
        print_past_runs(list);
}

static void print_json(const struct status *status)
{
    struct json json = {.out = stdout};
    json_begin(&json, NULL, '{');
    json_begin(&json, "quotas", '[');
    for (size_t i = 0; i < status->list.count; i++) {
        json_begin(&json, NULL, '{');
        json_quota(&json, &status->list.items[i], false);
        json_text(&json, "owner", user_text(status->list.items[i].owner).text);
        json_count(&json, "owner_uid", status->list.items[i].owner);
        json_end(&json, '}');
    }
    json_end(&json, ']');
    if (status->other_count) {
        json_begin(&json, "other_quotas", '[');
        for (size_t i = 0; i < status->other_count; i++)
            json_record(&json, &status->records.items[status->others[i]]);
        json_end(&json, ']');
    }
    json_end(&json, '}');
}

/* Each process of a quota without a keeper has a record, but one for each GPU is enough. */
static bool repeats_another(const struct status *status, const struct record *record)
{
    for (size_t i = 0; i < status->other_count; i++) {
        const struct record *other = &status->records.items[status->others[i]];
        if (record_is_same_quota(record, other) &&
            (!record->header.gpu_count || record_gpu(other, &record->gpus->id)))
            return true;
    }
    return false;
}

/* With a name, only those that it stands for. */
static void add_others(struct status *status)
{
    const struct record_list *records = &status->records;
    const char *name = status->name;
    const struct record *by_pid =
        name && str_is_number(name) ? record_of_process(records, (int32_t)strtol(name, NULL, 10)) : NULL;
    for (size_t i = 0; i < records->count; i++) {
        const struct record *record = &records->items[i];
        size_t *added = lookup_includes(record->owner) && !(record->header.flags & RECORD_IS_WAKING) &&
                                !scan_has_ledger(&status->scan, record) &&
                                !quotas_include(&status->list, record->header.quota) &&
                                (!name || record == by_pid || record_is_named(record, name)) &&
                                !repeats_another(status, record)
                            ? ARRAY_PUSH(status->others, status->other_count)
                            : NULL;
        if (added)
            *added = i;
    }
}

/* The paths from the outermost quota inwards, so that a quota sorts just before those inside it. */
static void append_nesting(char *key, size_t size, const struct found_quota *quota)
{
    if (quota->parent)
        append_nesting(key, size, quota->parent);
    str_append(key, size, "%s\1", quota->snapshot.path);
}

static int compare_by_nesting(const void *left, const void *right, void *scan)
{
    const struct quota_snapshot *quotas[] = {left, right};
    char keys[2][LEVELS_MAX * LEDGER_PATH];
    if (!quotas[0]->active || !quotas[1]->active)
        return quota_sorts_before(right, left) - quota_sorts_before(left, right);
    for (int i = 0; i < 2; i++) {
        const struct found_quota *found = scan_at_path(scan, quotas[i]->path);
        str_copy(keys[i], sizeof keys[i], found ? "" : quotas[i]->path);
        if (found)
            append_nesting(keys[i], sizeof keys[i], found);
    }
    return strcmp(keys[0], keys[1]);
}

static bool select_quotas(struct status *status, struct error *error)
{
    char path[LEDGER_PATH];
    records_read_with_pids(&status->records);
    if (!status->name && (status->lists_all || ctx->lookup.has_user || ctx->lookup.dirs.count)) {
        scan_quotas(&status->scan, &ctx->lookup.dirs);
        if (*status->scan.warning.text)
            log_msg("warning: %s", status->scan.warning.text);
        quotas_add_scanned(&status->list, &status->scan, 0);
        if (status->list.count)
            qsort_r(status->list.items, status->list.count, sizeof *status->list.items, compare_by_nesting,
                    &status->scan);
        add_others(status);
        return true;
    }
    if (!status->name && !default_ledger(path)) {
        quotas_add_all(&status->list, 0);
        return true;
    }
    bool found = find_quota(status->name, path, error);
    if (!found || is_container_quota_file(basename(path)))
        scan_quotas(&status->scan, &ctx->lookup.dirs);
    if (!found && geteuid() != 0)
        add_others(status);
    return found ? quotas_add(&status->list, path, 0, error) : status->other_count > 0;
}

static void log_not_found(const char *name, const struct error *error)
{
    json_t *run = name && lookup_includes(geteuid()) && str_starts_with(error->text, NO_SUCH_QUOTA)
                      ? history_find(name)
                      : NULL;
    if (run)
        log_msg(NO_SUCH_QUOTA " \"%s\" any more, but gpuquota explain has that run from the history", name);
    else
        log_msg("%s", error->text);
    json_decref(run);
}

static void warn_of_config(const char *problem, void *unused)
{
    (void)unused;
    log_msg("warning: %s", problem);
}

static int status_main(const struct command *command, int argc, char **argv)
{
    struct status status = {0};
    char **operands = parse_options(command, argc, argv, &status);
    if (!operands ||
        (operands[0] && status.lists_all && !usage_error(command, "give --all or a name, not both")) ||
        !config_is_valid())
        return EXIT_USAGE;
    status.name = operands[0];
    /* A fault in another user's section fails the command only for root, who can correct it. A script that
     * asks for JSON or for one quota must not fail because somebody's account was removed. */
    bool has_failed_config = config_file_check(CONFIG_PATH, warn_of_config, NULL) && geteuid() == 0 &&
                             !status.as_json && !status.name;
    struct error error;
    bool found = select_quotas(&status, &error);
    if (found)
        (status.as_json ? print_json : print_text)(&status);
    else
        log_not_found(status.name, &error);
    quotas_free(&status.list);
    records_free(&status.records);
    scan_free(&status.scan);
    free(status.others);
    return has_failed_config ? EXIT_USAGE : found ? 0 : EXIT_TROUBLE;
}

static bool apply_all(int key, const char *value, void *lists_all)
{
    (void)key, (void)value;
    return *(bool *)lists_all = true;
}

static const struct option_group status_options = {
    (const struct argp_option[]){{"all", KEY_FIRST, .doc = "list every user's and container's quotas"}, {0}},
    apply_all};

const struct command status_command = {
    .name = "status",
    .summary = "Show the limits and use of a quota, of all of yours, or of everyone's.",
    .operands = OPERANDS_QUOTA,
    .usage = "[NAME]",
    .notes =
        NAME_NOTE "Inside a quota, the default is that quota. Of another user's, only root sees more than "
                  "its limit and use.",
    .groups = {{&status_options, offsetof(struct status, lists_all)},
               {&lookup_options, 0},
               {&json_option, offsetof(struct status, as_json)}},
    .main = status_main,
};
