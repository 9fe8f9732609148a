#include "cli/history/table.h"

#include <math.h>
#include <stdlib.h>

#include "cli/history/entry.h"
#include "cli/history/recall.h"
#include "cli/output/text.h"
#include "cli/top/command.h"
#include "util/clock.h"
#include "util/math.h"

enum field {
    FIELD_RUN,
    FIELD_SUBMITTED,
    FIELD_WAITED,
    FIELD_RAN,
    FIELD_EXIT,
    FIELD_PEAK,
    FIELD_LIMIT,
    FIELD_REFUSED,
    FIELD_GPU_TIME,
    FIELDS
};

enum {
    GAP = 2,
    COMMAND_MIN = 16,
    COMMAND_AMPLE = 32,
};

struct line {
    char cells[FIELDS][QUOTA_NAME_MAX + 8];
    char command[HISTORY_COMMAND];
    uint64_t program;
};

struct listed_runs {
    size_t count;
    struct line *lines; /* the heading, and then one for each run */
    int columns;        /* of the terminal, or 0 */
    int widths[FIELDS]; /* 0 for a field that is left out */
};

static struct short_text size_cell(double bytes)
{
    return isnan(bytes) ? (struct short_text){"-"} : size_text((uint64_t)bytes);
}

static struct short_text time_cell(double seconds)
{
    struct short_text text = {"-"};
    if (seconds >= 10 && seconds < 0x1p33)
        return duration_text((int64_t)(seconds * SECOND));
    if (seconds < 10)
        str_format(text.text, sizeof text.text, seconds < 0.05 ? "%.0fs" : "%.1fs", seconds);
    return text;
}

static struct short_text exit_cell(const json_t *entry)
{
    struct short_text text = {"?"};
    double code = run_number(entry, "exit_code"), signal = run_number(entry, "signal");
    if (!isnan(code) || !isnan(signal))
        str_format(text.text, sizeof text.text, "%s%.0f", isnan(code) ? "sig " : "",
                   isnan(code) ? signal : code);
    if (run_is_out_of_memory(entry))
        str_append(text.text, sizeof text.text, " (OOM)");
    return text;
}

static bool is_shared(const json_t *entry)
{
    return json_is_true(json_object_get(json_object_get(entry, "run"), "shared"));
}

static void fill_line(struct line *line, const json_t *entry, bool is_for_terminal)
{
    struct short_text refused = {"-"};
    double refusals = run_number(entry, "refusals") + run_number(entry, "driver_failures");
    if (!isnan(refusals))
        str_format(refused.text, sizeof refused.text, "%.0f", refusals);
    const struct short_text cells[FIELDS] = {
        [FIELD_SUBMITTED] = submission_text(entry, !is_for_terminal),
        [FIELD_WAITED] = time_cell(run_number(entry, "waiting_seconds")),
        [FIELD_RAN] =
            time_cell(isnan(run_number(entry, "started_at")) ? NAN : run_number(entry, "elapsed_seconds")),
        [FIELD_EXIT] = exit_cell(entry),
        [FIELD_PEAK] = size_cell(run_number(entry, "peak_bytes")),
        [FIELD_LIMIT] = size_cell(run_number(entry, "limit_bytes")),
        [FIELD_REFUSED] = refused,
        [FIELD_GPU_TIME] = time_cell(run_number(entry, "gpu_seconds"))};
    for (int field = 0; field < FIELDS; field++) {
        str_format(line->cells[field], sizeof line->cells[field], "%s%s",
                   field == FIELD_PEAK && is_shared(entry) ? "*" : "",
                   field == FIELD_RUN ? run_text(entry, "id") : cells[field].text);
        str_sanitize(line->cells[field]);
    }
    str_copy(line->command, is_for_terminal ? COMMAND_MAX : sizeof line->command, run_text(entry, "command"));
    str_sanitize(line->command);
    line->program = command_program(line->command);
}

static int command_room(const struct listed_runs *runs)
{
    int room = runs->columns;
    for (int field = 0; field < FIELDS; field++)
        room -= runs->widths[field] ? runs->widths[field] + GAP : 0;
    return room;
}

static bool has_no_figures(const struct listed_runs *runs, enum field field)
{
    for (size_t i = 1; i < runs->count; i++)
        if (strcmp(runs->lines[i].cells[field], "-") != 0 && strcmp(runs->lines[i].cells[field], "0s") != 0)
            return false;
    return true;
}

/* To make room for the command, fields without figures go first, and then the least needed ones. */
static void choose_widths(struct listed_runs *runs)
{
    static const enum field least_needed[] = {FIELD_RAN, FIELD_LIMIT, FIELD_SUBMITTED};
    int longest = 0;
    for (const struct line *line = runs->lines; line < runs->lines + runs->count; line++) {
        longest = (int)max_i64(longest, text_width(line->command));
        for (int field = 0; field < FIELDS; field++)
            runs->widths[field] = (int)max_i64(runs->widths[field], text_width(line->cells[field]));
    }
    if (!runs->columns)
        return;
    for (int field = FIELDS - 1; field >= 0 && command_room(runs) < min_i64(longest, COMMAND_AMPLE); field--)
        if (has_no_figures(runs, field))
            runs->widths[field] = 0;
    for (size_t i = 0; i < COUNT_OF(least_needed) && command_room(runs) < min_i64(longest, COMMAND_MIN); i++)
        runs->widths[least_needed[i]] = 0;
}

static const char *peer_command(const void *items, size_t own, size_t index)
{
    const struct line *lines = items;
    return index && lines[index].program == lines[own].program ? lines[index].command : NULL;
}

static void print_line(const struct listed_runs *runs, size_t index, bool has_unicode)
{
    const struct line *line = &runs->lines[index];
    for (int field = 0; field < FIELDS; field++) {
        int padding = runs->widths[field] - text_width(line->cells[field]),
            before = field > FIELD_SUBMITTED ? padding : 0;
        if (runs->widths[field])
            printf("%*s%s%*s", before, "", line->cells[field], padding - before + GAP, "");
    }
    /* If not even a part fits, the line may as well wrap. */
    struct canvas canvas = {stdout, {.has_unicode = has_unicode}, .room = command_room(runs)};
    if (canvas.room >= text_width(runs->lines->command))
        command_put(&canvas, PLAIN, line->command,
                    (struct command_list){runs->lines, runs->count, peer_command}, index);
    else
        fputs(line->command, stdout);
    putchar('\n');
}

bool history_print_table(const json_t *entries)
{
    struct listed_runs runs = {json_array_size(entries) + 1, .columns = screen_columns()};
    if (!(runs.lines = calloc(runs.count, sizeof *runs.lines)))
        return false;
    bool has_unicode = use_locale(), any_ran_out = false, any_is_shared = false;
    runs.lines[0] =
        (struct line){{"RUN", "SUBMITTED", "WAITED", "RAN", "EXIT", "PEAK", "LIMIT", "REFUSED", "GPU TIME"},
                      .command = "COMMAND"};
    for (size_t i = 1; i < runs.count; i++) {
        const json_t *entry = json_array_get(entries, i - 1);
        fill_line(&runs.lines[i], entry, runs.columns > 0);
        any_ran_out |= run_is_out_of_memory(entry);
        any_is_shared |= is_shared(entry);
    }
    choose_widths(&runs);
    for (size_t i = 0; i < runs.count; i++)
        print_line(&runs, i, has_unicode);
    if (any_ran_out || any_is_shared)
        putchar('\n');
    if (any_ran_out)
        puts("(OOM): it needed more than its PEAK. gpuquota explain RUN says how much.");
    if (any_is_shared)
        puts("*: the figures include other runs that had the same --name at the same time.");
    free(runs.lines);
    return true;
}
