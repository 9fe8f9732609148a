#include "cli/cli.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct cli_context ctx;

bool config_is_valid(void)
{
    const struct effective_config *config = &ctx.config;
    if (!config->file_is_valid)
        log_msg("%s", config->file_error.text);
    else if (!config->environment_is_valid)
        log_msg("%s", config->environment_error.text);
    return config->file_is_valid && config->environment_is_valid;
}

bool own_ledger(char path[LEDGER_PATH])
{
    const struct effective_config *config = &ctx.config;
    struct error ignored;
    if (ctx.is_preloaded || *config->linked_ledger || *config->environment.ledger)
        return config_own_ledger(config, path, &ignored);
    return false;
}

int next_option(const struct verb *verb, int argc, char **argv, const struct option *options,
                bool stop_at_word)
{
    opterr = 0;
    int option = getopt_long(argc, argv, stop_at_word ? "+:h" : ":h", options, NULL);
    if (option == 'h' || (option == '?' && strcmp(argv[optind - 1], "--help") == 0)) {
        printf("Usage: gpuquota %s %s\n\n%s\n\n%s", verb->name, verb->usage, verb->summary, verb->options);
        exit(0);
    }
    if (option == ':')
        log_msg("%s needs a value; see gpuquota %s --help", argv[optind - 1], verb->name);
    else if (option == '?' && str_starts_with(argv[optind - 1], "--"))
        log_msg("%s has no option %s; see gpuquota %s --help", verb->name, argv[optind - 1], verb->name);
    else if (option == '?')
        log_msg("%s has no option -%c; see gpuquota %s --help", verb->name, optopt, verb->name);
    return option == ':' ? OPTION_BAD : option;
}

bool no_word_is_left(const struct verb *verb, int argc, char **argv)
{
    if (optind < argc)
        log_msg("\"%s\" is one word too many; usage: gpuquota %s %s", argv[optind], verb->name, verb->usage);
    return optind == argc;
}

bool parse_seconds(const char *flag, const char *text, double *seconds)
{
    char *end;
    *seconds = strtod(text, &end);
    bool is_good = (!*end || strcmp(end, "s") == 0) && *seconds >= 0.1 && *seconds <= 3600;
    if (!is_good)
        log_msg("%s \"%.100s\": give seconds from 0.1 to 3600", flag, text);
    return is_good;
}

bool parse_report_arguments(const struct verb *verb, int argc, char **argv, bool *json, const char **name)
{
    static const struct option options[] = {{"json", no_argument, NULL, 'j'}, {0}};
    *json = false;
    for (int option; (option = next_option(verb, argc, argv, options, false)) != OPTION_END; *json = true)
        if (option == OPTION_BAD)
            return false;
    if (name)
        *name = optind < argc ? argv[optind++] : NULL;
    return no_word_is_left(verb, argc, argv);
}

bool apply_flag(const char *flag, const char *text, struct settings *settings)
{
    char origin[40];
    struct error error;
    str_format(origin, sizeof origin, "--%s", flag);
    fail(&error, "%s is not a setting", origin);
    for (size_t i = 0; i < setting_count; i++)
        if (setting_table[i].flag && strcmp(setting_table[i].flag, flag) == 0 &&
            setting_apply(&setting_table[i], origin, text, settings, &error))
            return true;
    log_msg("%s", error.text);
    return false;
}
