#include "cli/cli.h"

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
