#include "cli/history/recall.h"

#include <math.h>
#include <sys/utsname.h>

#include "node/records.h"
#include "util/clock.h"

struct search {
    const char *name;
    json_t *found, *last_on_gpu;
    json_t *later; /* the names and commands of the later runs, as keys */
};

static bool check_name(json_t *entry, void *context)
{
    static const char *const keys[] = {"id", "name", "ledger"};
    struct search *search = context;
    for (size_t i = 0; i < COUNT_OF(keys) && !search->found; i++)
        if (strcmp(run_text(entry, keys[i]), search->name) == 0)
            search->found = json_incref(entry);
    return !search->found;
}

json_t *history_find(const char *name)
{
    struct search search = {.name = name};
    struct error ignored;
    history_walk(check_name, &search, &ignored);
    return search.found;
}

static bool check_relevance(json_t *entry, void *context)
{
    struct search *search = context;
    struct utsname machine;
    const char *name = run_text(entry, "name"), *command = run_text(entry, "command");
    if (!search->last_on_gpu && (run_number(entry, "peak_bytes") > 0 || *run_text(entry, "cause")))
        search->last_on_gpu = json_incref(entry);
    if (*run_text(entry, "cause") &&
        run_last_seen(entry) > (double)(clock_ns(CLOCK_REALTIME) - RECENT) / SECOND && uname(&machine) == 0 &&
        strcmp(run_text(entry, "host"), machine.nodename) == 0 && !json_object_get(search->later, name) &&
        !json_object_get(search->later, command))
        search->found = json_incref(entry);
    json_object_set_new(search->later, name, json_null());
    json_object_set_new(search->later, command, json_null());
    return !search->found;
}

json_t *history_find_relevant(bool takes_any)
{
    struct search search = {.later = json_object()};
    struct error ignored;
    history_walk(check_relevance, &search, &ignored);
    if (!search.found && takes_any)
        search.found = json_incref(search.last_on_gpu);
    json_decref(search.last_on_gpu);
    json_decref(search.later);
    return search.found;
}

static void copy_member(char *text, size_t size, const json_t *object, const char *key)
{
    const char *value = json_string_value(json_object_get(object, key));
    str_copy(text, size, value ? value : "");
    str_sanitize(text);
}

/* Also updates what the explanation says of their present state. */
static size_t read_neighbours(json_t *entry, struct failure_neighbour neighbours[LEDGER_FAILURE_NEIGHBOURS])
{
    const json_t *identities = json_object_get(entry, "neighbours");
    size_t count = 0;
    for (; count < json_array_size(identities) && count < LEDGER_FAILURE_NEIGHBOURS; count++) {
        const json_t *identity = json_array_get(identities, count);
        json_t *shown =
            json_array_get(json_object_get(json_object_get(entry, "explanation"), "neighbours"), count);
        struct failure_neighbour *neighbour = &neighbours[count];
        char action[PARAGRAPH_MAX];
        *neighbour = (struct failure_neighbour){
            process_from_json(identity),
            .flags = (uint32_t)json_integer_value(json_object_get(identity, "flags"))};
        copy_member(neighbour->quota, sizeof neighbour->quota, shown, "quota");
        copy_member(neighbour->command, sizeof neighbour->command, shown, "command");
        neighbour_action(action, neighbour, NULL);
        json_object_set_new(shown, "running", json_boolean(is_still_running(&neighbour->process)));
        json_object_set_new(shown, "action", *action ? json_string(action) : json_null());
    }
    return count;
}

struct short_text submission_text(const json_t *entry, bool with_year)
{
    struct short_text result = {""};
    struct tm local;
    time_t at = (time_t)run_number(entry, "submitted_at");
    if (localtime_r(&at, &local))
        strftime(result.text, sizeof result.text, with_year ? "%F %R" : "%m-%d %R", &local);
    return result;
}

static void print_origin(const struct page *page, const json_t *entry)
{
    char text[PARAGRAPH_MAX] = "";
    APPEND(text, "This is from the history: the run %s of %s on %s.", run_text(entry, "id"),
           submission_text(entry, true).text, run_text(entry, "host"));
    if (isnan(run_number(entry, "ended_at")))
        APPEND(
            text,
            " Its end was not recorded: it runs elsewhere, or gpuquota was killed with it. The figures are "
            "of its first %s.",
            duration_text((int64_t)(run_number(entry, "elapsed_seconds") * SECOND)).text);
    str_sanitize(text);
    print_paragraph(page, "", text);
}

bool history_explain(json_t *entry, const struct page *page, struct error *error)
{
    struct failure_neighbour neighbours[LEDGER_FAILURE_NEIGHBOURS];
    size_t count = read_neighbours(entry, neighbours);
    json_t *explanation = json_object_get(entry, "explanation"), *lines = json_object_get(entry, "text");
    char line[PARAGRAPH_MAX];
    copy_member(line, sizeof line, entry, "problem");
    if (!json_is_object(explanation))
        return fail(error, "the history has no figures for %s: %s", run_text(entry, "id"), line);
    if (!page) {
        json_object_set(explanation, "run", json_object_get(entry, "run"));
        print_json_value(explanation);
        return true;
    }
    for (size_t i = 0; i < json_array_size(lines); i++) {
        const char *stored = json_string_value(json_array_get(lines, i));
        str_copy(line, sizeof line, stored ? stored : "");
        str_sanitize(line);
        fprintf(page->out, "%s\n", line);
    }
    if (run_is_out_of_memory(entry))
        print_actions(page, neighbours, count, NULL);
    print_origin(page, entry);
    return true;
}
