#include "config/environment.h"

#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <unistd.h>

enum {
    REMEMBERED_MOST = 64
};

static char *remembered[REMEMBERED_MOST]; /* "NAME=value" */

static bool is_ours(const char *entry)
{
    return entry[0] == SETTING_PREFIX[0] && text_starts_with(entry, SETTING_PREFIX);
}

void environment_remember(void)
{
    size_t count = 0;
    for (char **entry = environ; entry && *entry && count < REMEMBERED_MOST; entry++)
        if (is_ours(*entry))
            remembered[count++] = strdup(*entry);
}

const char *environment_get(const char *name)
{
    if (getauxval(AT_SECURE))
        return NULL;
    size_t length = strlen(name);
    for (size_t i = 0; i < REMEMBERED_MOST && remembered[i]; i++)
        if (strncmp(remembered[i], name, length) == 0 && remembered[i][length] == '=')
            return remembered[i] + length + 1;
    return getenv(name);
}

bool settings_from_environment(struct settings *settings, struct error *error)
{
    *settings = (struct settings){0};
    bool good = true;
    struct error later;
    for (size_t i = 0; i < setting_count; i++) {
        const struct setting *setting = &setting_table[i];
        const char *text = environment_get(setting->name);
        if (text && !setting_apply(setting, setting->name, text, settings, good ? error : &later))
            good = false;
    }
    return good;
}

void environment_warn_of_unknown(void)
{
    for (char **entry = environ; entry && *entry; entry++) {
        char name[64];
        if (!is_ours(*entry))
            continue;
        text_format(name, sizeof name, "%.*s", (int)strcspn(*entry, "="), *entry);
        if (!setting_named(name))
            say("warning: %s is not a setting and has no effect; did you mean %s?", name,
                setting_nearest(name)->name);
    }
}

static int32_t first_number(const char *const *names, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        const char *text = environment_get(names[i]);
        char *end;
        long number = text ? strtol(text, &end, 10) : -1;
        if (number >= 0 && number <= INT32_MAX && end != text && !*end)
            return (int32_t)number;
    }
    return -1;
}

int32_t environment_rank(void)
{
    static const char *const names[] = {"RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK",
                                        "SLURM_PROCID"};
    return first_number(names, COUNT_OF(names));
}

int32_t environment_local_rank(void)
{
    static const char *const names[] = {"LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID",
                                        "MV2_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"};
    return first_number(names, COUNT_OF(names));
}
