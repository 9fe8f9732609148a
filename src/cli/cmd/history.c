/* gpuquota history: past runs, and what they needed. */
#include "cli/cli.h"
#include "cli/history/store.h"
#include "cli/history/table.h"
#include "config/parse.h"
#include "util/clock.h"

struct listing {
    bool as_json;
    int64_t since;   /* nanoseconds since 1970 */
    json_t *entries; /* the oldest first, each with only its summary */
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
    bool is_printed = true;
    if (listing.as_json)
        print_json(&listing);
    else if (!json_array_size(listing.entries))
        printf("No runs have ended%s. Start one with: gpuquota run -- COMMAND\n",
               listing.since ? " in that time" : " yet");
    else if (!(is_printed = history_print_table(listing.entries)))
        log_msg("no memory to list the runs");
    json_decref(listing.entries);
    return is_printed ? 0 : EXIT_TROUBLE;
}

const struct command history_command = {
    .name = "history",
    .summary = "List your past runs, with exit, waiting time, peak memory, refusals and GPU time.",
    .notes = "At least the last 1,000 are kept, under XDG_STATE_HOME or ~/.local/state, and gpuquota explain "
             "RUN works for each. PEAK is that of the fullest GPU. GPU time is measured only under a compute "
             "share, for a report, or with GPUQUOTA_TIMING=on. A narrow terminal gets fewer columns and "
             "shortened commands; a pipe gets all.",
    .groups = {{&history_options, offsetof(struct listing, since)},
               {&json_option, offsetof(struct listing, as_json)}},
    .main = history_main,
};
