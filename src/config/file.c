#include "config/file.h"

#include <errno.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "util/file.h"

enum {
    FILE_SIZE_MAX = 65536,
    PASSWD_ENTRY_MAX = 16384,
};

struct user {
    bool is_looked_up;
    char name[256]; /* "" for a user who has none */
};

/* Lines are stored in `current`: the file's own settings at first, then the section's. */
struct parser {
    struct settings *file, *current;
    struct settings every_user, this_user, another_user;
    struct user user;
};

/* Not with fgetpwent_r: on musl, which lacks it, the library would stop every program from starting. */
static bool find_in_passwd_file(struct user *user, char *buffer)
{
    FILE *file = fopen("/etc/passwd", "re");
    if (!file)
        return false;
    char number[16];
    str_format(number, sizeof number, ":%u:", (unsigned)geteuid());
    while (!*user->name && fgets(buffer, PASSWD_ENTRY_MAX, file)) {
        const char *password = strchr(buffer, ':'), *uid = password ? strchr(password + 1, ':') : NULL;
        if (uid && *buffer != '#' && str_starts_with(uid, number))
            str_format(user->name, sizeof user->name, "%.*s", (int)(password - buffer), buffer);
    }
    fclose(file);
    return *user->name;
}

/* Returns 0 or an errno. */
static int ask_name_service(struct user *user, char *buffer)
{
    struct passwd entry, *found = NULL;
    int reason = getpwuid_r(geteuid(), &entry, buffer, PASSWD_ENTRY_MAX, &found);
    if (found)
        str_copy(user->name, sizeof user->name, entry.pw_name);
    return reason == ENOENT || reason == ESRCH ? 0 : reason;
}

/* The name service loads modules into the host and may go to the network, so it is the last resort. */
static bool look_up(struct user *user, struct error *error)
{
    char *buffer = malloc(PASSWD_ENTRY_MAX);
    int reason = !buffer ? ENOMEM : find_in_passwd_file(user, buffer) ? 0 : ask_name_service(user, buffer);
    free(buffer);
    user->is_looked_up = true;
    return !reason || fail(error, "cannot find the name of user %u (%s); write users by number",
                           (unsigned)geteuid(), errno_text(reason));
}

/* The word is a name or a number. False if the user's name cannot be looked up. */
static bool user_matches(struct user *user, const char *word, bool *matches, struct error *error)
{
    if (*word && word[strspn(word, "0123456789")] == '\0') {
        *matches = strtoull(word, NULL, 10) == geteuid();
        return true;
    }
    if (!user->is_looked_up && !look_up(user, error))
        return false;
    *matches = *word && strcmp(word, user->name) == 0;
    return true;
}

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

/* A key is a variable's name in either case, with or without the prefix. */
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

static bool parse_heading(char *line, struct parser *parser, struct error *error)
{
    /* Whatever is wrong with the heading, its lines must not land in the section before. */
    parser->another_user = (struct settings){0};
    parser->current = &parser->another_user;
    if (!str_ends_with(line, "]"))
        return fail(error, "\"%.100s\" lacks its ]; write [users] or [user NAME] on a line of its own", line);
    line[strlen(line) - 1] = '\0';
    line = str_trim(line + 1);
    if (strcasecmp(line, "users") == 0) {
        parser->current = &parser->every_user;
        return true;
    }
    if (!starts_with_word(line, "user") && !starts_with_word(line, "users"))
        return fail(error, "[%.100s] is not a section; write [users] or [user NAME]", line);
    char *rest, *names = line + strcspn(line, " \t");
    for (char *name = strtok_r(names, ", \t", &rest); name; name = strtok_r(NULL, ", \t", &rest)) {
        bool matches;
        if (!user_matches(&parser->user, str_trim(name), &matches, error))
            return false;
        if (matches)
            parser->current = &parser->this_user;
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

static bool parse_line(char *line, struct parser *parser, struct error *error)
{
    cut_comment(line);
    line = str_trim(line);
    if (!*line)
        return true;
    if (*line == '[')
        return parse_heading(line, parser, error);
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
    return parser->current == parser->file ? setting_apply(setting, name, value, parser->file, error)
                                           : apply_in_section(setting, value, parser->current, error);
}

static void resolve_user_limits(struct parser *parser)
{
    struct limits *limits = &parser->this_user.limits;
    settings_default_to(&parser->this_user, &parser->every_user);
    settings_default_modes_to(&parser->this_user, parser->file);
    if (limits->memory == LIMIT_NONE)
        limits->memory = 0;
    if (limits->compute == SHARE_WHOLE)
        limits->compute = 0;
    if (limits_have_any(limits))
        parser->file->user = *limits;
}

/* Editors and web pages leave byte-order marks, no-break spaces and curly quotes behind. */
static void replace_typography(char *text)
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

bool settings_from_text(const char *path, char *text, size_t length, struct settings *settings,
                        struct error *error)
{
    *settings = (struct settings){0};
    if (memchr(text, '\0', length))
        return fail(error, "%s is not plain text (is it UTF-16?); save it as UTF-8", path);
    struct parser *parser = calloc(1, sizeof *parser);
    if (!parser)
        return fail(error, "no memory to read %s", path);
    parser->file = parser->current = settings;
    replace_typography(text);
    bool is_valid = true;
    for (unsigned number = 1; *text; number++) {
        char *line = text, *end = text + strcspn(text, "\r\n");
        text = end + (end[0] == '\r' && end[1] == '\n' ? 2 : *end != '\0');
        *end = '\0';
        struct error cause;
        if (!parse_line(line, parser, &cause) && is_valid)
            is_valid = fail(error, "%s, line %u: %s", path, number, cause.text);
    }
    resolve_user_limits(parser);
    free(parser);
    return is_valid;
}

bool settings_from_file(const char *path, struct settings *settings, struct error *error)
{
    *settings = (struct settings){0};
    char *text = malloc(FILE_SIZE_MAX + 2);
    ssize_t length = text ? file_read(path, text, FILE_SIZE_MAX + 2) : -1;
    bool is_valid;
    if (length < 0)
        is_valid = errno == ENOENT || fail(error, "cannot read %s: %s", path, errno_text(errno));
    else if (length > FILE_SIZE_MAX)
        is_valid = fail(error, "%s is larger than %d bytes", path, FILE_SIZE_MAX);
    else
        is_valid = settings_from_text(path, text, (size_t)length, settings, error);
    free(text);
    return is_valid;
}
