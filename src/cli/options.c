#include "cli/options.h"

#include <errno.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "cli/output/json.h"
#include "config/settings.h"
#include "node/proc.h"
#include "node/scan.h"
#include "util/str.h"

enum {
    LIMIT_FLAGS_MAX = 16,
    DOC_MAX = 2048,
    KEY_DIR = KEY_FIRST,
    KEY_POD_LOGS,
    KEY_USER,
};

static struct argp_option limit_flags[LIMIT_FLAGS_MAX + 1];

static void declare_limit_flags(void)
{
    for (size_t i = 0, count = 0; i < setting_count && count < LIMIT_FLAGS_MAX; i++) {
        const struct setting *setting = &setting_table[i];
        if (setting->flag.name)
            limit_flags[count++] = (struct argp_option){setting->flag.name, KEY_FIRST + (int)i,
                                                        setting->flag.value, .doc = setting->flag.help};
    }
}

static bool apply_limit(int key, const char *value, void *settings)
{
    const struct setting *setting = &setting_table[key - KEY_FIRST];
    char origin[40];
    struct error error;
    str_format(origin, sizeof origin, "--%s", setting->flag.name);
    if (setting_apply_none(setting, value, settings) ||
        setting_apply(setting, origin, value, settings, &error))
        return true;
    log_msg("%s", error.text);
    return false;
}

const struct option_group limit_options = {limit_flags, apply_limit};

static bool apply_json(int key, const char *value, void *as_json)
{
    (void)key, (void)value;
    return *(bool *)as_json = true;
}

const struct option_group json_option = {
    (const struct argp_option[]){{"json", KEY_FIRST, .doc = "print JSON"}, {0}}, apply_json};

static bool apply_search(int key, const char *value, void *places)
{
    return (key == KEY_DIR ? search_dirs_add : search_dirs_set_pod_logs)(places, value);
}

#define DIR_OPTION                                                                                        \
    {                                                                                                     \
        "dir", KEY_DIR, "DIR", .doc = "also look for ledgers in DIR and two levels down; may be repeated" \
    }

const struct option_group search_options = {
    (const struct argp_option[]){
        DIR_OPTION,
        {"pod-logs", KEY_POD_LOGS, "DIR", .doc = "where the names of pods are found (default: " POD_LOGS ")"},
        {0},
    },
    apply_search};

static bool apply_lookup(int key, const char *value, void *unused)
{
    (void)unused;
    struct lookup *lookup = context_lookup();
    struct error error;
    if (key == KEY_DIR)
        return search_dirs_add(&lookup->dirs, value);
    if (!(lookup->has_user = parse_user(value, &lookup->user, &error)))
        log_msg("--user: %s", error.text);
    return lookup->has_user;
}

const struct option_group lookup_options = {
    (const struct argp_option[]){
        {"user", KEY_USER, "USER", .doc = "consider only the quotas of this user, given by name or UID"},
        DIR_OPTION,
        {0},
    },
    apply_lookup};

bool usage_error(const struct command *command, const char *format, ...)
{
    char text[sizeof(struct error)];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    log_msg("%s; see gpuquota %s --help", text, command->name);
    return false;
}

bool parse_seconds(const char *flag, const char *text, double *seconds)
{
    char *end;
    *seconds = strtod(text, &end);
    bool is_valid = (!*end || strcmp(end, "s") == 0) && *seconds >= 0.1 && *seconds <= 3600;
    if (!is_valid)
        log_msg("%s \"%.100s\": give seconds from 0.1 to 3600", flag, text);
    return is_valid;
}

struct parser {
    const struct command *command;
    struct child_input {
        struct parser *parser;
        const struct option_group *group;
        void *target;
    } inputs[OPTION_GROUPS_MAX];
    char **operands;
    int operand_count;
    int next_word; /* the first that has not been accepted */
    bool has_reported;
};

/* An unset shell variable leaves an option without its value, or with an empty one. The last word is the
 * value itself unless that was joined on with "=". */
static bool apply_value(const struct child_input *input, const struct argp_option *option, const char *value,
                        const char *last_word)
{
    const struct command *command = input->parser->command;
    if (value && value == last_word && (str_starts_with(value, "--") || strcmp(value, "-h") == 0))
        return usage_error(command, "--%s needs a value, but %.100s follows it", option->name, value);
    return input->group->apply(option->key, value, input->target) &&
           (!value || *value ||
            usage_error(command, "--%s needs a value, but got an empty one", option->name));
}

static error_t parse_group(int key, char *value, struct argp_state *state)
{
    const struct child_input *input = state->input;
    const struct argp_option *option = input->group->options;
    while (option->name && (option->key != key || option->flags & OPTION_ALIAS))
        option++;
    if (!option->name)
        return ARGP_ERR_UNKNOWN;
    const char *next = state->argv[state->next];
    if (option->flags & OPTION_ARG_NEXT_WORD && !value && next && *next != '-')
        value = state->argv[state->next++];
    input->parser->next_word = state->next;
    input->parser->has_reported = !apply_value(input, option, value, state->argv[state->next - 1]);
    return input->parser->has_reported ? EINVAL : 0;
}

/* getopt's own messages are turned off, because they would print control characters as they were typed. */
static void report_bad_option(const struct command *command, const char *word)
{
    int length = (int)strcspn(word, "="), matches = 0;
    const struct argp_option *match = NULL;
    for (int i = 0; i < OPTION_GROUPS_MAX && command->groups[i].group && length > 2 && word[1] == '-'; i++)
        for (const struct argp_option *option = command->groups[i].group->options; option->name; option++)
            if (strncmp(option->name, word + 2, length - 2) == 0 && !(match && !match->name[length - 2])) {
                matches = option->name[length - 2] ? matches + 1 : 1;
                match = option;
            }
    while (match && match->flags & OPTION_ALIAS)
        match--;
    if (matches == 1)
        usage_error(command, "--%s %s", match->name, match->arg ? "needs a value" : "takes no value");
    else if (matches)
        usage_error(command, "%.*s is short for several options", length, word);
    else
        usage_error(command, "%s has no option %.200s", command->name, word);
}

static error_t take_operand(struct parser *parser, char *word, struct argp_state *state)
{
    enum operands kind = parser->command->operands;
    if (kind == OPERANDS_NONE ||
        ((kind == OPERANDS_QUOTA || kind == OPERANDS_USER) && parser->operand_count)) {
        parser->has_reported = !usage_error(parser->command, "\"%.200s\" is one word too many", word);
        return EINVAL;
    }
    parser->operands[parser->operand_count++] = word;
    while (kind == OPERANDS_COMMAND && state->next < state->argc)
        parser->operands[parser->operand_count++] = state->argv[state->next++];
    parser->next_word = state->next;
    return 0;
}

static error_t parse_common(int key, char *value, struct argp_state *state)
{
    struct parser *parser = state->input;
    char name[64];
    switch (key) {
    case ARGP_KEY_INIT:
        for (int i = 0; state->root_argp->children[i].argp; i++)
            state->child_inputs[i] = &parser->inputs[i];
        return 0;
    case 'h':
        str_format(name, sizeof name, "gpuquota %s", parser->command->name);
        argp_help(state->root_argp, stdout, ARGP_HELP_SHORT_USAGE | ARGP_HELP_LONG | ARGP_HELP_DOC, name);
        exit(0);
    case ARGP_KEY_ARG:
        return take_operand(parser, value, state);
    default:
        return ARGP_ERR_UNKNOWN;
    }
}

char **parse_options(const struct command *command, int argc, char **argv, void *arguments)
{
    static const struct argp_option common[] = {{"help", 'h', .doc = "print this help", .group = -1}, {0}};
    /* The operands move to the front of argv, over words that have been parsed already. */
    struct parser parser = {.command = command, .operands = argv, .next_word = 1};
    struct argp groups[OPTION_GROUPS_MAX];
    struct argp_child children[OPTION_GROUPS_MAX + 1] = {{0}};
    declare_limit_flags();
    for (int i = 0; i < OPTION_GROUPS_MAX && command->groups[i].group; i++) {
        const struct option_group *group = command->groups[i].group;
        groups[i] = (struct argp){.options = group->options, .parser = parse_group};
        children[i].argp = &groups[i];
        parser.inputs[i] =
            (struct child_input){&parser, group, (char *)arguments + command->groups[i].offset};
    }
    char doc[DOC_MAX];
    str_format(doc, sizeof doc, "%s\v%s", command->summary, command->notes ? command->notes : "");
    struct argp argp = {common, parse_common, command->usage, doc, .children = children};
    if (argp_parse(&argp, argc, argv, ARGP_IN_ORDER | ARGP_NO_ERRS | ARGP_NO_HELP, NULL, &parser) != 0) {
        if (!parser.has_reported)
            report_bad_option(command, parser.next_word < argc ? argv[parser.next_word] : "");
        return NULL;
    }
    argv[parser.operand_count] = NULL;
    return argv;
}

static void describe_options(struct json *json, const struct argp_option *option)
{
    for (; option->name; option++) {
        if (option->flags & OPTION_HIDDEN)
            continue;
        json_begin(json, NULL, '{');
        json_text(json, "name", option->name);
        json_text(json, "value", option->arg);
        json_bool(json, "optional", option->flags & OPTION_ARG_OPTIONAL);
        json_text(json, "help", option->doc);
        json_end(json, '}');
    }
}

static void describe_lines(struct json *json, const char *key, const char *text)
{
    char copy[DOC_MAX], *rest = text && str_copy(copy, sizeof copy, text) ? copy : NULL;
    json_begin(json, key, '[');
    while (rest)
        json_text(json, NULL, strsep(&rest, "\n"));
    json_end(json, ']');
}

void describe_commands(const struct command *const *commands)
{
    static const char *const kinds[] = {"none", "quota", "file", "command", "user"};
    struct json json = {.out = stdout};
    declare_limit_flags();
    json_begin(&json, NULL, '[');
    for (const struct command *command; (command = *commands++);) {
        if (command->is_unlisted)
            continue;
        json_begin(&json, NULL, '{');
        json_text(&json, "name", command->name);
        json_text(&json, "summary", command->summary);
        json_text(&json, "operands", kinds[command->operands]);
        json_text(&json, "usage", command->usage);
        describe_lines(&json, "notes", command->notes);
        json_begin(&json, "options", '[');
        for (int i = 0; i < OPTION_GROUPS_MAX && command->groups[i].group; i++)
            describe_options(&json, command->groups[i].group->options);
        json_end(&json, ']');
        json_end(&json, '}');
    }
    json_end(&json, ']');
}
