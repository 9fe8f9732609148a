/* gpuquota history: past runs, and what they needed. */
#include <math.h>

#include "cli/cli.h"
#include "cli/history/entry.h"
#include "cli/history/recall.h"
#include "cli/output/text.h"
#include "config/parse.h"
#include "util/clock.h"
#include "util/math.h"

struct listing {
    bool as_json;
    int64_t since;   /* nanoseconds since 1970 */
    json_t *entries; /* the oldest first, each with only its summary */
};

static const char *const headings[] = {"RUN",  "SUBMITTED", "WAITED",  "RAN",     "EXIT",
                                       "PEAK", "LIMIT",     "REFUSED", "GPU TIME"};

struct row {
    char cells[COUNT_OF(headings)][QUOTA_NAME_MAX + 8];
};

static bool apply_since(int key, const char *value, void *since)
{
    (void)key;
    int64_t duration;
    struct error error;
    if (!parse_duration(value, &duration, &error)) {
        log_msg("--since \"%.100s\": %s", value, error.text);
        return false;
    }
    *(int64_t *)since = clock_ns(CLOCK_REALTIME) - duration;
    return true;
}

static const struct option_group history_options = {
    (const struct argp_option[]){{"since", KEY_FIRST, "DURATION",
                                  .doc = "only runs that have ended within this time, such as 2h or 7d"},
                                 {0}},
    apply_since};

static bool collect(json_t *entry, void *context)
{
    struct listing *listing = context;
    if (run_last_seen(entry) >= (double)listing->since / SECOND)
        json_array_insert_new(listing->entries, 0, json_pack("{sO}", "run", json_object_get(entry, "run")));
    return true;
}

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
    bool is_oom = strcmp(run_text(entry, "outcome"), outcome_name(OUTCOME_OUT_OF_MEMORY)) == 0;
    if (!isnan(code) || !isnan(signal))
        str_format(text.text, sizeof text.text, "%s%.0f", isnan(code) ? "sig " : "",
                   isnan(code) ? signal : code);
    if (is_oom)
        str_format(text.text + strlen(text.text), sizeof text.text - strlen(text.text), " (OOM)");
    return text;
}

static struct row row_of(const json_t *entry)
{
    struct short_text refused = {"-"};
    double refusals = run_number(entry, "refusals") + run_number(entry, "driver_failures");
    if (!isnan(refusals))
        str_format(refused.text, sizeof refused.text, "%.0f", refusals);
    const struct short_text cells[] = {
        submission_text(entry),
        time_cell(run_number(entry, "waiting_seconds")),
        time_cell(isnan(run_number(entry, "started_at")) ? NAN : run_number(entry, "elapsed_seconds")),
        exit_cell(entry),
        size_cell(run_number(entry, "peak_bytes")),
        size_cell(run_number(entry, "limit_bytes")),
        refused,
        time_cell(run_number(entry, "gpu_seconds"))};
    struct row row;
    str_copy(row.cells[0], sizeof row.cells[0], run_text(entry, "id"));
    str_sanitize(row.cells[0]);
    for (size_t i = 0; i < COUNT_OF(cells); i++)
        str_copy(row.cells[i + 1], sizeof row.cells[i + 1], cells[i].text);
    return row;
}

static void print_row(const struct row *row, const int *widths, const char *command)
{
    char text[HISTORY_COMMAND];
    str_copy(text, sizeof text, command);
    str_sanitize(text);
    for (size_t i = 0; i < COUNT_OF(headings); i++)
        printf("%*s  ", i < 2 ? -widths[i] : widths[i], row->cells[i]);
    printf("%s\n", text);
}

static void print_text(const struct listing *listing)
{
    size_t count = json_array_size(listing->entries);
    struct row heading;
    int widths[COUNT_OF(headings)];
    if (!count) {
        printf("No runs have ended%s. Start one with: gpuquota run -- COMMAND\n",
               listing->since ? " in that time" : " yet");
        return;
    }
    for (size_t i = 0; i < COUNT_OF(headings); i++) {
        str_copy(heading.cells[i], sizeof heading.cells[i], headings[i]);
        widths[i] = (int)strlen(headings[i]);
    }
    for (size_t number = 0; number < count; number++) {
        struct row row = row_of(json_array_get(listing->entries, number));
        for (size_t i = 0; i < COUNT_OF(headings); i++)
            widths[i] = (int)max_u64(widths[i], strlen(row.cells[i]));
    }
    print_row(&heading, widths, "COMMAND");
    for (size_t number = 0; number < count; number++) {
        const json_t *entry = json_array_get(listing->entries, number);
        struct row row = row_of(entry);
        print_row(&row, widths, run_text(entry, "command"));
    }
}

static void print_json(const struct listing *listing)
{
    json_t *runs = json_array(), *root = json_pack("{so}", "runs", runs);
    for (size_t i = 0; root && i < json_array_size(listing->entries); i++)
        json_array_append(runs, json_object_get(json_array_get(listing->entries, i), "run"));
    print_json_value(root);
    json_decref(root);
}

static int history_main(const struct command *command, int argc, char **argv)
{
    struct listing listing = {0};
    if (!parse_options(command, argc, argv, &listing) || !config_is_valid())
        return EXIT_USAGE;
    struct error error;
    listing.entries = json_array();
    /* `run` does not say so, because it would have to at every run. */
    if (!history_walk(collect, &listing, &error) || !history_is_writable(&error))
        log_msg("warning: runs are not being recorded: %s; set XDG_STATE_HOME to a directory of yours",
                error.text);
    (listing.as_json ? print_json : print_text)(&listing);
    json_decref(listing.entries);
    return 0;
}

const struct command history_command = {
    .name = "history",
    .summary = "List your past runs, with exit, waiting time, peak memory, refusals and GPU time.",
    .notes = "At least the last 1,000 are kept, under XDG_STATE_HOME or ~/.local/state, and gpuquota explain "
             "RUN works for each. PEAK is that of the fullest GPU. GPU time is measured only under a compute "
             "share, for a report, or with GPUQUOTA_TIMING=on.",
    .groups = {{&history_options, offsetof(struct listing, since)},
               {&json_option, offsetof(struct listing, as_json)}},
    .main = history_main,
};
