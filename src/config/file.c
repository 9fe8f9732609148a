#include "config/file.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "config/users.h"
#include "util/file.h"

enum {
    LARGEST_CONF = 65536
};

/* The lines go to the file's own settings until a section heading sends them elsewhere. */
struct reading {
    struct settings *file, *current;
    struct settings every_user, this_user, another_user;
    struct user user;
};

static void cut_comment(char *line)
{
    char quote = 0;
    for (char *at = line; *at; at++) {
        if (quote ? *at == quote : *at == '"' || *at == '\'') {
            quote = quote ? 0 : *at;
        } else if (!quote && (*at == '#' || *at == ';') && (at == line || at[-1] == ' ' || at[-1] == '\t')) {
            *at = '\0';
            return;
        }
    }
}

/* Either case, with or without the prefix. */
static void full_name(const char *written, char *name, size_t size)
{
    bool has_prefix = strncasecmp(written, SETTING_PREFIX, strlen(SETTING_PREFIX)) == 0;
    str_format(name, size, "%s%s", has_prefix ? "" : SETTING_PREFIX, written);
    for (; *name; name++)
        if (*name >= 'a' && *name <= 'z')
            *name += 'A' - 'a';
        else if (*name == '-')
            *name = '_';
}

static bool starts_with_word(const char *line, const char *word)
{
    size_t length = strlen(word);
    return strncasecmp(line, word, length) == 0 && (line[length] == ' ' || line[length] == '\t');
}

static bool parse_heading(char *line, struct reading *reading, struct error *error)
{
    /* Whatever is wrong with the heading, its lines must not land in the section before. */
    reading->another_user = (struct settings){0};
    reading->current = &reading->another_user;
    if (!str_ends_with(line, "]"))
        return fail(error, "\"%.100s\" lacks its ]; write [users] or [user NAME] on a line of its own", line);
    line[strlen(line) - 1] = '\0';
    line = str_trim(line + 1);
    if (strcasecmp(line, "users") == 0) {
        reading->current = &reading->every_user;
        return true;
    }
    if (!starts_with_word(line, "user") && !starts_with_word(line, "users"))
        return fail(error, "[%.100s] is not a section; write [users] or [user NAME]", line);
    char *rest, *names = line + strcspn(line, " \t");
    for (char *name = strtok_r(names, ", \t", &rest); name; name = strtok_r(NULL, ", \t", &rest)) {
        bool matches;
        if (!user_is_called(&reading->user, str_trim(name), &matches, error))
            return false;
        if (matches)
            reading->current = &reading->this_user;
    }
    return true;
}

static bool apply_in_section(const struct setting *setting, const char *value, struct settings *section,
                             struct error *error)
{
    bool is_none = strcasecmp(value, "none") == 0 || strcasecmp(value, "unlimited") == 0;
    if (is_none && strcmp(setting->name, "GPUQUOTA_MEMORY") == 0)
        section->limits.memory = LIMIT_NONE;
    else if (is_none && strcmp(setting->name, "GPUQUOTA_COMPUTE") == 0)
        section->limits.compute = SHARE_WHOLE;
    else if (!setting_apply(setting, setting->name, value, section, error))
        return false;
    bool has_path = *section->ledger || *section->dir;
    *section->ledger = *section->dir = '\0';
    return !has_path ||
           fail(error, "%s cannot be set for a user; move it above the first section", setting->name);
}

static bool parse_line(char *line, struct reading *reading, struct error *error)
{
    cut_comment(line);
    line = str_trim(line);
    if (!*line)
        return true;
    if (*line == '[')
        return parse_heading(line, reading, error);
    if (starts_with_word(line, "export"))
        line += strlen("export ");
    char *equals = strchr(line, '=');
    if (!equals)
        return fail(error, "\"%.100s\" is not a setting; write NAME=value, as in GPUQUOTA_MEMORY=4G", line);
    *equals = '\0';
    char name[64];
    full_name(str_trim(line), name, sizeof name);
    const struct setting *setting = setting_named(name);
    if (!setting)
        return fail(error, "%s is not a setting; did you mean %s?", name, setting_nearest(name)->name);
    const char *value = str_trim(equals + 1);
    return reading->current == reading->file ? setting_apply(setting, name, value, reading->file, error)
                                             : apply_in_section(setting, value, reading->current, error);
}

static void settle_user_terms(struct reading *reading)
{
    struct limits *limits = &reading->this_user.limits;
    settings_default_to(&reading->this_user, &reading->every_user);
    settings_default_modes_to(&reading->this_user, reading->file);
    if (limits->memory == LIMIT_NONE)
        limits->memory = 0;
    if (limits->compute == SHARE_WHOLE)
        limits->compute = 0;
    if (limits_have_any(limits))
        reading->file->user = *limits;
}

/* Editors and web pages leave byte-order marks, no-break spaces and curly quotes behind. */
static void straighten(char *text)
{
    static const struct {
        const char *fancy, *plain;
    } swaps[] = {{"\uFEFF", ""},  {"\u200B", ""},  {"\u00A0", " "},  {"\u202F", " "},
                 {"\u2018", "'"}, {"\u2019", "'"}, {"\u201C", "\""}, {"\u201D", "\""}};
    char *to = text;
    while (*text) {
        size_t i = 0;
        while (i < COUNT_OF(swaps) && !str_starts_with(text, swaps[i].fancy))
            i++;
        if (i == COUNT_OF(swaps)) {
            *to++ = *text++;
            continue;
        }
        text += strlen(swaps[i].fancy);
        if (*swaps[i].plain)
            *to++ = *swaps[i].plain;
    }
    *to = '\0';
}

bool settings_from_conf_text(const char *path, char *text, size_t length, struct settings *settings,
                             struct error *error)
{
    *settings = (struct settings){0};
    if (memchr(text, '\0', length))
        return fail(error, "%s is not plain text (is it UTF-16?); save it as UTF-8", path);
    struct reading *reading = calloc(1, sizeof *reading);
    if (!reading)
        return fail(error, "no memory to read %s", path);
    reading->file = reading->current = settings;
    straighten(text);
    bool good = true;
    for (unsigned number = 1; *text; number++) {
        char *line = text, *end = text + strcspn(text, "\r\n");
        text = end + (end[0] == '\r' && end[1] == '\n' ? 2 : *end != '\0');
        *end = '\0';
        struct error cause;
        if (!parse_line(line, reading, &cause) && good)
            good = fail(error, "%s, line %u: %s", path, number, cause.text);
    }
    settle_user_terms(reading);
    free(reading);
    return good;
}

bool settings_from_conf(const char *path, struct settings *settings, struct error *error)
{
    *settings = (struct settings){0};
    char *text = malloc(LARGEST_CONF + 2);
    ssize_t length = text ? file_read(path, text, LARGEST_CONF + 2) : -1;
    bool good;
    if (length < 0)
        good = errno == ENOENT || fail(error, "cannot read %s: %s", path, strerror(errno));
    else if (length > LARGEST_CONF)
        good = fail(error, "%s is larger than %d bytes", path, LARGEST_CONF);
    else
        good = settings_from_conf_text(path, text, (size_t)length, settings, error);
    free(text);
    return good;
}
