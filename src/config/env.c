#include "config/env.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <unistd.h>

#include "config/parse.h"
#include "util/file.h"

enum {
    REMEMBERED_MAX = 80
};

static char *remembered[REMEMBERED_MAX + 1]; /* written only by the library's constructor */

static bool has_our_prefix(const char *entry)
{
    return entry[0] == SETTING_PREFIX[0] && str_starts_with(entry, SETTING_PREFIX);
}

static const char *value_in(const char *entry, const char *name)
{
    size_t length = strlen(name);
    return strncmp(entry, name, length) == 0 && entry[length] == '=' ? entry + length + 1 : NULL;
}

void environment_remember_entry(const char *entry)
{
    static size_t count;
    if (count < REMEMBERED_MAX && (remembered[count] = str_keep(entry)))
        count++;
}

void environment_remember(bool (*is_also_wanted)(const char *entry))
{
    if (getauxval(AT_SECURE))
        return;
    for (char **entry = environ; entry && *entry; entry++)
        if (has_our_prefix(*entry) || (**entry == '_' && value_in(*entry, ORIGIN_VARIABLE)) ||
            is_also_wanted(*entry))
            environment_remember_entry(*entry);
}

char *const *environment_remembered(void)
{
    return remembered;
}

const char *environment_get(const char *name)
{
    for (char *const *entry = remembered; *entry; entry++)
        if (value_in(*entry, name))
            return value_in(*entry, name);
    return getauxval(AT_SECURE) ? NULL : getenv(name);
}

static bool copy_entries(FILE *from, FILE *to, char separator)
{
    char *line = NULL;
    size_t capacity = 0;
    while (getdelim(&line, &capacity, separator, from) > 0) {
        if (separator == '\n') /* a person has edited it */
            replace_typography(line);
        const char *entry = str_trim(line);
        fwrite(entry, 1, strlen(entry) + 1, to);
    }
    free(line);
    return feof(from) && !ferror(to) && fflush(to) == 0;
}

bool variables_read(struct variables *variables, const char *path, char separator)
{
    *variables = (struct variables){0};
    /* A missing file is found out without a descriptor, which may be hard to get. */
    FILE *file = access(path, F_OK) == 0 ? file_open_stream(path) : NULL;
    FILE *copy = file ? open_memstream(&variables->text, &variables->size) : NULL;
    bool is_read = copy && copy_entries(file, copy, separator);
    int reason = errno;
    if (copy)
        fclose(copy);
    if (file)
        fclose(file);
    if (!is_read)
        variables_free(variables);
    errno = reason;
    return is_read;
}

void variables_free(struct variables *variables)
{
    free(variables->text);
    *variables = (struct variables){0};
}

/* The last entry for a name wins. */
static const char *variables_get(const struct variables *variables, const char *name)
{
    const char *value = NULL;
    for (size_t at = 0; at < variables->size; at += strlen(variables->text + at) + 1)
        if (value_in(variables->text + at, name))
            value = value_in(variables->text + at, name);
    return value;
}

const char *environment_find(const struct environment *environment, const char *name)
{
    const char *value = variables_get(&environment->overrides, name);
    if (value)
        return value;
    return environment->other.text ? variables_get(&environment->other, name) : environment_get(name);
}

bool settings_from_environment(const struct environment *environment, struct settings *settings,
                               struct error *error)
{
    *settings = (struct settings){0};
    bool is_valid = true;
    struct error later;
    for (size_t i = 0; i < setting_count; i++) {
        const struct setting *setting = &setting_table[i];
        const char *text = environment_find(environment, setting->name);
        if (text && !setting_apply(setting, setting->name, text, settings, is_valid ? error : &later))
            is_valid = false;
    }
    return is_valid;
}

void environment_warn_of_unknown(void)
{
    static atomic_flag has_warned;
    if (getauxval(AT_SECURE) || atomic_flag_test_and_set(&has_warned))
        return;
    for (char **entry = environ; entry && *entry; entry++) {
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
