/* gpuquota top: every GPU, quota and process, live. */
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/cli.h"
#include "cli/output/quota_json.h"
#include "cli/output/record_json.h"
#include "cli/top/keys.h"
#include "cli/top/swaps.h"
#include "config/env.h"
#include "node/proc.h"
#include "util/clock.h"
#include "util/math.h"

#define SWAP_CHECK_INTERVAL (200 * MILLISECOND)

struct top {
    struct search_dirs dirs;
    bool once, as_json;
    double interval; /* in seconds; 0 if none was given */
    struct screen screen;
    struct overview overview;
    struct rows rows;
};

static bool parse_sort(const char *text, struct sort_order *order)
{
    for (order->key = 0; order->key < SORT_KEYS; order->key++)
        if (strcmp(text, sort_names[order->key]) == 0)
            return true;
    log_msg("--sort \"%.100s\": it must be memory, fullness, gpu, refusals, name, idle or age", text);
    return false;
}

enum {
    KEY_ONCE = KEY_FIRST,
    KEY_INTERVAL,
    KEY_SORT,
    KEY_ALL
};

static bool apply_option(int key, const char *value, void *target)
{
    struct top *top = target;
    top->once |= key == KEY_ONCE;
    top->screen.with_ended |= key == KEY_ALL;
    if (key == KEY_INTERVAL)
        return parse_seconds("--interval", value, &top->interval);
    return key != KEY_SORT || parse_sort(value, &top->screen.order);
}

static const struct option_group top_options = {
    (const struct argp_option[]){
        {"once", KEY_ONCE, .doc = "print one reading; the default if the output is not a terminal"},
        {"interval", KEY_INTERVAL, "SECONDS",
         .doc = "the time between readings (default: 1); if the output is not a terminal, keep printing"},
        {"sort", KEY_SORT, "memory|fullness|gpu|refusals|name|idle|age",
         .doc = "the order of the quotas (default: memory)"},
        {"all", KEY_ALL, .doc = "show ended quotas too"},
        {0},
    },
    apply_option};

static void json_card(struct json *json, const struct gpu_state *card)
{
    json_begin(json, NULL, '{');
    json_gpu_id(json, &card->device.id);
    json_text_or_null(json, "name", card->device.name);
    json_count(json, "size_bytes", card->device.id.size);
    json_count(json, "used_bytes", gpu_state_used(card));
    json_index(json, "utilization_percent", card->utilization);
    json_count(json, "committed_bytes", card->is_listed ? card->committed : UINT64_MAX);
    json_bool(json, "overcommitted", card->committed > card->device.id.size);
    json_count(json, "reserved_bytes", card->reservations.reserved);
    json_count(json, "held_bytes", card->reservations.held);
    json_count(json, "waiting_jobs", card->reservations.waiting);
    json_begin(json, "unmetered", '[');
    for (size_t i = 0; i < card->unmetered_count; i++) {
        const struct unmetered_process *process = &card->unmetered[i];
        json_begin(json, NULL, '{');
        json_index(json, "pid", process->pid);
        json_text(json, "user", process->user == UNKNOWN_USER ? NULL : user_text(process->user).text);
        json_text_or_null(json, "command", process->command);
        json_count(json, "used_bytes", process->bytes);
        json_bool(json, "certain", process->is_certain);
        json_end(json, '}');
    }
    json_end(json, ']');
    json_end(json, '}');
}

static void json_found_quota(struct json *json, const struct found_quota *quota)
{
    json_begin(json, NULL, '{');
    json_text(json, "owner", user_text(quota->snapshot.owner).text);
    json_count(json, "owner_uid", quota->snapshot.owner);
    json_text_or_null(json, "namespace", quota->container.namespace);
    json_text_or_null(json, "pod", quota->container.pod);
    json_text_or_null(json, "container", quota->container.name);
    json_text(json, "parent_ledger", quota->parent ? quota->parent->snapshot.path : NULL);
    json_quota(json, &quota->snapshot, false);
    json_end(json, '}');
}

static void print_json(const struct overview *overview, bool with_ended)
{
    const struct scan *scan = &overview->scan;
    struct json json = {.out = stdout};
    char message[OVERCOMMIT_TEXT_MAX];
    json_begin(&json, NULL, '{');
    json_number(&json, "time", (double)clock_ns(CLOCK_REALTIME) / SECOND);
    json_begin(&json, "gpus", '[');
    for (size_t i = 0; i < overview->gpu_count; i++)
        json_card(&json, &overview->gpus[i]);
    json_end(&json, ']');
    json_begin(&json, "quotas", '[');
    for (size_t i = 0; i < scan->count; i++)
        if (with_ended || scan->quotas[i]->snapshot.active)
            json_found_quota(&json, scan->quotas[i]);
    json_end(&json, ']');
    json_begin(&json, "other_quotas", '[');
    for (size_t i = 0; i < overview->records.count; i++)
        if (overview_has_only_record(overview, &overview->records.items[i]))
            json_record(&json, &overview->records.items[i]);
    json_end(&json, ']');
    json_queue(&json, &overview->records);
    json_begin(&json, "warnings", '[');
    for (size_t i = 0; i < overview->gpu_count; i++)
        if (gpu_state_is_overcommitted(&overview->gpus[i], message))
            json_text(&json, NULL, message);
    if (*overview->driver_error.text)
        json_text(&json, NULL, overview->driver_error.text);
    if (*scan->warning.text)
        json_text(&json, NULL, scan->warning.text);
    json_end(&json, ']');
    json_end(&json, '}');
}

static bool refresh(struct top *top)
{
    rows_free(&top->rows);
    overview_free(&top->overview);
    overview_read(&top->overview, &top->dirs);
    return top->as_json || (rows_build(&top->rows, &top->overview, top->screen.with_ended) &&
                            rows_arrange(&top->rows, top->screen.order, top->screen.filter));
}

static bool show(struct top *top)
{
    if (top->as_json)
        print_json(&top->overview, top->screen.with_ended);
    else
        screen_draw(stdout, &top->screen, &top->overview, &top->rows);
    return fflush(stdout) == 0;
}

static bool print_readings(struct top *top)
{
    while (refresh(top) && show(top)) {
        if (top->once || !top->interval)
            return true;
        sleep_ns((int64_t)(top->interval * SECOND));
        if (!top->as_json)
            putchar('\n');
    }
    return false;
}

static int wait_for_key(int64_t due)
{
    return terminal_wait_for_key(
        swaps_are_running() ? min_i64(due, clock_ns(CLOCK_MONOTONIC) + SWAP_CHECK_INTERVAL) : due);
}

static bool run_live(struct top *top)
{
    static char frame[1 << 17]; /* written at once, so that nothing flickers */
    setvbuf(stdout, frame, _IOFBF, sizeof frame);
    terminal_enter();
    int64_t due = 0;
    for (int key = KEY_TIMEOUT; key != KEY_HANGUP; key = wait_for_key(due)) {
        top->screen.display.size = terminal_size();
        if (key == KEY_TIMEOUT && top->screen.mode == SCREEN_LIST &&
            swaps_report(top->screen.message, sizeof top->screen.message))
            due = 0;
        /* A job may have ended since the last reading, and its name or PID gone to another. */
        if (key_confirms(&top->screen, key) || clock_ns(CLOCK_MONOTONIC) >= due) {
            if (!refresh(top))
                return false;
            due = clock_ns(CLOCK_MONOTONIC) + (top->interval ? (int64_t)(top->interval * SECOND) : SECOND);
        }
        enum key_result result = key_apply(&top->screen, &top->rows, key);
        if (result == RESULT_QUIT)
            break;
        due = result == RESULT_READ_AGAIN ? 0 : due;
        if (result == RESULT_NO_MEMORY || !show(top))
            return false;
    }
    return true;
}

static void detect_terminal(struct top *top)
{
    const char *kind = environment_get("TERM"), *no_colour = environment_get("NO_COLOR");
    bool has_unicode = use_locale();
    if (!isatty(STDOUT_FILENO) || !kind || !*kind || strcmp(kind, "dumb") == 0)
        return;
    top->screen.display.size = terminal_size();
    top->screen.display.is_live = !top->once && !top->as_json;
    top->screen.display.has_colour = !no_colour || !*no_colour;
    top->screen.display.has_unicode = has_unicode;
}

static int top_main(const struct command *command, int argc, char **argv)
{
    static struct top top;
    if (!parse_options(command, argc, argv, &top) || !config_is_valid())
        return EXIT_USAGE;
    detect_terminal(&top);
    bool ok = top.screen.display.is_live ? run_live(&top) : print_readings(&top);
    terminal_restore();
    if (!ok && !ferror(stdout))
        log_msg("no memory for the list of quotas");
    free(top.screen.page);
    rows_free(&top.rows);
    overview_free(&top.overview);
    return ok ? 0 : EXIT_TROUBLE;
}

const struct command top_command = {
    .name = "top",
    .summary = "Watch every GPU, quota and process, and those that no quota counts.",
    .notes = "Keys: the arrows select a job, e explains it, z suspends or resumes it and K kills it, after "
             "asking; / filters, s sorts, "
             "? shows all keys and q quits.",
    .groups = {{&top_options, 0},
               {&json_option, offsetof(struct top, as_json)},
               {&search_options, offsetof(struct top, dirs)}},
    .main = top_main,
};
