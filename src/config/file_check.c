#include "config/file_check.h"

#include <grp.h>
#include <pwd.h>

#include "util/array.h"

struct check {
    const char *path;
    problem_reporter *report;
    void *context;
    struct uid_list *users;
    bool with_members;
    unsigned problem_count;
    bool is_reported[CONFIG_SIZE_MAX + 2]; /* by line */
};

bool uid_list_add(struct uid_list *list, uid_t uid)
{
    for (size_t i = 0; i < list->count; i++)
        if (list->items[i] == uid)
            return true;
    uid_t *added = ARRAY_PUSH(list->items, list->count);
    if (added)
        *added = uid;
    return added;
}

static bool is_id(const char *name)
{
    return str_is_number(name) && strtoull(name, NULL, 10) < NO_USER;
}

static bool add_user(struct check *check, const char *name, struct error *error)
{
    const struct passwd *entry = str_is_number(name) ? NULL : getpwnam(name);
    if (!entry && !is_id(name))
        return fail(error, "there is no user \"%.100s\", so the section has no effect for that name%s", name,
                    getgrnam(name + (*name == '@' || *name == '%')) ? "; for a group, write [group NAME]"
                                                                    : "");
    struct user user = {.uid = entry ? entry->pw_uid : (uid_t)strtoull(name, NULL, 10)};
    if (entry && user_look_up(&user, error) && strcmp(user.name, name) != 0)
        return fail(error, "user %u goes by the name %s, so \"%.100s\" has no effect; write that name",
                    (unsigned)user.uid, user.name, name);
    return uid_list_add(check->users, user.uid) || fail(error, "no memory to check the users");
}

/* A group's entry does not list those whose primary group it is. */
static bool add_members(struct uid_list *users, gid_t gid, char *const *names)
{
    const struct passwd *entry;
    bool has_memory = true;
    for (; names && *names; names++)
        if ((entry = getpwnam(*names)))
            has_memory &= uid_list_add(users, entry->pw_uid);
    setpwent();
    while ((entry = getpwent()))
        if (entry->pw_gid == gid)
            has_memory &= uid_list_add(users, entry->pw_uid);
    endpwent();
    return has_memory;
}

static bool add_group(struct check *check, const char *name, struct error *error)
{
    gid_t gid = (gid_t)strtoull(name, NULL, 10);
    const struct group *entry = is_id(name) ? getgrgid(gid) : getgrnam(name);
    if (!entry && !is_id(name))
        return fail(error, "there is no group \"%.100s\", so the section has no effect for that name", name);
    return !check->with_members ||
           add_members(check->users, entry ? entry->gr_gid : gid, entry ? entry->gr_mem : NULL) ||
           fail(error, "no memory to check the users");
}

static bool check_name(void *check, bool is_group, const char *name, struct error *error)
{
    return (is_group ? add_group : add_user)(check, name, error);
}

/* ", for alice", or "" for the pass that concerns nobody in particular. */
static struct short_text for_whom(const struct user *user)
{
    struct short_text result = {""};
    if (*user->name)
        str_format(result.text, sizeof result.text, ", for %s", user->name);
    else if (user->uid != NO_USER)
        str_format(result.text, sizeof result.text, ", for user %u", (unsigned)user->uid);
    return result;
}

static void report_problem(struct check *check, const struct error *problem)
{
    check->problem_count++;
    check->report(problem->text, check->context);
}

static void report_line(void *context, const struct user *user, unsigned line, const struct error *cause)
{
    struct check *check = context;
    struct error problem;
    fail(&problem, "%s, line %u%s: %s", check->path, line, for_whom(user).text, cause->text);
    if (!check->is_reported[line])
        report_problem(check, &problem);
    check->is_reported[line] = true;
}

static bool check_for(struct check *check, uid_t user, const char *text)
{
    struct config_reader reader = {
        {.uid = user}, user == NO_USER ? check_name : NULL, report_line, .context = check};
    struct settings settings;
    struct error error;
    char *copy = strdup(text), origin[sizeof error.text];
    if (user != NO_USER)
        user_look_up(&reader.user, &error);
    str_format(origin, sizeof origin, "%s%s", check->path, for_whom(&reader.user).text);
    bool is_done = copy ? config_parse(origin, copy, &reader, &settings, &error)
                        : fail(&error, "no memory to read %s", check->path);
    free(copy);
    if (!is_done)
        report_problem(check, &error);
    return is_done;
}

/* The first pass takes each section by itself. Then one pass for each user finds the sections that clash. */
static unsigned check_all(struct check *check)
{
    struct error error;
    char *text;
    if (!config_read_text(check->path, &text, &error))
        report_problem(check, &error);
    else if (text && check_for(check, NO_USER, text))
        for (size_t i = 0; i < check->users->count; i++)
            check_for(check, check->users->items[i], text);
    free(text);
    return check->problem_count;
}

unsigned config_file_check(const char *path, problem_reporter *report, void *context)
{
    struct uid_list users = {0};
    unsigned count = check_all(&(struct check){path, report, context, .users = &users});
    free(users.items);
    return count;
}

unsigned config_file_check_members(const char *path, problem_reporter *report, void *context,
                                   struct uid_list *users)
{
    return check_all(&(struct check){path, report, context, users, .with_members = true});
}

void config_file_for_user(const char *path, uid_t uid, struct user_config *config)
{
    char *text;
    *config = (struct user_config){.reader.user.uid = uid};
    config->is_valid =
        config_read_text(path, &text, &config->error) &&
        (!text || config_parse(path, text, &config->reader, &config->settings, &config->error));
    free(text);
}
