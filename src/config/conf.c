#include "config/conf.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/file.h"

enum {
    LARGEST_CONF = 65536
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
    text_format(name, size, "%s%s", has_prefix ? "" : SETTING_PREFIX, written);
    for (; *name; name++)
        if (*name >= 'a' && *name <= 'z')
            *name += 'A' - 'a';
}

static bool parse_line(char *line, struct settings *settings, struct error *error)
{
    cut_comment(line);
    line = text_trim(line);
    if (!*line)
        return true;
    if (strncasecmp(line, "export", 6) == 0 && (line[6] == ' ' || line[6] == '\t'))
        line += 7;
    char *equals = strchr(line, '=');
    if (!equals)
        return fail(error, "\"%.100s\" is not a setting; write NAME=value, as in GPUQUOTA_MEMORY=4G", line);
    *equals = '\0';
    char name[64];
    full_name(text_trim(line), name, sizeof name);
    const struct setting *setting = setting_named(name);
    if (!setting)
        return fail(error, "%s is not a setting; did you mean %s?", name, setting_nearest(name)->name);
    return setting_apply(setting, name, text_trim(equals + 1), settings, error);
}

bool settings_from_conf_text(const char *path, char *text, size_t length, struct settings *settings,
                             struct error *error)
{
    *settings = (struct settings){0};
    if (memchr(text, '\0', length))
        return fail(error, "%s is not plain text (is it UTF-16?); save it as UTF-8", path);
    if (text_starts_with(text, "\xEF\xBB\xBF"))
        text += 3;
    bool good = true;
    for (unsigned number = 1; *text; number++) {
        char *line = text, *end = text + strcspn(text, "\r\n");
        text = end + (end[0] == '\r' && end[1] == '\n' ? 2 : *end != '\0');
        *end = '\0';
        struct error cause;
        if (!parse_line(line, settings, &cause) && good)
            good = fail(error, "%s, line %u: %s", path, number, cause.text);
    }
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
