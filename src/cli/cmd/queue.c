/* gpuquota queue: who waits for room, in order. */
#include <string.h>

#include "cli/cli.h"
#include "cli/output/record_json.h"
#include "cli/output/text.h"
#include "node/proc.h"
#include "util/math.h"

static void print_text(const struct record_list *records)
{
    int name_width = (int)strlen("NAME"), wish_width = (int)strlen("FOR");
    size_t count = 0, place = 0;
    for (; count < records->count && record_is_queued(&records->items[count].header); count++) {
        const struct record *record = &records->items[count];
        name_width = (int)max_u64(name_width, strlen(record->header.name));
        wish_width = (int)max_u64(wish_width, strlen(record_wish(&record->header, record->gpus).text));
    }
    if (!count) {
        printf("Nothing is waiting. Queue a job with: gpuquota run --memory 4G --gpus 1 --wait -- COMMAND\n");
        return;
    }
    static const char row[] = "%7s  %-*s  %-8s %7s %7s  %-*s  %s\n";
    printf(row, "PLACE", name_width, "NAME", "USER", "PID", "WAITED", wish_width, "FOR", "COMMAND");
    int64_t now = clock_host_ns();
    for (const struct record *record = records->items; record < records->items + count; record++) {
        char command[LEDGER_COMMAND];
        record_command(record, command, sizeof command);
        printf(row, record_is_stopped(&record->header, now) ? "stopped" : number_text((int)++place).text,
               name_width, record->header.name, user_text(record->owner).text,
               number_text(record->pid ? record->pid : -1).text,
               duration_text(now - record->header.queued_at).text, wish_width,
               record_wish(&record->header, record->gpus).text, command);
    }
}

static int queue_main(const struct command *command, int argc, char **argv)
{
    bool as_json = false;
    if (!parse_options(command, argc, argv, &as_json) || !config_is_valid())
        return EXIT_USAGE;
    struct record_list records;
    records_read_with_pids(&records);
    if (as_json) {
        struct json json = {.out = stdout};
        json_begin(&json, NULL, '{');
        json_queue(&json, &records);
        json_end(&json, '}');
    } else {
        print_text(&records);
    }
    records_free(&records);
    return 0;
}

const struct command queue_command = {
    .name = "queue",
    .summary = "List the jobs of all users that wait for room, in order.",
    .notes =
        "A job joins the queue with run --wait, and gpuquota kill takes it out. A stopped one keeps its "
        "place, but is passed over until it is continued. A suspended job queues here for the room to wake.",
    .groups = {{&json_option, 0}},
    .main = queue_main,
};
