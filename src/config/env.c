#include "config/env.h"

#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <unistd.h>

#include "hami/env.h"
#include "util/file.h"

#define OVERRIDE_PATH "/overrideEnv"

enum {
    VARIABLES_MAX = 80,
    FILE_SIZE_MAX = 1 << 18,
};

struct list {
    size_t count;
    char *entries[VARIABLES_MAX + 1]; /* "NAME=value" */
};

static struct list overrides, remembered, from_init;

static bool has_our_prefix(const char *entry)
{
    return entry[0] == SETTING_PREFIX[0] && str_starts_with(entry, SETTING_PREFIX);
}

static void list_add(struct list *list, const char *entry)
{
    char *copy = list->count < VARIABLES_MAX ? str_keep(entry) : NULL;
    if (copy)
        list->entries[list->count++] = copy;
}

static const char *list_find(const struct list *list, const char *name, size_t length)
{
    for (size_t i = 0; i < list->count; i++)
        if (strncmp(list->entries[i], name, length) == 0 && list->entries[i][length] == '=')
            return list->entries[i] + length + 1;
    return NULL;
}

void environment_remember(void)
{
    if (getauxval(AT_SECURE))
        return;
    for (char **entry = environ; entry && *entry; entry++)
        if (has_our_prefix(*entry) || hami_is_variable(*entry))
            list_add(&remembered, *entry);
}

char *const *environment_remembered(void)
{
    return remembered.entries;
}

/* Reads from the end, because the last entry for a name wins. */
static void list_from_file(struct list *list, const char *path, char separator)
{
    char *text = list->count ? NULL : malloc(FILE_SIZE_MAX);
    for (ssize_t at = text ? file_read(path, text, FILE_SIZE_MAX) : -1; at >= 0; at--) {
        if (at > 0 && text[at - 1] != separator)
            continue;
        char *entry = str_trim(text + at);
        if (hami_is_variable(entry) || (separator && has_our_prefix(entry)))
            list_add(list, entry);
        if (at > 0)
            text[at - 1] = '\0';
    }
    free(text);
}

void environment_read_overrides(void)
{
    if (access(OVERRIDE_PATH, F_OK) == 0)
        list_from_file(&overrides, OVERRIDE_PATH, '\n');
}

void environment_inherit_from_init(void)
{
    if (!getauxval(AT_SECURE))
        list_from_file(&from_init, "/proc/1/environ", '\0');
}

const char *environment_get(const char *name)
{
    size_t length = strlen(name);
    const char *text = list_find(&overrides, name, length);
    if (!text)
        text = list_find(&remembered, name, length);
    if (!text && !getauxval(AT_SECURE))
        text = getenv(name);
    return text ? text : list_find(&from_init, name, length);
}

bool settings_from_environment(struct settings *settings, struct error *error)
{
    *settings = (struct settings){0};
    bool is_valid = true;
    struct error later;
    for (size_t i = 0; i < setting_count; i++) {
        const struct setting *setting = &setting_table[i];
        const char *text = environment_get(setting->name);
        if (text && !setting_apply(setting, setting->name, text, settings, is_valid ? error : &later))
            is_valid = false;
    }
    return is_valid;
}

void environment_warn_of_unknown(void)
{
    for (char **entry = environ; entry && *entry && !getauxval(AT_SECURE); entry++) {
        char name[64];
        if (!has_our_prefix(*entry))
            continue;
        str_format(name, sizeof name, "%.*s", (int)strcspn(*entry, "="), *entry);
        if (!setting_named(name))
            log_msg("warning: %s is not a setting and has no effect; did you mean %s?", name,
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
