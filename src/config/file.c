#include "config/file.h"

#include <errno.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#include "config/parse.h"
#include "util/array.h"
#include "util/file.h"
#include "util/user.h"

enum {
    FILE_SIZE_MAX = 65536,
};

/* The state of config_file_check, across its passes over the file. */
struct check {
    void (*report)(const char *problem, void *context);
    void (*visit_limits)(uid_t user, const struct limits *limits); /* optional */
    void *context;
    unsigned problem_count;
    uid_t *users; /* those that the headings name */
    size_t user_count;
    bool is_reported[FILE_SIZE_MAX + 2]; /* by line */
};

/* Lines are stored in `current`: the file's own settings at first, then the section's. */
struct file_parser {
    struct settings *file, *current;
    struct settings every_user, this_user, another_user;
    struct user user;
    /* Called for each name in a heading, if set. */
    bool (*visit_name)(struct check *check, const char *name, struct error *error);
    struct check *check;
};

/* The word is a name or a number. False if the user's name cannot be looked up. */
static bool user_matches(struct user *user, const char *word, bool *matches, struct error *error)
{
    if (str_is_number(word)) {
        *matches = strtoull(word, NULL, 10) == user->uid;
        return true;
    }
    if (!user_look_up(user, error))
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

static bool starts_with_word(const char *line, const char *word)
{
    size_t length = strlen(word);
    return strncasecmp(line, word, length) == 0 && (line[length] == ' ' || line[length] == '\t');
}

static bool parse_heading(char *line, struct file_parser *parser, struct error *error)
{
    /* Whatever is wrong with the heading, its lines must not land in the section before. */
    parser->another_user = (struct settings){0};
    parser->current = &parser->another_user;
    parser->file->has_sections = true;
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
    bool is_valid = true;
    struct error later;
    for (char *name = strtok_r(names, ", \t", &rest); name; name = strtok_r(NULL, ", \t", &rest)) {
        bool matches;
        name = str_trim(name);
        if (parser->visit_name)
            is_valid &= parser->visit_name(parser->check, name, is_valid ? error : &later);
        else if (!user_matches(&parser->user, name, &matches, error))
            return false;
        else if (matches)
            parser->current = &parser->this_user;
    }
    return is_valid;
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
    bool is_another_users = parser->current == &parser->another_user && !parser->check;
    return !*line || is_another_users || parse_assignment(line, parser, error);
}

static void drop_none(struct limits *limits)
{
    if (limits->memory == LIMIT_NONE)
        limits->memory = 0;
    if (limits->compute == SHARE_WHOLE)
        limits->compute = 0;
}

/* A user's section that names only some GPUs keeps the limits of [users] on the others. */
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

/* The file's priority is no quota's own. It is the highest that this user's quotas may have. */
static void take_max_priority(struct settings *file, struct limits *user)
{
    uint32_t *general = &file->limits.options[OPTION_PRIORITY], *own = &user->options[OPTION_PRIORITY];
    file->max_priority = *own ? *own : *general;
    *general = *own = 0;
}

static bool resolve_user_limits(struct file_parser *parser, struct error *error)
{
    struct limits *limits = &parser->this_user.limits;
    bool has_room = inherit_gpu_limits(limits, &parser->every_user.limits);
    settings_default_to(&parser->this_user, &parser->every_user);
    settings_default_modes_to(&parser->this_user, parser->file);
    bool is_valid = settings_complete_reserve(&parser->this_user, error);
    drop_none(limits);
    take_max_priority(parser->file, limits);
    if (limits_have_any(limits))
        parser->file->user = *limits;
    uint64_t *max = &parser->file->max_reserve;
    *max = parser->every_user.max_reserve ? parser->every_user.max_reserve : *max;
    *max = (parser->this_user.max_reserve ? parser->this_user.max_reserve : *max) & ~LIMIT_NONE;
    return has_room ? is_valid
                    : fail(error, "with [users], user %u has limits for more than %d single GPUs",
                           (unsigned)parser->user.uid, GPU_LIMITS_MAX);
}

static void report_line(struct file_parser *parser, const char *path, unsigned number,
                        const struct error *cause)
{
    struct check *check = parser->check;
    struct error problem;
    if (check->is_reported[number])
        return;
    if (parser->visit_name)
        fail(&problem, "%s, line %u: %s", path, number, cause->text);
    else if (*parser->user.name)
        fail(&problem, "%s, line %u, for %s: %s", path, number, parser->user.name, cause->text);
    else
        fail(&problem, "%s, line %u, for user %u: %s", path, number, (unsigned)parser->user.uid, cause->text);
    check->is_reported[number] = true;
    check->problem_count++;
    check->report(problem.text, check->context);
}

static bool parse_text(struct file_parser *parser, const char *path, char *text, struct error *error)
{
    bool is_valid = true;
    *parser->file = (struct settings){0};
    parser->current = parser->file;
    replace_typography(text);
    for (unsigned number = 1; *text; number++) {
        char *line = text, *end = text + strcspn(text, "\r\n");
        text = end + (end[0] == '\r' && end[1] == '\n' ? 2 : *end != '\0');
        *end = '\0';
        struct error cause;
        if (parse_line(line, parser, &cause))
            continue;
        if (parser->check)
            report_line(parser, path, number, &cause);
        else if (is_valid)
            is_valid = fail(error, "%s, line %u: %s", path, number, cause.text);
    }
    struct error cause;
    bool is_complete = settings_complete_reserve(parser->file, &cause);
    if (parser->file->has_none)
        drop_none(&parser->file->limits);
    if (!(resolve_user_limits(parser, &cause) && is_complete) && is_valid)
        return fail(error, "%s: %s", path, cause.text);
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
    struct file_parser *parser = calloc(1, sizeof *parser);
    if (!parser)
        return fail(error, "no memory to read %s", path);
    parser->file = settings;
    parser->user.uid = geteuid();
    bool is_valid = check_is_text(path, text, length, error) && parse_text(parser, path, text, error);
    free(parser);
    return is_valid;
}

/* The text is NULL if there is no such file. That is tested without a descriptor, which may be hard to get.
 */
static bool read_text(const char *path, char **text, struct error *error)
{
    *text = NULL;
    struct stat status;
    if (lstat(path, &status) != 0 && errno == ENOENT) /* a link that leads nowhere is an error */
        return true;
    ssize_t length = (*text = malloc(FILE_SIZE_MAX + 2)) ? file_read(path, *text, FILE_SIZE_MAX + 2) : -1;
    if (length < 0)
        return fail(error, "cannot read %s: %s", path, errno_text(errno));
    if (length > FILE_SIZE_MAX)
        return fail(error, "%s is larger than %d bytes", path, FILE_SIZE_MAX);
    return check_is_text(path, *text, (size_t)length, error);
}

bool settings_from_file(const char *path, struct settings *settings, struct error *error)
{
    char *text;
    *settings = (struct settings){0};
    bool is_valid = read_text(path, &text, error) &&
                    (!text || settings_from_text(path, text, strlen(text), settings, error));
    free(text);
    return is_valid;
}

static bool collect_user(struct check *check, const char *name, struct error *error)
{
    struct user user = {0};
    const struct passwd *entry = str_is_number(name) ? NULL : getpwnam(name);
    if (!entry && (!str_is_number(name) || strtoull(name, NULL, 10) >= NO_USER))
        return fail(error, "there is no user \"%.100s\", so the section has no effect for that name", name);
    user.uid = entry ? entry->pw_uid : (uid_t)strtoull(name, NULL, 10);
    if (entry && user_look_up(&user, error) && strcmp(user.name, name) != 0)
        return fail(error, "user %u goes by the name %s, so \"%.100s\" has no effect; write that name",
                    (unsigned)user.uid, user.name, name);
    for (size_t i = 0; i < check->user_count; i++)
        if (check->users[i] == user.uid)
            return true;
    uid_t *added = ARRAY_PUSH(check->users, check->user_count);
    if (added)
        *added = user.uid;
    return added || fail(error, "no memory to check the users");
}

static bool check_for(uid_t user, const char *path, const char *text, struct check *check,
                      struct error *error)
{
    struct settings settings;
    struct file_parser parser = {.file = &settings, .user.uid = user, .check = check};
    parser.visit_name = user == NO_USER ? collect_user : NULL;
    char *copy = strdup(text);
    bool is_done = copy ? parse_text(&parser, path, copy, error) : fail(error, "no memory to read %s", path);
    free(copy);
    if (is_done && check->visit_limits && limits_have_any(&settings.user))
        check->visit_limits(user, &settings.user);
    return is_done;
}

/* The first pass takes each section by itself. Then one pass for each user finds the sections that clash. */
static unsigned check_all(const char *path, struct check *check)
{
    struct error error;
    char *text;
    bool is_done = read_text(path, &text, &error) && (!text || check_for(NO_USER, path, text, check, &error));
    for (size_t i = 0; is_done && text && i < check->user_count; i++)
        is_done = check_for(check->users[i], path, text, check, &error);
    if (!is_done)
        check->report(error.text, check->context);
    free(text);
    free(check->users);
    return check->problem_count + !is_done;
}

unsigned config_file_check(const char *path, void (*report)(const char *problem, void *context),
                           void *context)
{
    return check_all(path, &(struct check){.report = report, .context = context});
}

static void ignore_problem(const char *problem, void *context)
{
    (void)problem, (void)context;
}

void config_file_visit_users(const char *path, void (*visit)(uid_t user, const struct limits *limits))
{
    check_all(path, &(struct check){.report = ignore_problem, .visit_limits = visit});
}
