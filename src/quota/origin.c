#include "quota/origin.h"

#include <string.h>
#include <unistd.h>

#include "config/env.h"
#include "quota/paths.h"

static void describe_quota(char *text, size_t size)
{
    const char *ledger = environment_get("GPUQUOTA_LEDGER"), *directory = environment_get("GPUQUOTA_DIR");
    if (ledger)
        str_copy(text, size, ledger);
    else if (directory)
        str_format(text, size, "%s/" DEFAULT_QUOTA_NAME LEDGER_SUFFIX, directory);
    else
        str_format(text, size, "the default quota of user %u", (unsigned)geteuid());
}

void origin_remember(void)
{
    char entry[sizeof ORIGIN_VARIABLE + LEDGER_PATH] = ORIGIN_VARIABLE "=";
    if (environment_get(ORIGIN_VARIABLE))
        return;
    describe_quota(entry + sizeof ORIGIN_VARIABLE, LEDGER_PATH);
    environment_remember_entry(entry);
}

void origin_check(const struct ledger *ledger)
{
    char own[LEDGER_PATH];
    const char *origin = environment_get(ORIGIN_VARIABLE);
    describe_quota(own, sizeof own);
    if (origin && strcmp(origin, own) != 0 && strcmp(origin, ledger->path) != 0)
        WARN_ONCE("this process has a quota of its own (%s) beside its job's (%s), because its user or "
                  "variables have changed; gpuquota run keeps a job in one quota",
                  ledger->path, origin);
}
