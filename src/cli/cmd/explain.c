/* gpuquota explain: who held the memory, and why it ran out. */
#include <unistd.h>

#include "cli/cli.h"
#include "cli/history/recall.h"
#include "cli/output/text.h"
#include "util/file.h"

static struct page screen_page(void)
{
    int width = screen_columns();
    return (struct page){stdout, width && width < PAGE_WIDTH ? width : PAGE_WIDTH, true};
}

static bool explain_quota(const char *path, bool as_json, struct error *error)
{
    struct quota_list ancestors = {0};
    struct diagnosis diagnosis = {0};
    struct advice advice;
    bool done = ancestors_read(&ancestors, path, error) &&
                (diagnose(&diagnosis, &ancestors, run_result_of(ancestors.items)) ||
                 fail(error, "no memory to explain %s", path));
    if (done)
        advise(&advice, &diagnosis);
    if (done && as_json) {
        struct json json = {.out = stdout};
        json_begin(&json, NULL, '{');
        json_explanation(&json, &diagnosis, &advice);
        json_end(&json, '}');
    } else if (done) {
        struct page page = screen_page();
        print_explanation(&page, &diagnosis, &advice);
    }
    diagnosis_free(&diagnosis);
    quotas_free(&ancestors);
    return done;
}

static bool explain(const char *name, bool as_json, struct error *error)
{
    char path[LEDGER_PATH];
    enum selection_result result = select_quota(name, path, error);
    /* A run is often named after its program, which may be in the working directory. */
    if (result == SELECTED && name && *name != '/' && path_identity(name) == path_identity(path)) {
        if (explain_quota(path, as_json, error))
            return true;
        result = SELECTION_EMPTY;
    }
    bool may_recall =
        (result == SELECTED_BY_DEFAULT || result == SELECTION_EMPTY) && lookup_includes(geteuid());
    json_t *entry = !may_recall ? NULL
                    : name      ? history_find(name)
                                : history_find_relevant(result == SELECTION_EMPTY);
    if (entry) {
        struct page page = screen_page();
        bool done = history_explain(entry, as_json ? NULL : &page, error);
        json_decref(entry);
        return done;
    }
    if (may_recall && name && str_starts_with(error->text, NO_SUCH_QUOTA))
        return fail(error, "%s, and gpuquota history your past runs", error->text);
    return result <= SELECTED_BY_DEFAULT && explain_quota(path, as_json, error);
}

static int explain_main(const struct command *command, int argc, char **argv)
{
    bool as_json = false;
    char **operands = parse_options(command, argc, argv, &as_json);
    if (!operands || !config_is_valid())
        return EXIT_USAGE;
    struct error error;
    bool done = explain(operands[0], as_json, &error);
    if (!done)
        log_msg("%s", error.text);
    return done ? 0 : EXIT_TROUBLE;
}

const struct command explain_command = {
    .name = "explain",
    .summary = "Say who held the memory when it ran out, why, and what to do.",
    .operands = OPERANDS_QUOTA,
    .usage = "[NAME]",
    .notes = NAME_NOTE "It may also be a run that gpuquota history lists. The default is the quota that this "
                       "shell is in, or else the most relevant recent one, "
                       "of yours or of the --user.",
    .groups = {{&lookup_options, 0}, {&json_option, 0}},
    .main = explain_main,
};
