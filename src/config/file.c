#include "config/file.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#include "config/parse.h"
#include "util/file.h"

#define HEADINGS "[users], [group NAME] or [user NAME]"

/* Lines are stored in `current`: the file's own settings at first, then the section's. */
struct file_parser {
    struct config_reader *reader;
    struct settings *file, *current;
    struct settings every_user, earlier_groups, this_group, this_user, another_user;
    bool has_every_user, has_too_many_gpus;
    char groups[160], own[64]; /* for config_reader.sections */
};

/* The word is a name or a number. False if the name service fails. */
static bool concerns_user(struct user *user, bool is_group, const char *word, bool *matches,
                          struct error *error)
{
    *matches = !is_group && str_is_number(word) && strtoull(word, NULL, 10) == user->uid;
    if (user->uid == NO_USER || (!is_group && str_is_number(word)))
        return true;
    if (is_group)
        return user_is_in_group(user, word, matches, error);
    if (!user_look_up(user, error))
        return false;
    *matches = *word && strcmp(word, user->name) == 0;
    return true;
}

/* A section that names only some GPUs keeps the weaker one's limits on the others. */
static bool inherit_gpu_limits(struct limits *limits, const struct limits *defaults)
{
    for (uint32_t i = 0; i < defaults->gpu_limit_count && !limits->memory; i++) {
        if (limits_find_gpu(limits, &defaults->gpu_limits[i].gpu))
            continue;
        if (limits->gpu_limit_count == GPU_LIMITS_MAX)
            return false;
        limits->gpu_limits[limits->gpu_limit_count++] = defaults->gpu_limits[i];
    }
    return true;
}

static void inherit(struct file_parser *parser, struct settings *section, const struct settings *weaker)
{
    parser->has_too_many_gpus |= !inherit_gpu_limits(&section->limits, &weaker->limits);
    settings_default_to(section, weaker);
    if (!section->limits.total)
        section->limits.total = weaker->limits.total;
    if (!section->limits.allowed.is_given)
        section->limits.allowed = weaker->limits.allowed;
    if (!section->max_reserve)
        section->max_reserve = weaker->max_reserve;
}

/* A later group overrides an earlier one. */
static void end_section(struct file_parser *parser)
{
    if (parser->current != &parser->this_group)
        return;
    inherit(parser, &parser->this_group, &parser->earlier_groups);
    parser->earlier_groups = parser->this_group;
    parser->this_group = (struct settings){0};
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

static bool starts_with_word(const char *line, const char *word)
{
    size_t length = strlen(word);
    return strncasecmp(line, word, length) == 0 && (line[length] == ' ' || line[length] == '\t');
}

/* Splits off the first name. One in quotes may have spaces, as a Windows domain's groups do. */
static char *next_name(char **list)
{
    char *name = *list + strspn(*list, ", \t");
    if (!*name)
        return NULL;
    char *end = *name == '"' || *name == '\'' ? strchr(name + 1, *name) : NULL;
    name += end != NULL;
    end = end ? end : name + strcspn(name, ", \t");
    *list = end + (*end != '\0');
    *end = '\0';
    return str_trim(name);
}

static void enter_section(struct file_parser *parser, bool is_group, const char *name)
{
    parser->current = is_group ? &parser->this_group : &parser->this_user;
    if (is_group)
        str_append(parser->groups, sizeof parser->groups, ", [group %s]", name);
    else
        str_format(parser->own, sizeof parser->own, ", [user %s]", name);
}

static bool parse_names(char *list, bool is_group, struct file_parser *parser, struct error *error)
{
    struct config_reader *reader = parser->reader;
    bool is_valid = true, matches = false;
    struct error later;
    for (const char *name; !matches && (name = next_name(&list));) {
        if (reader->check_name)
            is_valid &= reader->check_name(reader->context, is_group, name, is_valid ? error : &later);
        else if (!concerns_user(&reader->user, is_group, name, &matches, error))
            return false;
        else if (matches)
            enter_section(parser, is_group, name);
    }
    return is_valid;
}

static bool parse_heading(char *line, struct file_parser *parser, struct error *error)
{
    /* Whatever is wrong with the heading, its lines must not land in the section before. */
    end_section(parser);
    parser->another_user = (struct settings){0};
    parser->current = &parser->another_user;
    parser->file->has_sections = true;
    if (!str_ends_with(line, "]"))
        return fail(error, "\"%.100s\" lacks its ]; write " HEADINGS " on a line of its own", line);
    line[strlen(line) - 1] = '\0';
    line = str_trim(line + 1);
    if (strcasecmp(line, "users") == 0) {
        parser->current = &parser->every_user;
        return parser->has_every_user = true;
    }
    bool is_group = starts_with_word(line, "group") || starts_with_word(line, "groups");
    if (!is_group && !starts_with_word(line, "user") && !starts_with_word(line, "users"))
        return fail(error, "[%.100s] is not a section; write " HEADINGS, line);
    return parse_names(line + strcspn(line, " \t"), is_group, parser, error);
}

static bool apply_value(const struct setting *setting, const char *value, struct settings *settings,
                        struct error *error)
{
    if (setting_apply_none(setting, value, settings))
        return settings->has_none = true;
    return setting_apply(setting, setting->name, value, settings, error) &&
           check_no_mig_uuid(&settings->limits, error);
}

static bool parse_assignment(char *line, struct file_parser *parser, struct error *error)
{
    if (starts_with_word(line, "export"))
        line += strlen("export ");
    char *equals = strchr(line, '=');
    if (!equals)
        return fail(error, "\"%.100s\" is not a setting; write NAME=value, as in GPUQUOTA_MEMORY=4G", line);
    *equals = '\0';
    struct settings *settings = parser->current;
    const struct setting *setting = setting_of_key(str_trim(line), error);
    if (!setting || !apply_value(setting, str_trim(equals + 1), settings, error))
        return false;
    if (settings == parser->file ||
        (!*settings->ledger && !*settings->dir && !*settings->node_dir && !settings->locked))
        return true;
    *settings->ledger = *settings->dir = *settings->node_dir = '\0';
    settings->locked = 0;
    return fail(error, "%s cannot be set for a user; move it above the first section", setting->name);
}

/* A mistake in another user's section is that user's alone. A bad heading could be meant for anyone. */
static bool parse_line(char *line, struct file_parser *parser, struct error *error)
{
    cut_comment(line);
    line = str_trim(line);
    if (*line == '[')
        return parse_heading(line, parser, error);
    bool is_another_users = parser->current == &parser->another_user && !parser->reader->check_name;
    return !*line || is_another_users || parse_assignment(line, parser, error);
}

static void drop_none(struct limits *limits)
{
    if (limits->memory == LIMIT_NONE)
        limits->memory = 0;
    if (limits->compute == SHARE_WHOLE)
        limits->compute = 0;
    if (limits->total == LIMIT_NONE)
        limits->total = 0;
    if (limits->idle_suspend == LIMIT_NONE)
        limits->idle_suspend = 0;
    if (limits->allowed.is_given == ALLOWED_GPUS_ALL)
        limits->allowed.is_given = 0;
}

/* The file's priority is no quota's own. It is the highest that this user's quotas may have. */
static void take_max_priority(struct settings *file, struct limits *user)
{
    uint32_t *general = &file->limits.options[OPTION_PRIORITY], *own = &user->options[OPTION_PRIORITY];
    file->max_priority = *own ? *own : *general;
    *general = *own = 0;
}

static bool resolve_user_limits(struct file_parser *parser, struct error *error)
{
    struct settings *user = &parser->this_user;
    inherit(parser, user, &parser->earlier_groups);
    inherit(parser, user, &parser->every_user);
    settings_default_modes_to(user, parser->file);
    bool is_valid = settings_complete_reserve(user, error);
    drop_none(&user->limits);
    take_max_priority(parser->file, &user->limits);
    if (limits_have_any(&user->limits))
        parser->file->user = user->limits;
    parser->file->max_reserve =
        (user->max_reserve ? user->max_reserve : parser->file->max_reserve) & ~LIMIT_NONE;
    return parser->has_too_many_gpus
               ? fail(error, "the sections of user %u give limits for more than %d single GPUs",
                      (unsigned)parser->reader->user.uid, GPU_LIMITS_MAX)
               : is_valid;
}

static void list_sections(const struct file_parser *parser)
{
    char list[sizeof parser->reader->sections];
    str_format(list, sizeof list, "%s%s%s", parser->has_every_user ? ", [users]" : "", parser->groups,
               parser->own);
    str_copy(parser->reader->sections, sizeof list, *list ? list + strlen(", ") : "");
}

static bool parse_text(struct file_parser *parser, const char *path, char *text, struct error *error)
{
    struct config_reader *reader = parser->reader;
    bool is_valid = true;
    replace_typography(text);
    for (unsigned number = 1; *text; number++) {
        char *line = text, *end = text + strcspn(text, "\r\n");
        text = end + (end[0] == '\r' && end[1] == '\n' ? 2 : *end != '\0');
        *end = '\0';
        struct error cause;
        if (parse_line(line, parser, &cause))
            continue;
        if (reader->report_line)
            reader->report_line(reader->context, &reader->user, number, &cause);
        else if (is_valid)
            is_valid = fail(error, "%s, line %u: %s", path, number, cause.text);
    }
    end_section(parser);
    list_sections(parser);
    struct error cause;
    bool is_complete = settings_complete_reserve(parser->file, &cause);
    if (parser->file->has_none)
        drop_none(&parser->file->limits);
    if (!(resolve_user_limits(parser, &cause) && is_complete) && is_valid)
        return fail(error, "%s: %s", path, cause.text);
    return is_valid;
}

bool config_parse(const char *path, char *text, struct config_reader *reader, struct settings *settings,
                  struct error *error)
{
    *settings = (struct settings){0};
    struct file_parser *parser = calloc(1, sizeof *parser);
    if (!parser)
        return fail(error, "no memory to read %s", path);
    parser->reader = reader;
    parser->file = parser->current = settings;
    bool is_valid = parse_text(parser, path, text, error);
    free(parser);
    return is_valid;
}

static bool check_is_text(const char *path, const char *text, size_t length, struct error *error)
{
    return !memchr(text, '\0', length) ||
           fail(error, "%s is not plain text (is it UTF-16?); save it as UTF-8", path);
}

bool settings_from_text(const char *path, char *text, size_t length, struct settings *settings,
                        struct error *error)
{
    *settings = (struct settings){0};
    return check_is_text(path, text, length, error) &&
           config_parse(path, text, &(struct config_reader){.user.uid = geteuid()}, settings, error);
}

/* A missing file is found out without a descriptor, which may be hard to get. */
bool config_read_text(const char *path, char **text, struct error *error)
{
    *text = NULL;
    struct stat status;
    if (lstat(path, &status) != 0 && errno == ENOENT) /* a link that leads nowhere is an error */
        return true;
    ssize_t length = (*text = malloc(CONFIG_SIZE_MAX + 2)) ? file_read(path, *text, CONFIG_SIZE_MAX + 2) : -1;
    if (length < 0)
        return fail(error, "cannot read %s: %s", path, errno_text(errno));
    if (length > CONFIG_SIZE_MAX)
        return fail(error, "%s is larger than %d bytes", path, CONFIG_SIZE_MAX);
    return check_is_text(path, *text, (size_t)length, error);
}

bool settings_from_file(const char *path, struct settings *settings, struct error *error)
{
    char *text;
    *settings = (struct settings){0};
    bool is_valid = config_read_text(path, &text, error) &&
                    (!text || settings_from_text(path, text, strlen(text), settings, error));
    free(text);
    return is_valid;
}
