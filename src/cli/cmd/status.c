/* gpuquota status: limits and use, now. */
#include <inttypes.h>
#include <unistd.h>

#include "cli/cli.h"
#include "cli/output/quota_json.h"
#include "cli/output/text.h"
#include "config/file.h"
#include "node/quotas.h"
#include "quota/paths.h"
#include "util/clock.h"

static void print_heading(const struct quota_snapshot *quota)
{
    printf("%s (%s): ", quota_name(quota->path).text,
           quota->active && !quota->is_waiting ? "active" : quota_state_name(quota));
    print_limits(stdout, &quota->limits);
    if (*quota->parent)
        printf(", inside %s", quota_name(quota->parent).text);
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
            print_process(&table, &gpu->processes[i], "");
}

static void print_text(const struct quota_list *list)
{
    if (list->count == 0 && list->unreadable == 0)
        printf("No quotas. Start one with: gpuquota run --memory 4G -- COMMAND\n");
    struct record_list records;
    records_read_with_pids(&records);
    for (const struct quota_snapshot *quota = list->items; quota < list->items + list->count; quota++) {
        print_heading(quota);
        print_wait(stdout, quota, &records);
        print_uncounted(stdout, quota);
        for (size_t i = 0; i < quota->gpu_count; i++)
            if ((quota->active && !quota->is_waiting) || gpu_was_used(&quota->gpus[i]))
                print_gpu(&quota->gpus[i]);
    }
    records_free(&records);
}

static void print_json(const struct quota_list *list)
{
    struct json json = {.out = stdout};
    json_begin(&json, NULL, '{');
    json_begin(&json, "quotas", '[');
    for (size_t i = 0; i < list->count; i++) {
        json_begin(&json, NULL, '{');
        json_quota(&json, &list->items[i], false);
        json_end(&json, '}');
    }
    json_end(&json, ']');
    json_end(&json, '}');
}

static void warn_of_config(const char *problem, void *unused)
{
    (void)unused;
    log_msg("warning: %s", problem);
}

static int status_main(const struct command *command, int argc, char **argv)
{
    bool as_json = false;
    char **operands = parse_options(command, argc, argv, &as_json);
    if (!operands || !config_is_valid())
        return EXIT_USAGE;
    const char *name = operands[0];
    /* A fault in another user's section fails the command only for root, who can correct it. A script that
     * asks for JSON or for one quota must not fail because somebody's account was removed. */
    bool has_failed_config =
        config_file_check(CONFIG_PATH, warn_of_config, NULL) && geteuid() == 0 && !as_json && !name;
    struct quota_list list = {0};
    struct error error;
    char path[LEDGER_PATH];
    bool found = true;
    if (name || (own_ledger(path) && access(path, F_OK) == 0))
        found = find_quota(name, path, &error) && quotas_add(&list, path, 0, &error);
    else
        quotas_add_all(&list, 0);
    if (!found)
        log_msg("%s", error.text);
    else if (as_json)
        print_json(&list);
    else
        print_text(&list);
    quotas_free(&list);
    return has_failed_config ? EXIT_USAGE : found ? 0 : EXIT_TROUBLE;
}

const struct command status_command = {
    .name = "status",
    .summary = "Show the limits and use of a quota, or of all of yours.",
    .operands = OPERANDS_QUOTA,
    .usage = "[NAME]",
    .notes = "NAME is a quota's name, the PID of one of its processes, the path of its ledger or HAMi cache "
             "file, or a container's directory. "
             "Inside a quota, the default is that quota.",
    .groups = {{&json_option, 0}},
    .main = status_main,
};
