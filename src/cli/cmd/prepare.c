/* gpuquota prepare: makes a quota for the Slurm prolog. `run` cannot do that, because the prolog of a job
 * that was submitted from a job is itself in that job's quota, and `run` would nest the new one inside it. */
#include "cli/cli.h"
#include "cli/run/gc.h"
#include "cli/run/setup.h"

static int prepare_main(const struct command *command, int argc, char **argv)
{
    static struct settings settings;
    char **operands = parse_options(command, argc, argv, &settings);
    if (!operands || !(operands[0] || usage_error(command, "no name was given")) || !config_is_valid())
        return EXIT_USAGE;

    struct cli_context outside = {.config = ctx->config};
    outside.config.linked_ledger[0] = outside.config.environment.ledger[0] = '\0';
    struct ledger ledger;
    struct preload_link link;
    struct error error;
    if (!enter_quota(&outside, &ledger, &link, operands[0], &settings, &error)) {
        log_msg("%s", error.text);
        return EXIT_TROUBLE;
    }
    remove_old_quotas(&settings);
    ledger_close(&ledger);
    return 0;
}

const struct command prepare_command = {
    .name = "prepare",
    .summary = "For a scheduler's prolog: create a quota and its preload link, outside the caller's quota.",
    .operands = OPERANDS_QUOTA,
    .usage = "NAME",
    .groups = {{&limit_options, 0}},
    .is_unlisted = true,
    .main = prepare_main,
};
