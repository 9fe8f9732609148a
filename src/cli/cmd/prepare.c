/* gpuquota prepare: makes a quota for the Slurm prolog. `run` cannot do that, because the prolog of a job
 * that was submitted from a job is itself in that job's quota, and `run` would nest the new one inside it. */
#include "cli/cli.h"
#include "cli/run/gc.h"
#include "cli/run/setup.h"

static int prepare_main(const struct verb *verb, int argc, char **argv)
{
    static const struct option options[] = {
        {"memory", required_argument, NULL, 0},
        {"compute", required_argument, NULL, 1},
        {"compute-policy", required_argument, NULL, 2},
        {0},
    };
    static struct settings settings;
    for (int option; (option = next_option(verb, argc, argv, options, false)) != OPTION_END;)
        if (option == OPTION_BAD || !apply_flag(options[option].name, optarg, &settings))
            return EXIT_USAGE;
    if (optind + 1 != argc)
        log_msg("give one name; usage: gpuquota prepare %s", verb->usage);
    if (optind + 1 != argc || !config_is_valid())
        return EXIT_USAGE;

    ctx.is_preloaded = false;
    ctx.config.linked_ledger[0] = ctx.config.environment.ledger[0] = '\0';
    struct ledger ledger;
    struct link link;
    struct error error;
    if (!enter_quota(&ledger, &link, argv[optind], &settings, &error)) {
        log_msg("%s", error.text);
        return EXIT_TROUBLE;
    }
    remove_old_quotas(&settings);
    ledger_close(&ledger);
    return 0;
}

/* It has no place in --help. */
VERB(.name = "prepare", .usage = "NAME [--memory SIZE] [--compute PERCENT] [--compute-policy WORD]",
     .summary = "For a scheduler's prolog: make a quota, and its link to preload, apart from the caller's.",
     .options = "The options are those of run.\n", .main = prepare_main);
